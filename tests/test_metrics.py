import sys
import types

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import binomtest
from sklearn import metrics as reference

from ivtorch.data.clips import Event
from ivtorch.metrics import F1, EventF1, Ranking, SegmentF1
from ivtorch.metrics.bootstrap import bootstrap


def in_batches(metric, scores, targets):
    for batch in zip(scores.split(37), targets.split(37), strict=True):
        metric.update(*batch)
    return metric.compute()


def test_f1_matches_scikit_learn_and_keeps_missed_and_invented_classes_in_the_mean():
    scores, targets = torch.randn(200, 4), torch.rand(200, 4) < 0.3
    scores[:, 0], targets[:, 1] = -1, False
    found = in_batches(F1(4), scores, targets)
    precision, recall, f1, _ = reference.precision_recall_fscore_support(
        targets, scores > 0, average=None, zero_division=0
    )
    expected = {
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "macro_f1": f1.mean(),
        "macro_pr_f1": 2 / (1 / precision.mean() + 1 / recall.mean()),
        "micro_f1": reference.f1_score(targets, scores > 0, average="micro"),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value)


def test_ranking_keeps_the_order_of_large_and_tied_scores():
    targets = torch.rand(300, 1) < 0.3
    scores = (torch.randn(300, 1) * 3 + 4 * targets).round() + 100 * torch.randn(300, 1).sign()
    found = in_batches(Ranking(1), scores, targets)
    assert found["average_precision"] == pytest.approx(
        reference.average_precision_score(targets, scores)
    )
    false_alarms, hits, _ = reference.roc_curve(targets, scores)
    crossing = brentq(lambda x: 1 - x - np.interp(x, false_alarms, hits), 0, 1)
    assert found["eer"] == pytest.approx(crossing, abs=1e-6)


def test_bootstrap_intervals_have_the_binomial_width_and_widen_with_copies_of_a_source():
    targets, decisions = torch.ones(400, 1), (torch.arange(400) % 40 < 30)[:, None]
    scores = decisions.float()
    value, low, high = bootstrap(scores, decisions, targets, list(map(str, range(400))))["recall"]
    assert value == 0.75
    assert high - low == pytest.approx(2 * 1.96 * (0.75 * 0.25 / 400) ** 0.5, rel=0.15)
    _, lower, higher = bootstrap(scores, decisions, targets, list(map(str, range(40))) * 10)[
        "recall"
    ]
    assert higher - lower > 2.5 * (high - low)


def test_a_class_that_is_neither_present_nor_predicted_is_in_no_mean():
    targets = torch.eye(3)[[0, 0, 1, 1]]
    counted = F1(3)(targets, targets)
    assert (counted["macro_f1"], counted["macro_pr_f1"]) == (1, 1)
    assert F1(3)(torch.zeros(2, 3), torch.zeros(2, 3))["macro_f1"] == 0
    figures = bootstrap(targets, targets, targets, list("abcd"))
    assert figures["macro_f1"][0] == 1
    assert figures["f1"][0].isnan().tolist() == [False, False, True]


@pytest.mark.parametrize(("right", "total"), [(4, 4), (0, 4), (7, 10), (40, 40)])
def test_intervals_of_few_clips_are_clopper_and_pearsons(right, total):
    targets, decisions = (torch.arange(total) < right)[:, None], torch.ones(total, 1)
    figures = bootstrap(decisions, decisions, targets, list(map(str, range(total))))
    exact = binomtest(right, total).proportion_ci()
    assert figures["precision"][1:, 0].tolist() == pytest.approx(exact, abs=0.03)


def test_no_figure_of_a_few_sources_is_certain():
    targets = torch.eye(2).repeat(50, 1)
    for name, figure in bootstrap(targets, targets, targets, list("abcd") * 25).items():
        assert (figure[2] - figure[1] > 0.5).all(), name


@pytest.mark.filterwarnings("ignore")
def test_timed_f1_matches_sed_eval(monkeypatch):
    # sed_eval imports, but never uses, a module that setuptools has dropped.
    monkeypatch.setitem(sys.modules, "pkg_resources", types.ModuleType("pkg_resources"))
    from sed_eval.sound_event import EventBasedMetrics, SegmentBasedMetrics

    rng, labels = np.random.default_rng(0), ["a", "b", "c"]
    pairs = [
        (SegmentF1(labels), SegmentBasedMetrics(labels, 1.0)),
        (EventF1(labels), EventBasedMetrics(labels, t_collar=0.2, percentage_of_length=0.2)),
    ]

    def table(events):
        return [
            {"filename": "x", "onset": a, "offset": b, "event_label": c} for a, b, c, _ in events
        ]

    for _ in range(40):
        onsets = rng.uniform(1, 6, rng.integers(1, 5))
        true = [Event(t, t + rng.uniform(0.8, 3), str(rng.choice(labels))) for t in onsets]
        found = [
            e._replace(onset=e.onset + rng.normal(0, 0.15), offset=e.offset + rng.normal(0, 0.2))
            for e in true + true[:1]
            if rng.random() < 0.8
        ]
        for ours, theirs in pairs:
            ours.update(found, true)
            theirs.evaluate(table(true), table(found))
    for ours, theirs in pairs:
        results = theirs.results()
        for name, part in ("micro_f1", "overall"), ("macro_f1", "class_wise_average"):
            assert ours.compute()[name] == pytest.approx(results[part]["f_measure"]["f_measure"])
