"""From tracks to events, and the figures of timed events."""

import numpy as np
import pytest
import torch

from ivtorch.inference.events import LOWEST_THRESHOLD, find_events, referenced
from ivtorch.metrics import Timeline

BLOCK = 0.08


def track(seconds, *stretches, rest=-6.0):
    times = (np.arange(round(seconds / BLOCK)) + 0.5) * BLOCK
    values = np.full(len(times), rest, np.float32)
    for onset, offset, level in stretches:
        values[(times > onset) & (times < offset)] = level
    return values


def edges(values, pause=0.3):
    return [event[:2] for event in find_events(values, "a", BLOCK, len(values) * BLOCK, pause)]


def test_edges_lie_between_the_blocks_and_reach_the_ends_of_the_recording():
    found = edges(track(10, (0, 0.8, 5), (4, 4.16, 5), (8, 10, 5)))
    np.testing.assert_allclose(found, [(0, 0.8), (4, 4.16), (8, 10)], atol=0.02)


def test_a_long_sound_may_pause_for_longer_than_a_brief_one():
    assert len(edges(track(30, (1, 1.4, 5), (2.2, 3, 5)))) == 2
    assert len(edges(track(30, (1, 11, 5), (11.8, 13, 5)))) == 1
    assert len(edges(track(30, (1, 21, 5), (24, 25, 5)))) == 2


def test_sounds_that_touch_are_parted_at_the_end_of_the_notch():
    found = edges(track(4, (0.8, 1.12, 5), (1.28, 1.6, 5)), pause=0)
    np.testing.assert_allclose(found, [(0.8, 1.28), (1.28, 1.6)], atol=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_events_of_any_track_are_in_order_and_inside_the_recording(seed):
    values = 3 * np.random.default_rng(seed).standard_normal(500).astype(np.float32)
    for pause in 0, 0.3:
        events = find_events(values, "a", BLOCK, 40.05, pause)
        times = np.array([event[:2] for event in events])
        assert (np.diff(times.ravel(), prepend=0, append=40.05) >= 0).all()
        assert (times[:, 1] > times[:, 0]).all()
        assert min(event.score for event in events) > LOWEST_THRESHOLD


def test_the_reference_removes_a_lukewarm_background_and_spares_real_sounds():
    rain, begun, song = track(180, rest=1), track(180, (20, 80, 3.5)), track(180, rest=5)
    tracks = referenced(np.stack([rain, begun, song], 1), BLOCK)
    assert edges(tracks[:, 0]) == []
    np.testing.assert_allclose(edges(tracks[:, 1]), [(20, 80)], atol=0.05)
    np.testing.assert_array_equal(tracks[:, 2], song)


def test_the_reference_only_looks_back():
    tracks = np.random.default_rng(0).normal(-2, 2, (2000, 2))
    whole = referenced(tracks, BLOCK)
    np.testing.assert_array_equal(referenced(tracks[:1200], BLOCK), whole[:1200])


def test_the_figures_of_a_worked_example():
    true = [(0, 2, "a", 1), (10, 11, "a", 1), (20, 24, "a", 1)]
    found = [(0.1, 2.1, "a", 3), (21, 24, "a", 2), (30, 31, "a", 1), (40, 41, "a", -1)]
    timeline = Timeline(["a", "absent"], [(found, true, 1200), ([(0, 2, "a", 1)], [], 600)])
    figures = {name: float(x[1]) for name, x in timeline.figures(0.0).items()}
    assert figures == pytest.approx(
        {
            **{"true_events": 3, "found_events": 4, "precision": 1 / 2, "recall": 2 / 3},
            **{"frame_f1": 2 * 4.9 / 15, "segment_f1": 2 * 5 / 16, "overlap_f1": 4 / 7},
            **{"collar_f1": 2 / 7, "false_events_an_hour": 4},
            **{"onset_error": 0.1, "offset_error": 0},
        }
    )


def random_recordings(rng):
    for _ in range(6):
        true, found = [], []
        for label in "ab":
            for start in np.arange(0, 90, 10.0):
                length = rng.uniform(1, 5)
                true += [(start + 2, start + 2 + length, label, 1)] * int(rng.random() < 0.6)
                cuts = start + 2 + np.sort(rng.uniform(-0.6, 1.2, 2)) * [0.5, 0.1] + [0, length]
                for piece in (
                    [cuts] if rng.random() < 0.7 else np.linspace(*cuts, 3)[[[0, 1], [1, 2]]]
                ):
                    found.append((*piece, label, rng.normal(2)))
        yield found, true, 100


@pytest.mark.parametrize("seed", range(3))
def test_psds_is_that_of_trying_every_threshold(seed):
    recordings = list(random_recordings(np.random.default_rng(seed)))

    def inside(event, others):
        shared = sum(max(0, min(event[1], x[1]) - max(event[0], x[0])) for x in others)
        return shared >= 0.7 * (event[1] - event[0])

    def point(label, threshold):
        false = hits = count = 0
        for found, true, _ in recordings:
            found = [x for x in found if x[2] == label and x[3] >= threshold]
            true = [x for x in true if x[2] == label]
            relevant = [x for x in found if inside(x, true)]
            false, count = false + len(found) - len(relevant), count + len(true)
            hits += sum(inside(x, relevant) for x in true)
        return false * 6, hits / count

    levels = [x[3] for found, *_ in recordings for x in found]
    curves = [[(0, 0), *(point(label, level) for level in levels)] for label in "ab"]
    recalls = np.array([[max(y for x, y in c if x <= rate) for rate in range(100)] for c in curves])
    expected = (recalls.mean(0) - recalls.std(0)).clip(0).mean()
    assert 0.05 < expected == pytest.approx(Timeline(["a", "b"], recordings).psds())


def test_thresholds_are_the_lowest_that_meet_a_precision_or_a_false_rate():
    timeline = Timeline(["a", "b"], random_recordings(np.random.default_rng(0)))
    lowest = torch.full((2,), -9.0)
    thresholds = timeline.thresholds_for_precision(0.7, lowest)
    assert (timeline.figures(thresholds)["precision"][0].nan_to_num(1) >= 0.7).all()
    assert (timeline.figures(thresholds - 1e-3)["precision"][0] < 0.7).all()
    thresholds = timeline.thresholds_for_false_rate(60, torch.tensor([0.0, 1.0]), lowest)
    rates = [timeline.figures(thresholds - x)["false_events_an_hour"][1] for x in (0, 1e-3)]
    assert rates == pytest.approx([60, 66])
    assert float(thresholds.diff()) == pytest.approx(1)
