"""The peers' side of each stage: Kaldi, scikit-learn and hmmlearn, each at its best."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from measuring import Cost, of_command
from workloads import Ours, Stages, Workload

from ivtorch.models.mixture import FullMixture, Mixture

# Parts that stay in cache suit scikit-learn far better than all frames at once.
_PART_FRAMES = {"diag": 2000, "full": 2000}
_LOG_FLOOR = -40


def kaldi(programs: Path, load: Workload, files: list[Path]) -> dict[str, Callable[[int], Cost]]:
    """Each stage's cost on one core or two. Kaldi uses two by running a job on each half."""
    if not (programs / "ivector-extract").is_file():
        raise FileNotFoundError(f"there is no ivector-extract in {programs}")
    folder, middle = files[0].parent, len(files) // 2
    for job, some in {"all": files, "a": files[:middle], "b": files[middle:]}.items():
        (folder / f"{job}.wavs").write_text("".join(f"{x.stem} {x.name}\n" for x in some))
    setting = (
        f"export PATH={shlex.quote(str(programs.resolve()))}:$PATH OMP_NUM_THREADS=1"
        " OPENBLAS_NUM_THREADS=1; unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE"
    )

    def stage(each: str, join: str = "", after: str = "") -> Callable[[int], Cost]:
        """`each` runs for every job `$j`; `join` adds two jobs' accumulators."""
        one = f"j=all; {each}"
        two = f"(j=a; {each}) & (j=b; {each}); wait $!; {join or ':'}"
        return lambda cores: of_command(f"{setting}; {(one, two)[cores - 1]}; {after}", folder)

    features = (
        f"compute-mfcc-feats --dither=0 --num-ceps={load.cepstra} --num-mel-bins={load.bands}"
        " scp:$j.wavs ark:- | add-deltas ark:- ark,scp:$j.ark,$j.scp"
    )
    posteriors = "gmm-global-get-post --n=20 --min-post=0.025 0.dubm scp:$j.scp ark:$j.post"
    extract = (
        "ivector-extract --compute-objf-change=false 1.ie scp:$j.scp ark,s,cs:$j.post ark:$j.iv"
    )
    keep_all = "--remove-low-count-gaussians=false"
    stages = {
        "features": stage(features),
        "ubm": stage(
            "gmm-global-acc-stats 0.dubm scp:$j.scp $j.acc",
            "gmm-global-sum-accs all.acc a.acc b.acc",
            f"gmm-global-est {keep_all} 0.dubm all.acc 1.dubm",
        ),
        "statistics": stage(posteriors),
        "matrix": stage(
            "ivector-extractor-acc-stats --compute-auxf=false --update-variances=false"
            " 0.ie scp:$j.scp ark,s,cs:$j.post $j.iacc",
            "ivector-extractor-sum-accs a.iacc b.iacc all.iacc",
            "ivector-extractor-est --diagonalize=false 0.ie all.iacc 1.ie",
        ),
        "extract": stage(extract),
        "audio-to-ivector": stage(f"{features}; {posteriors}; {extract}"),
    }
    stage(
        f"{features}; gmm-global-init-from-feats --num-frames=100000 --num-gauss={load.components}"
        f" --num-gauss-init=64 --num-iters=10 {keep_all} scp:all.scp 0.dubm;"
        f" ivector-extractor-init --ivector-dim={load.rank} --use-weights=false"
        " 'gmm-global-to-fgmm 0.dubm -|' 0.ie; cp 0.ie 1.ie"
    )(1)
    # Any stage may be run by itself.
    stage(posteriors)(1)
    stage(f"{features}; {posteriors}")(2)
    return stages


def scikit_learn(ours: Ours) -> Stages:
    """In float32, from ivtorch's UBMs."""
    diagonal, full = _peer_of(ours.stream.ubm.mixture), _peer_of(ours.full_ubm.mixture)
    frames = np.concatenate(ours.frames)
    clips = [clip for values, _ in ours.features for clip in values.numpy()]

    def statistics() -> None:
        for clip in clips:
            for part in _parts(clip, diagonal):
                chances = diagonal.predict_proba(part)
                chances.sum(0), chances.T @ part

    return {
        "ubm": lambda: _iteration(diagonal, frames),
        "full-ubm": lambda: _iteration(full, ours.some_frames.numpy()),
        "statistics": statistics,
    }


def _peer_of(mixture: Mixture) -> Any:
    from sklearn.mixture import GaussianMixture

    full = isinstance(mixture, FullMixture)
    peer = GaussianMixture(len(mixture.weights), covariance_type="full" if full else "diag")
    peer.weights_, peer.means_ = mixture.weights.numpy(), mixture.means.numpy()
    if isinstance(mixture, FullMixture):
        factors = (mixture.whitening() / mixture.scale).mT
    else:
        factors = mixture.variances.rsqrt()
    peer.precisions_cholesky_ = factors.contiguous().numpy()
    return peer


def _parts(frames: np.ndarray, peer: Any) -> list[np.ndarray]:
    return np.array_split(frames, -(-len(frames) // _PART_FRAMES[peer.covariance_type]))


def _iteration(peer: Any, frames: np.ndarray) -> None:
    """Its E-step and its estimates for each part, pooled by their counts.

    Its `fit` would take all frames at once, and add an initialisation and a last E-step.
    """
    from sklearn.mixture import _gaussian_mixture as steps

    kind, counts = peer.covariance_type, np.zeros_like(peer.weights_)
    first, second = np.zeros_like(peer.means_), np.zeros_like(peer.precisions_cholesky_)

    def squared(x: np.ndarray) -> np.ndarray:
        return x[:, :, None] * x[:, None] if kind == "full" else x * x

    axes = (-1, 1, 1) if kind == "full" else (-1, 1)
    for part in _parts(frames, peer):
        # Denormal posteriors would slow its products many times over.
        chances = np.exp(np.maximum(peer._e_step(part)[1], _LOG_FLOOR))
        sizes, means, spreads = steps._estimate_gaussian_parameters(part, chances, 0.0, kind)
        counts, first = counts + sizes, first + sizes[:, None] * means
        second = second + sizes.reshape(axes) * (spreads + squared(means))
    spreads = second / counts.reshape(axes) - squared(first / counts[:, None])
    ridge = 1e-3 * (np.eye(frames.shape[1], dtype=frames.dtype) if kind == "full" else 1)
    steps._compute_precision_cholesky(spreads + ridge, kind)


def hmmlearn(ours: Ours) -> Stages:
    """From ivtorch's HMM."""
    from hmmlearn.hmm import GMMHMM

    if (hmm := ours.hmm) is None:
        return {}
    frames = np.concatenate(ours.frames)
    lengths = np.concatenate([lengths for _, lengths in ours.features])

    def iteration() -> None:
        peer = GMMHMM(*hmm.mixture.weights.shape, implementation="log")
        peer.startprob_ = hmm.start_logits.double().softmax(-1).numpy()
        peer.transmat_ = hmm.transition_logits.double().softmax(-1).numpy()
        peer.weights_, peer.means_ = hmm.mixture.weights.numpy(), hmm.mixture.means.numpy()
        peer.covars_ = hmm.mixture.variances.numpy()
        peer._check()
        # Its `fit` would add k-means, even for parameters that are given.
        peer._do_mstep(peer._do_estep(frames, lengths)[0])

    return {"hmm": iteration}
