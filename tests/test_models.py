"""The GMM, total variability and the HMM against independent references, and on hard input."""

import copy

import numpy as np
import pytest
import torch
from helpers import clustered_frames, relative_error
from hmmlearn.hmm import GMMHMM
from sklearn.mixture import GaussianMixture
from torch.autograd import gradcheck

from ivtorch.em import em_step, fit_em
from ivtorch.functional.batches import pad
from ivtorch.functional.blocks import Runs
from ivtorch.functional.gaussians import block_moments
from ivtorch.functional.latent import posterior_mean
from ivtorch.functional.product import multiply, product
from ivtorch.models import GMM, HMM, Statistics, TotalVariability
from ivtorch.runtime.errors import InputError


def numbers(tensor):
    return tensor.detach().double().numpy()


def fitted_gmm(frames, components=5, iterations=3):
    gmm = GMM(components, frames.shape[1])
    fit_em(gmm, [frames], iterations)
    return gmm


@torch.no_grad()
def some_statistics(clips=40, order=2):
    features = clustered_frames(clips * 80).view(clips, 80, 4) + 0.5 * torch.randn(clips, 1, 4)
    return fitted_gmm(features.flatten(0, 1)).statistics(
        features, torch.full((clips,), 80), order=order
    )


def textbook_posteriors(statistics, matrix):
    loadings = numbers(matrix).transpose(1, 0, 2)
    for counts, sums in zip(numbers(statistics.counts), numbers(statistics.sums), strict=True):
        precision = np.eye(matrix.shape[-1])
        precision += sum(n * t.T @ t for n, t in zip(counts, loadings, strict=True))
        covariance = np.linalg.inv(precision)
        yield covariance @ sum(t.T @ f for t, f in zip(loadings, sums.T, strict=True)), covariance


@pytest.mark.filterwarnings("ignore:Best performing initialization")
def test_gmm_iteration_matches_scikit_learn():
    frames = clustered_frames() + 50
    gmm = fitted_gmm(frames, iterations=2)
    mixture = gmm.mixture
    reference = GaussianMixture(
        5,
        covariance_type="diag",
        max_iter=1,
        reg_covar=0,
        weights_init=numbers(mixture.weights) / numbers(mixture.weights).sum(),
        means_init=numbers(mixture.means),
        precisions_init=1 / numbers(mixture.variances),
    ).fit(numbers(frames))
    assert float(em_step(gmm, [frames])) == pytest.approx(reference.lower_bound_, abs=1e-4)
    assert relative_error(mixture.weights, reference.weights_) < 1e-4
    assert relative_error(mixture.means - 50, reference.means_ - 50) < 1e-4
    assert relative_error(mixture.variances, reference.covariances_) < 1e-4
    assert relative_error(gmm(frames), reference.score_samples(numbers(frames))) < 1e-4


def test_statistics_of_clips_and_windows_match_the_textbook_form():
    frames = clustered_frames(600)
    gmm = fitted_gmm(frames)
    clips = [frames[:400], frames[400:530]]
    runs, windows = Runs.whole(torch.tensor([4, 1])).with_windows(2)
    found = gmm.statistics(*pad(clips), runs, order=2)
    assert windows.tolist() == [3, 1]
    stretches = [*clips, frames[:200], frames[100:300], frames[200:400], clips[1]]
    means, spreads = gmm.mixture.means.double(), gmm.mixture.variances.double().sqrt()
    for row, stretch in enumerate(stretches):
        z = (stretch[:, None] - means) / spreads
        joint = gmm.mixture.weights.log() - z.square().sum(2) / 2 - spreads.log().sum(1)
        posteriors = joint.softmax(1)[..., None]
        for power, field in enumerate(found):
            expected = (posteriors * z**power).sum(0).T
            assert relative_error(field[row], expected if power else expected[0]) < 1e-4


