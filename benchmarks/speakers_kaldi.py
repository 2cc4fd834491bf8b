"""Kaldi's i-vector recipe for speakers, as one shell script over the lists of `speakers.py`."""

from dataclasses import dataclass

UBM_FRAMES = 100_000
LISTS = "train", "whole", "2s"


@dataclass
class Setup:
    """What both toolkits are given.

    Args:
        cepstra: MFCCs in a frame.
        bands: Mel filters.
        deltas: Orders of slope.
        vad: Whether quiet frames are dropped.
        cmvn: Whether the mean over a sliding 3 s is subtracted.
        components: Gaussians in the diagonal UBM.
        rank: Length of the i-vector.
        ubm_iterations: On 100,000 frames.
        matrix_iterations: On all training pieces.
        variances: Whether EM fits the residual variances, which in Kaldi are full matrices.
        lda: The dimensions that Kaldi keeps before PLDA; 0 for no LDA.
    """

    cepstra: int = 30
    bands: int = 40
    deltas: int = 1
    vad: bool = True
    cmvn: bool = True
    components: int = 32
    rank: int = 100
    ubm_iterations: int = 10
    matrix_iterations: int = 4
    variances: bool = False
    lda: int = 0


def extraction(setup: Setup) -> str:
    """From `LIST.wavs` to `LIST.iv`. Features and posteriors are computed once, and kept."""
    steps = [f"add-deltas --delta-order={setup.deltas} ark:$j.raw ark:-"]
    steps += ["apply-cmvn-sliding --center=true --cmn-window=300 ark:- ark:-"] * setup.cmvn
    steps += ["select-voiced-frames ark:- ark,s,cs:$j.vad ark:-"] * setup.vad
    vad = "compute-vad --vad-energy-threshold=5.5 --vad-frames-context=2"
    vad += " --vad-proportion-threshold=0.12 ark:$j.raw ark:$j.vad"
    return f"""
for j in {" ".join(LISTS)}; do
    compute-mfcc-feats --dither=0 --num-ceps={setup.cepstra} --num-mel-bins={setup.bands} \\
        scp:$j.wavs ark:$j.raw
    {vad * setup.vad}
    {" | ".join(steps)} > $j.ark
done
gmm-global-init-from-feats --num-frames={UBM_FRAMES} --num-gauss={setup.components} \\
    --num-gauss-init={setup.components // 2} --num-iters={setup.ubm_iterations} \\
    --remove-low-count-gaussians=false ark:train.ark final.dubm
for j in {" ".join(LISTS)}; do
    gmm-global-get-post --n=20 --min-post=0.025 final.dubm ark:$j.ark ark:$j.post
done
ivector-extractor-init --ivector-dim={setup.rank} --use-weights=false \\
    'gmm-global-to-fgmm final.dubm -|' final.ie
for _ in $(seq {setup.matrix_iterations}); do
    ivector-extractor-acc-stats --compute-auxf=false \\
        --update-variances={str(setup.variances).lower()} \\
        final.ie ark:train.ark ark,s,cs:train.post ie.acc
    ivector-extractor-est --diagonalize=false final.ie ie.acc final.ie
done
for j in {" ".join(LISTS)}; do
    ivector-extract --compute-objf-change=false final.ie ark:$j.ark ark,s,cs:$j.post ark:$j.iv
done
"""


def scoring(setup: Setup) -> str:
    """From `LIST.iv` to `cosine-CONDITION.txt` and `plda-CONDITION.txt`."""
    lda = f"ivector-compute-lda --dim={setup.lda} ark:train.unit ark:utt2spk lda.mat"
    project = "ivector-transform lda.mat ark:$j.unit ark:- | ivector-normalize-length ark:- ark:-"
    return f"""
ivector-mean ark:train.iv mean.vec
for j in {" ".join(LISTS)}; do
    ivector-subtract-global-mean mean.vec ark:$j.iv ark:- |
        ivector-normalize-length ark:- ark:$j.unit
done
{lda * bool(setup.lda)}
for j in {" ".join(LISTS)}; do
    {project if setup.lda else "cat $j.unit"} > $j.final
done
ivector-compute-plda ark:spk2utt ark:train.final plda
for j in {" ".join(LISTS[1:])}; do
    ivector-compute-dot-products $j.trials ark:whole.unit ark:$j.unit cosine-$j.txt
    ivector-plda-scoring plda ark:whole.final ark:$j.final $j.trials plda-$j.txt
done
"""
