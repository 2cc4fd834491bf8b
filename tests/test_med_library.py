"""Warping, MAP, WCCN, LDA, PLDA, calibration and NIST's figures, against references."""

import numpy as np
import pytest
import torch
from helpers import clustered_frames, relative_error
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score, roc_curve

from ivtorch.backends import PLDA
from ivtorch.em import fit_em
from ivtorch.experiments.baselines.calibration import Calibration
from ivtorch.features import MFCC
from ivtorch.functional.batches import pad
from ivtorch.functional.gaussians import mixture_likelihoods
from ivtorch.functional.warping import drop_repeats, warp
from ivtorch.losses import DetectionCost
from ivtorch.metrics import Detection
from ivtorch.models import GMM, LDA, WCCN, TotalVariability, TwoCovariance
from ivtorch.models.projections import Classes


def test_warping_matches_ranks_with_ties_across_chunks_and_padding():
    clips = [(3 * torch.randn(size, 700)).round() for size in (300, 9, 1)]
    values, lengths = pad(clips)
    for clip, found in zip(clips, warp(values, lengths, 6), strict=True):
        for step in range(len(clip)):
            window = clip[max(0, step - 6) : step + 7]
            ranks = stats.rankdata(window, axis=0)[min(step, 6)]
            np.testing.assert_allclose(
                found[step], stats.norm.ppf((ranks - 0.5) / len(window)), atol=1e-5
            )


def test_repeats_are_dropped_and_gradients_pass_the_whole_front_end():
    clips = [torch.tensor([1.0, 1, 1, 2, 1, 0, 0])[:, None], torch.tensor([5.0, 5])[:, None]]
    values, lengths = drop_repeats(*pad(clips))
    assert (values[0, :, 0].tolist(), lengths.tolist()) == ([1, 2, 1, 0], [4, 1])

    waveform = torch.cat([torch.randn(16000), torch.zeros(32000)])[None].requires_grad_()
    features, lengths = MFCC(drop_repeats=True, warp=3.0)(waveform, torch.tensor([48000]))
    features.sin().sum().backward()
    assert 100 < lengths < 110
    assert waveform.grad.isfinite().all()
    assert waveform.grad.abs().sum() > 0


def test_map_means_and_likelihoods_match_the_textbook_form():
    frames = clustered_frames()
    fit_em(ubm := GMM(5, 4), [frames], 4)
    own, mixture = frames[:60] + 0.5, ubm.mixture
    normal = torch.distributions.Normal(mixture.means, mixture.variances.sqrt())
    posteriors = (normal.log_prob(own[:, None]).sum(2) + mixture.weights.log()).softmax(1)
    expected = (posteriors.T @ own + 16 * mixture.means) / (posteriors.sum(0)[:, None] + 16)
    counts, sums, _ = ubm.statistics(*pad([own]))
    adapted = ubm.adapted(counts[0], sums[0], 16)
    assert relative_error(adapted.mixture.means, expected) < 1e-5
    weights = torch.stack([gmm.mixture.coefficients() for gmm in (ubm, adapted)])
    found = mixture_likelihoods(mixture.standardise(own), weights)
    assert relative_error(found, torch.stack([ubm(own).sum(), adapted(own).sum()])) < 1e-5


def test_products_kept_for_a_block_do_not_outlive_it():
    model = TotalVariability(3, 2, 4)
    model.matrix.data.normal_()
    statistics = model.empty_batch()._replace(counts=torch.rand(5, 3), sums=torch.randn(5, 2, 3))
    with model.unchanged():
        inside = model(statistics)
    assert torch.equal(model(statistics), inside)
    model.matrix.data *= 2
    fresh = TotalVariability(3, 2, 4)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(model(statistics), fresh(statistics))


def labelled(classes=4, each=30, dim=6):
    targets = torch.eye(classes).repeat(each, 1)
    noise = torch.randn(len(targets), dim) @ (torch.eye(dim) + 0.3 * torch.randn(dim, dim))
    return 5 + targets @ (2 * torch.randn(classes, dim)) + noise, targets


def covariances(vectors, targets):
    """Total and between-class."""
    means = (targets @ (targets.T @ vectors / targets.sum(0)[:, None])).double()
    return np.cov(vectors.T, bias=True), np.cov(means.T, bias=True)


def test_wccn_whitens_within_classes_and_lda_matches_scikit_learn():
    vectors, targets = labelled()
    wccn, lda = WCCN(6, 1e-9), LDA(6, 3, 1e-9)
    for projection in wccn, lda:
        projection.initialise(vectors, targets)
    total, between = covariances(wccn(vectors).detach(), targets)
    np.testing.assert_allclose(total - between, np.eye(6), atol=1e-4)
    reference = LinearDiscriminantAnalysis(solver="eigen").fit(vectors.double(), targets.argmax(1))
    expected = reference.transform((vectors - vectors.mean(0)).double())
    assert relative_error(lda(vectors).abs(), np.abs(expected)) < 1e-4