def test_ivectors_and_the_matrix_update_match_the_textbook_form():
    statistics, model = some_statistics(), TotalVariability(5, 4, 6)
    fit_em(model, [statistics], 1)
    means, covariances = map(
        np.array, zip(*textbook_posteriors(statistics, model.matrix), strict=True)
    )
    assert relative_error(model(statistics), means) < 1e-4

    second = covariances + means[:, :, None] * means[:, None]
    cross = np.einsum("ndc,nr->cdr", numbers(statistics.sums), means)
    weighted = np.einsum("nc,nrs->crs", numbers(statistics.counts), second)
    expected = cross @ np.linalg.inv(weighted) @ np.linalg.cholesky(second.mean(0))
    em_step(model, [statistics])
    # The matrix is defined up to a rotation of w.
    found, expected = numbers(model.matrix.transpose(0, 1)).reshape(-1, 6), expected.reshape(-1, 6)
    assert relative_error(torch.tensor(found @ found.T), expected @ expected.T) < 1e-4


def test_residual_variances_are_recovered():
    loadings, counts = torch.randn(3, 2, 2), torch.full((400, 2), 50.0)
    centres = torch.einsum("dcr,nr->ndc", loadings, torch.randn(400, 2))
    frames = centres + 0.5 * torch.randn(50, 400, 3, 2)
    model = TotalVariability(2, 3, 2, update_variances=True)
    fit_em(model, [Statistics(counts, frames.sum(0), frames.square().sum(0))], 25)
    torch.testing.assert_close(
        model.residual_variances, torch.full((3, 2), 0.25), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("topology", ["left-to-right", "ergodic"])
def test_hmm_iteration_matches_hmmlearn(topology):
    frames = clustered_frames(900)
    clips = list(frames.split([300, 450, 149, 1]))
    hmm = HMM(3, 2, 4, topology, variance_floor=1e-9, min_count=0)
    fit_em(hmm, [pad(clips)], 1)
    reference = GMMHMM(3, 2, n_iter=1, init_params="", params="stmw", implementation="log")
    reference.startprob_ = numbers(hmm.start_logits.double().softmax(-1))
    reference.transmat_ = numbers(hmm.transition_logits.double().softmax(-1))
    reference.weights_ = numbers(hmm.mixture.logits.double().softmax(-1))
    reference.means_, reference.covars_ = numbers(hmm.mixture.means), numbers(hmm.mixture.variances)
    assert relative_error(hmm(*pad(clips)), [reference.score(numbers(c)) for c in clips]) < 1e-5

    reference.fit(numbers(frames), [len(clip) for clip in clips])
    em_step(hmm, [pad(clips)])
    assert relative_error(hmm.start_logits.softmax(-1), reference.startprob_) < 1e-3
    assert relative_error(hmm.transition_logits.softmax(-1), reference.transmat_) < 1e-3
    assert relative_error(hmm.mixture.weights, reference.weights_) < 1e-3
    assert relative_error(hmm.mixture.means, reference.means_) < 1e-3


def em_case(name):
    """A model, its data as one batch, and the same data as many."""
    if name == "gmm":
        frames = clustered_frames(800)
        return GMM(5, 4), [frames], list(frames.split(16))
    if name == "hmm":
        clips = list(clustered_frames(900).split([300, 450, 150]))
        return HMM(2, 2, 4, "ergodic"), [pad(clips)], [pad([clip]) for clip in clips]
    statistics = some_statistics()
    parts = list(map(Statistics, *(field.split(7) for field in statistics)))
    return TotalVariability(5, 4, 3, name == "residual"), [statistics], parts


@pytest.mark.parametrize("name", ["gmm", "hmm", "variability", "residual"])
class TestEveryModel:
    def test_em_climbs(self, name):
        model, batches, _ = em_case(name)
        objectives = np.array(fit_em(model, batches, 8))
        assert np.diff(objectives).min() > -1e-5
        assert objectives[-1] > objectives[0]

    def test_batching_changes_nothing(self, name):
        model, whole, parts = em_case(name)
        other = copy.deepcopy(model)
        fit_em(model, whole, 3)
        fit_em(other, [*parts, other.empty_batch()], 3)
        torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=1e-3, rtol=1e-3)

    def test_e_step_changes_nothing_and_a_second_fit_repeats_nothing(self, name):
        model, batches, _ = em_case(name)
        fit_em(model, batches, 2)
        before = copy.deepcopy(model.state_dict())
        assert all(x.dtype == torch.float64 for x in model.e_step(batches[0]).values())
        assert fit_em(model, batches, 2) == []
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    "frames",
    [
        torch.tensor([[9999.0], [0.0]]),
        torch.tensor([[1.0, 2.0], [3.0, 5.0]]).repeat(50, 1),
        torch.stack([torch.arange(100.0), torch.full((100,), 7.0)], 1),
        torch.zeros(50, 3),
    ],
    ids=["far from zero", "few distinct frames", "constant dimension", "all alike"],
)
def test_degenerate_frames_give_finite_models(frames):
    gmm, hmm = fitted_gmm(frames, 8, 10), HMM(5, 3, frames.shape[1])
    fit_em(hmm, [pad([frames])], 5)
    for model in gmm, hmm:
        assert all(p.isfinite().all() for p in model.parameters())
        assert (model.mixture.variances > 0).all()
    assert hmm(*pad([frames])).isfinite().all()
    gmm.statistics(*pad([frames])).sums.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in gmm.parameters())


