"""Full covariances, aligners and realignment, against independent references."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import RATE, relative_error, tiny_config
from sklearn.mixture import GaussianMixture
from test_devices import OneDevice
from torch import nn
from torch.autograd import gradcheck

import ivtorch
from ivtorch.config import EMConfig, ModelConfig, StreamConfig, TrackerConfig
from ivtorch.em import em_step, fit_em
from ivtorch.features import LogMel
from ivtorch.functional.batches import pad
from ivtorch.functional.blocks import Runs
from ivtorch.models import GMM, Extractor, Stream, TotalVariability
from ivtorch.models.aligners import frame_posteriors
from ivtorch.models.fitting import fit_extractor
from ivtorch.models.gmm import AlignedGMM
from ivtorch.runtime.errors import InputError
from ivtorch.training.optimiser import new_optimiser
from ivtorch.workspace import Workspace


def correlated_frames(count=1500, dim=4, clusters=3):
    which = torch.randint(clusters, (count,))
    shapes = (torch.eye(dim) + 0.4 * torch.randn(clusters, dim, dim).tril(-1))[which]
    return 2 * torch.randn(clusters, dim)[which] + (shapes @ torch.randn(count, dim, 1))[..., 0]


def numbers(tensor):
    return tensor.detach().double().numpy()


def fitted(frames, covariance="full", components=3, iterations=3, **limits):
    fit_em(gmm := GMM(components, frames.shape[1], covariance, **limits), [frames], iterations)
    return gmm


def gaussians(mixture):
    """Weights, means and covariances in float64."""
    full = getattr(mixture, "covariances", mixture.variances.diag_embed())
    return [x.detach().double() for x in (mixture.weights, mixture.means, full)]


def textbook_alignment(frames, weights, means, covariances):
    """Posteriors `(T, C)` and whitened frames `(T, C, D)`."""
    offsets, factors = frames.double()[:, None] - means, torch.linalg.cholesky(covariances)
    z = torch.einsum("cde,tce->tcd", factors.inverse(), offsets)
    return (weights.log() - z.square().sum(2) / 2 - factors.logdet()).softmax(1), z


@pytest.mark.filterwarnings("ignore:Best performing initialization")
@pytest.mark.parametrize("dim", [1, 2, 4, 5])
def test_a_full_iteration_matches_scikit_learn(dim):
    frames = correlated_frames(dim=dim) + 50
    gmm = fitted(frames, variance_floor=1e-6)
    weights, means, covariances = map(numbers, gaussians(gmm.mixture))
    start = {"weights_init": weights / weights.sum(), "means_init": means}
    start["precisions_init"] = np.linalg.inv(covariances)
    reference = GaussianMixture(3, max_iter=1, reg_covar=0, **start).fit(numbers(frames))
    batches = [*frames.split(400), gmm.empty_batch()]
    assert float(em_step(gmm, batches)) == pytest.approx(reference.lower_bound_, abs=1e-4)
    assert relative_error(gmm.mixture.weights, reference.weights_) < 1e-4
    assert relative_error(gmm.mixture.means - 50, reference.means_ - 50) < 1e-4
    assert relative_error(gmm.mixture.covariances, reference.covariances_) < 1e-4
    assert relative_error(gmm(frames), reference.score_samples(numbers(frames))) < 1e-4


@pytest.mark.parametrize("given", [False, True], ids=["own", "given"])
@pytest.mark.parametrize(("covariance", "dim"), [("diagonal", 4), ("full", 4), ("full", 3)])
def test_statistics_match_the_textbook_form(covariance, dim, given):
    frames = correlated_frames(600, dim)
    gmm = fitted(frames, covariance)
    posteriors, z = textbook_alignment(frames, *gaussians(gmm.mixture))
    posteriors = torch.randn(600, 3).softmax(1) if given else posteriors
    mask = torch.rand(600) < 0.7
    kept, shares = (pad([x[:400], x[400:530]])[0] for x in (mask, posteriors))
    runs, _ = Runs.whole(torch.tensor([4, 1])).with_windows(3)
    clips = pad([frames[:400], frames[400:530]])
    found = gmm.statistics(*clips, runs, 2, kept, shares if given else None)
    for row, span in enumerate([(0, 400), (400, 530), (0, 300), (100, 400)]):
        for power, field in enumerate(found):
            expected = ((posteriors * mask[:, None])[..., None] * z**power)[slice(*span)].sum(0).T
            assert relative_error(field[row], expected if power else expected[0]) < 1e-4


def test_full_statistics_have_exact_gradients():
    frames = correlated_frames(200, 4).double()
    gmm = fitted(frames.float(), components=2).double()
    clips = frames[:10].view(2, 5, 4).clone().requires_grad_()
    inputs = clips, *gmm.parameters()
    assert gradcheck(lambda x, *_: tuple(gmm.statistics(x, torch.tensor([5, 3]), order=2)), inputs)


def test_map_adaptation_of_a_full_mixture_moves_its_means_to_the_frames():
    gmm, own = fitted(frames := correlated_frames()), frames[:200] + 0.3
    posteriors, _ = textbook_alignment(own, *gaussians(gmm.mixture))
    expected = (posteriors.T @ own.double() + 16 * gmm.mixture.means) / (posteriors.sum(0) + 16)[
        :, None
    ]
    counts, sums, _ = gmm.statistics(*pad([own]))
    assert relative_error(gmm.adapted(counts[0], sums[0]).mixture.means, expected) < 1e-5


@pytest.mark.parametrize(
    "frames",
    [
        torch.tensor([[9999.0, 1.0], [0.0, 2.0]]),
        torch.tensor([[1.0, 2.0], [3.0, 5.0]]).repeat(50, 1),
        torch.arange(100.0)[:, None] * torch.tensor([1.0, 2.0, 0.0]),
        torch.zeros(50, 3),
    ],
    ids=["far from zero", "few distinct frames", "on a line", "all alike"],
)
def test_degenerate_frames_give_a_finite_full_mixture(frames):
    gmm = fitted(frames, components=8, iterations=6)
    assert (torch.linalg.eigvalsh(gmm.mixture.covariances.double()) > 0).all()
    gmm.statistics(*pad([frames]), order=2).squares.square().sum().backward()
    assert all(p.isfinite().all() and p.grad.isfinite().all() for p in gmm.parameters())


def test_a_starved_full_component_takes_half_of_the_heaviest():
    gmm = fitted(frames := correlated_frames())
    gmm.mixture.locations.data[0] = 1000
    em_step(gmm, [frames])
    weights, _, covariances = gaussians(gmm.mixture)
    assert weights[0] > 0.2
    assert sum(torch.equal(covariances[0], x) for x in covariances) == 2


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_given_posteriors_give_their_weighted_moments_and_split_no_component(covariance):
    frames, posteriors = correlated_frames(), torch.randn(1500, 4).mul(3).softmax(1)
    posteriors[:, 3] = 0
    gmm = AlignedGMM(4, 4, covariance)
    fit_em(gmm, [torch.cat([frames, posteriors], 1), gmm.empty_batch()], 1)
    _, means, covariances = gaussians(gmm.mixture)
    for mean, found, weights in zip(means, covariances, numbers(posteriors).T[:3], strict=False):
        expected = np.cov(numbers(frames).T, aweights=weights, bias=True)
        assert relative_error(mean, np.average(numbers(frames), 0, weights)) < 1e-4
        assert (
            relative_error(found, expected if covariance == "full" else expected * np.eye(4)) < 1e-4
        )
    assert covariances.isfinite().all()


def test_each_frame_takes_the_nearest_scores_whatever_their_rate():
    scores = 50 * torch.eye(3).expand(2, 3, 3)
    found = frame_posteriors(
        scores, torch.tensor([3, 2]), torch.zeros(2, 6, 1), torch.tensor([6, 3])
    )
    assert found[0].argmax(1).tolist() == [0, 0, 1, 1, 2, 2]
    assert found[1, :3].argmax(1).tolist() == [0, 1, 1]


class Network(nn.Module):
    def __init__(self, sample_rate, components, more=0):
        super().__init__()
        self.mel = LogMel(sample_rate, hop=0.02, bands=8)
        self.layers = nn.Sequential(nn.Dropout(), nn.Linear(8, components + more))

    def forward(self, waveforms, lengths):
        frames, counts = self.mel(waveforms, lengths)
        return self.layers(frames), counts


SMALL = StreamConfig(feature_args={"bands": 16, "cepstra": 4, "deltas": 0}, components=4, rank=4)
ALIGNED = replace(SMALL, aligner=Network, vad=True)


def test_an_aligner_sets_the_counts_and_em_sees_none_of_its_dropout(bank):
    clips = [sound.waveform for sound in bank.events[::12]]
    one = Extractor(ModelConfig(streams=[replace(ALIGNED, vad=False)]))
    for extractor in one, (other := copy.deepcopy(one)):
        fit_extractor(extractor, clips, EMConfig(1, 1))
    torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=0, rtol=0)
    assert all(module.training for module in one.modules())

    (stream,) = one.eval()
    expected = stream.aligner(*pad(clips[:1]))[0][0].softmax(1).mean(0)
    counts = stream.statistics(*pad(clips[:2])).counts[0]
    assert relative_error(counts / counts.sum(), expected) < 0.02


def test_such_streams_are_tuned_saved_and_loaded(bank, tmp_path):
    config = tiny_config("--training.tuning.epochs=1", "--training.background=false")
    streams = [replace(SMALL, covariance="full", order=2, vad=True), ALIGNED]
    model = ivtorch.Detector(ModelConfig(RATE, streams, task="multi-label", tracker=None), "ab")
    clips = [sound.waveform for sound in bank.events[::12]]
    fit_extractor(model.extractor, clips, EMConfig(2, 2, realign_every=1))
    before = copy.deepcopy(model.extractor.state_dict())

    optimiser = new_optimiser(model, nn.Identity(), config.training, None)
    embedded = model.extractor.embed(*pad(clips))
    (embedded.clips[:, 0].sum() + embedded.windows[:, 4].sum()).backward()
    optimiser.step()
    after = model.extractor.state_dict()
    for name in "0.ubm.mixture.couplings", "1.aligner.layers.1.weight", "1.ubm.mixture.locations":
        assert 0 < (after[f"streams.{name}"] - before[f"streams.{name}"]).abs().max() < 0.02

    ivtorch.save(model, tmp_path / "model")
    with pytest.raises(InputError, match=r"needs the class '.*\.Network'.*--features"):
        ivtorch.load(tmp_path / "model")
    loaded = ivtorch.load(tmp_path / "model", features=[Network])
    assert torch.equal(loaded.extractor(*pad(clips)), model.extractor.eval()(*pad(clips)))


def test_such_streams_need_no_cpu_tensor_and_no_value_on_the_host():
    streams = [replace(x, covariance="full", order=2, vad=True) for x in (SMALL, ALIGNED)]
    extractor = Extractor(ModelConfig(streams=streams)).to("meta")
    with OneDevice():
        vectors = extractor(torch.zeros(2, RATE, device="meta"), torch.tensor([RATE, RATE // 2]))
        vectors.sum().backward()
        for stream, width in zip(extractor, (4, 8), strict=True):
            assert em_step(stream.ubm, [torch.zeros(50, width, device="meta")]).is_meta
    assert extractor.streams[1].aligner.layers[1].weight.grad.is_meta


def test_wrong_settings_are_named():
    with pytest.raises(InputError, match="gives 5 scores a frame, but components is 4"):
        Stream(replace(ALIGNED, aligner_args={"more": 1}), RATE)
    with pytest.raises(InputError, match="diagonal or full"):
        Stream(replace(SMALL, covariance="tied"), RATE)
    both = replace(ALIGNED, covariance="full")
    with pytest.raises(InputError, match="tracker"):
        ModelConfig(tracker=TrackerConfig([both]))
    assert ModelConfig(streams=[both]).settled_tracker().streams == [SMALL]


def shifted_clips():
    sizes = torch.randint(40, 120, (20,)).tolist()
    return [clip + torch.randn(3) for clip in correlated_frames(sum(sizes), 3).split(sizes)]


def on_frames(covariance="diagonal"):
    stream = StreamConfig(components=3, rank=2, covariance=covariance)
    return Extractor(ModelConfig(streams=[stream], window=None).for_frames(3))


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_realignment_matches_the_textbook_form(covariance):
    clips, plain, realigned = shifted_clips(), on_frames(covariance), on_frames(covariance)
    flat = [clip.flatten() for clip in clips]
    fit_extractor(plain, flat, EMConfig(2, 2, None))
    fit_extractor(realigned, flat, EMConfig(2, 3, None, realign_every=2))
    weights, means, covariances = gaussians(plain.streams[0].ubm.mixture)
    matrix = plain.streams[0].variability.matrix.detach().double().transpose(0, 1)

    def posterior(means):
        aligned = [textbook_alignment(clip, weights, means, covariances) for clip in clips]
        counts = torch.stack([shares.sum(0) for shares, _ in aligned])
        sums = torch.stack([torch.einsum("tc,tcd->cd", *x) for x in aligned])
        spread = (torch.eye(2) + torch.einsum("nc,cdr,cds->nrs", counts, matrix, matrix)).inverse()
        return counts, sums, torch.einsum("nrs,cds,ncd->nr", spread, matrix, sums), spread

    counts, sums, w, _ = posterior(means)
    residuals = sums - torch.einsum("nc,cdr,nr->ncd", counts, matrix, w)
    origin = residuals.sum(0) / counts.sum(0)[:, None] + matrix @ w.mean(0)
    moved = means + (torch.linalg.cholesky(covariances) @ origin[..., None])[..., 0]
    assert relative_error(realigned.streams[0].ubm.mixture.means - means, moved - means) < 1e-3

    counts, sums, w, spread = posterior(moved)
    second = spread + w[:, :, None] * w[:, None]
    cross, weighted = (
        torch.einsum("ncd,nr->cdr", sums, w),
        torch.einsum("nc,nrs->crs", counts, second),
    )
    expected = (cross @ weighted.inverse() @ torch.linalg.cholesky(second.mean(0))).flatten(0, 1)
    # The matrix is defined up to a rotation of w.
    found = realigned.streams[0].variability.matrix.transpose(0, 1).flatten(0, 1)
    assert relative_error(found @ found.T, expected @ expected.T) < 1e-4


def test_realignment_resumes_repeats_nothing_and_keeps_one_alignment_on_disk(tmp_path, monkeypatch):
    clips, config = [x.flatten() for x in shifted_clips()], EMConfig(2, 5, realign_every=2)
    reports = {}
    fit_extractor(whole := on_frames(), clips, config, report=reports.__setitem__)
    assert {name: len(x) for name, x in reports.items()} == {"ubm_0": 2, "matrix_0": 5}

    def killed(model, sums, m_step=TotalVariability.m_step):
        if model.em_iterations == 3:
            raise KeyboardInterrupt
        m_step(model, sums)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(TotalVariability, "m_step", killed)
        fit_extractor(on_frames(), clips, config, workspace=Workspace(tmp_path, 0))
    resumed = on_frames()
    for workspace in Workspace(tmp_path, 0), None:
        fit_extractor(resumed, clips, config, workspace=workspace, report=reports.__setitem__)
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert len(reports["matrix_0"]) == 2
    # Those of the frames, and those of the last statistics.
    assert len({path.name[:32] for path in tmp_path.glob(f"*-{'[0-9a-f]' * 32}.*")}) == 2