def test_plda_scores_match_the_two_covariance_ratio():
    vectors, targets = labelled()
    plda = TwoCovariance(6, rank=3, shrinkage=1e-9)
    plda.initialise([Classes.of(vectors, targets)])
    total, between = covariances(vectors, targets)
    joint = stats.multivariate_normal(cov=np.block([[total, between], [between, total]]))
    single, centred = stats.multivariate_normal(cov=total), (vectors - vectors.mean(0)).numpy()
    expected = [
        [joint.logpdf(np.r_[x, e]) - single.logpdf(x) - single.logpdf(e) for e in centred[:4]]
        for x in centred[4:12]
    ]
    assert relative_error(plda(vectors[4:12], vectors[:4]), expected) < 1e-4


def test_plda_em_climbs_the_true_likelihood_and_corrects_the_scatter_form():
    targets = torch.eye(1500).repeat(2, 1)
    vectors = targets @ torch.randn(1500, 2) + torch.randn(3000, 2)
    halves = [Classes.of(vectors[part.any(1)], part[part.any(1)]) for part in targets.chunk(2, 1)]
    plda = TwoCovariance(2, shrinkage=1e-9)
    objectives = fit_em(plda, [*halves, plda.empty_batch()], 25)
    assert np.diff(objectives).min() > -1e-6
    # Pairs make the scatter form say 3; the truth is 1.
    torch.testing.assert_close(plda.spread.square(), torch.ones(2), atol=0.2, rtol=0)
    total, between = covariances(vectors, targets)
    pairs = torch.cat((vectors - vectors.mean(0)).chunk(2), 1)
    density = stats.multivariate_normal(cov=np.block([[total, between], [between, total]]))
    assert objectives[0] == pytest.approx(density.logpdf(pairs).mean() / 2, abs=1e-4)


@pytest.mark.parametrize("iterations", [0, 3])
@pytest.mark.parametrize(("classes", "each"), [(3, 4), (5, 1), (1, 1)])
def test_plda_with_too_few_clips_is_finite(classes, each, iterations):
    vectors, targets = labelled(classes, each, dim=40)
    backend = PLDA(40, classes + 1, iterations=iterations)
    backend.initialise(vectors, torch.nn.functional.pad(targets, (0, 1)))
    scores = backend(torch.cat([vectors, torch.randn(3, 40)]))
    assert scores.isfinite().all()
    assert torch.equal(scores[:-3, :classes].argmax(1), targets.argmax(1))


def test_detection_figures_match_scikit_learn_and_the_threshold_is_strict():
    targets = torch.rand(2000) < 0.1
    scores = (100 + 4 * torch.randn(2000) + 6 * targets).round().double()
    metric = Detection(threshold=105)
    for batch in zip(scores.split(300), targets.split(300), strict=True):
        metric.update(*batch)
    found = metric.compute()
    false_alarms, hits, _ = roc_curve(targets, scores, drop_intermediate=False)
    assert found["miss_at_4fa"] == pytest.approx(1 - hits[false_alarms <= 0.04].max())
    assert found["min_ndc"] == pytest.approx((1 - hits + 12.4875 * false_alarms)[1:].min())
    rates = (scores[targets] <= 105).double().mean(), (scores[~targets] >= 106).double().mean()
    assert found["ndc"] == pytest.approx(float(rates[0] + 12.4875 * rates[1]))
    steep = DetectionCost(alpha=1000)(scores[:, None] - 105.5, targets[:, None])
    assert steep == pytest.approx(float(found["ndc"]))


def test_detection_cost_leaves_a_class_without_positives_alone():
    scores, targets = torch.randn(8, 2, dtype=torch.float64, requires_grad=True), torch.zeros(8, 2)
    targets[:2, 0] = 1
    assert torch.autograd.gradcheck(lambda x: DetectionCost()(x, targets), scores)
    DetectionCost()(scores, targets).backward()
    assert scores.grad[:, 0].all()
    assert not scores.grad[:, 1].any()


def test_calibration_recovers_the_likelihood_ratio_and_fusion_helps():
    targets = (torch.rand(4000, 3) < 0.1).float()
    good, poor = (gap * targets + torch.randn(4000, 3) for gap in (2, 0.5))
    raw = torch.stack([50 * good + torch.tensor([0, 900, -70]), poor], -1)
    alone = Calibration().fit(raw[..., :1], targets)(raw[..., :1])
    assert (alone.logit() - (2 * good - 2)).abs().mean() < 0.2
    summed, weighed = (Calibration(kind).fit(raw, targets)(raw) for kind in ("sum", "logistic"))
    areas = [roc_auc_score(targets, x) for x in (poor, summed, alone, weighed)]
    assert areas == sorted(areas)