def test_a_starved_component_is_reseeded():
    frames = clustered_frames()
    gmm = fitted_gmm(frames)
    gmm.mixture.locations.data[0] = 1000
    em_step(gmm, [frames])
    assert gmm.mixture.weights[0] > 0.05
    assert gmm.mixture.locations.abs().max() < 5


def test_a_rank_above_the_number_of_clips_trains():
    statistics, model = some_statistics(clips=3), TotalVariability(5, 4, 16)
    fit_em(model, [statistics], 10)
    assert model(statistics).isfinite().all()
    assert model(statistics).norm() > 0.1
    with pytest.raises(InputError, match="rank 21 must be 1 to 20"):
        TotalVariability(5, 4, 21)


def doubles(*shapes):
    return [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("order", [1, 2])
def test_gradient_of_the_moments(order):
    real = torch.rand(2, 6) < 0.8
    assert gradcheck(lambda x, w: block_moments(x, real, w, order), doubles((2, 6, 3), (4, 7)))


def test_gradient_of_the_ivector():
    assert gradcheck(posterior_mean, doubles((3, 4), (3, 2, 4), (2, 4, 5)))


def test_the_fast_product_and_its_gradient_match_float64():
    left, right = torch.randn(300, 70, requires_grad=True), torch.randn(70, 90, requires_grad=True)
    found, expected = product(left, right), left.double() @ right.double()
    assert relative_error(found, expected) < 1e-6
    gradients = (torch.autograd.grad(x.sin().sum(), [left, right]) for x in (found, expected))
    assert max(map(relative_error, *gradients)) < 1e-4


def test_float32_ivectors_of_long_clips_match_float64():
    """Few directions vary, so the precisions span five orders of magnitude."""
    counts = 500 + 100 * torch.rand(30, 16)
    offsets = torch.randn(30, 8) @ torch.randn(8, 12 * 16)
    statistics = Statistics(counts, counts[:, None] * offsets.view(30, 12, 16))
    model = TotalVariability(16, 12, 70)
    fit_em(model, [statistics], 3)
    expected = np.array([mean for mean, _ in textbook_posteriors(statistics, model.matrix)])
    assert relative_error(model(statistics), expected) < 2e-5


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("turned", range(4))
def test_the_fast_product_is_right_for_factors_in_any_layout(batch, turned):
    left = torch.randn(*batch, 300, 70).mT if turned & 1 else torch.randn(*batch, 70, 300)
    right = torch.randn(*batch, 130, 300).mT if turned & 2 else torch.randn(*batch, 300, 130)
    for columns in right, right[..., 3:]:
        expected = (left.double() @ columns.double()).float()
        torch.testing.assert_close(multiply(left, columns), expected, atol=1e-4, rtol=1e-4)
