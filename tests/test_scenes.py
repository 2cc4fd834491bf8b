"""Scenes, and the times of the sounds that they are made from."""

import numpy as np
import pytest
import torch
from helpers import RATE, tone

from ivtorch.data.activity import STEP, Habits, loudness
from ivtorch.data.clips import Clips, Event
from ivtorch.data.scenes import Scenes, block_targets
from ivtorch.runtime.waveforms import Deferred
from ivtorch.training.locating import Locator


def bursts(seconds, *stretches, floor=1e-4):
    samples = floor * np.random.default_rng(0).standard_normal(round(seconds * RATE))
    for onset, offset in stretches:
        samples[round(onset * RATE) :][: round((offset - onset) * RATE)] += tone(offset - onset)
    return samples.astype(np.float32)


@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        (bursts(2, (0, 0.5), (0.7, 1), (1.5, 2)), [(0, 1), (1.5, 2)]),
        (bursts(5, (2, 2.5), (2.7, 3)), [(2, 2.5), (2.7, 3)]),
        (bursts(5, (2, 3), floor=0.06), [(2, 3)]),
        (bursts(3, floor=0.1), [(0, 3)]),
        (np.zeros(RATE, np.float32), [(0, 1)]),
    ],
    ids=["cut", "uncut", "on a floor", "steady", "silent"],
)
def test_loudness_shows_where_a_clips_sound_is(clip, expected):
    level = loudness(clip, RATE)
    np.testing.assert_allclose(Habits.of([level]).sounds(level) * STEP, expected, atol=0.021)


def test_timed_clips_keep_their_times_beside_untimed_ones():
    waveforms = [torch.from_numpy(bursts(5, (2, 3)))] * 3
    events = [[Event(1, 4, "a")], None, None]
    clips = Clips(waveforms, torch.tensor([[1.0], [1], [0]]), ["a"], RATE, None, events)
    assert Locator(clips).by_loudness() == [[(1, 4, "a")], [(2, 3, "a")], []]


def test_a_scenes_events_are_where_its_sounds_are(monkeypatch):
    monkeypatch.setattr("ivtorch.data.layers._ROOM_CHANCE", 0)
    times = [(0.5, 1.5), (3, 3.2)]
    events = [[Event(*x, "a") for x in times]]
    scenes = Scenes(
        Clips([torch.from_numpy(bursts(5, *times))], torch.ones(1, 1), ["a"], RATE, None, events),
        6.4,
        [0],
    )
    scenes.backgrounds.background = lambda size, rng: np.zeros(size, np.float32)
    scenes.backgrounds.stranger = lambda rng: np.zeros(9, np.float32)
    agreeing = []
    for waveform, events in [*(scenes.make([n]) for n in range(40)), scenes.recording([0])]:
        if events:
            heard = loudness(waveform.numpy(), RATE) > -45
            labelled = block_targets(events, ["a"], len(heard), STEP)[:, 0].numpy() > 0
            agreeing.append((heard & labelled).sum() / (heard | labelled).sum())
    assert len(agreeing) > 30
    assert np.median(agreeing) > 0.95
    assert min(agreeing) > 0.7


@pytest.mark.parametrize("rate", [4000, RATE, 44100])
def test_any_clips_make_finite_scenes_that_their_key_determines(rate):
    waveforms = [torch.randn(3), torch.zeros(3 * rate), torch.randn(9 * rate), torch.zeros(5)]
    events = [[Event(0, len(x) / rate, "a")] for x in waveforms[:3]] + [[]]
    clips = Clips(waveforms, torch.tensor([[1.0]] * 3 + [[0]]), ["a"], rate, None, events)
    one, other = (Scenes(clips, 1.5, [0]) for _ in range(2))
    scenes = [one.make([n]) for n in range(60)]
    for waveform, events in scenes:
        assert waveform.shape == (1.5 * rate,)
        assert waveform.isfinite().all()
        assert all(0 <= event.onset < event.offset <= 1.5 for event in events)
    assert torch.equal(other.make([59]).waveform, scenes[59].waveform)


def test_targets_are_shares_of_blocks_with_a_notch_between_sounds_that_touch():
    events = [Event(0.5, 6, "a"), Event(6, 8, "a"), Event(0, 4, "b"), Event(2, 5.25, "b")]
    assert block_targets(events, ["a", "b"], 9, 1.0).T.tolist() == [
        [0.5, 1, 1, 1, 0, 0, 1, 1, 0],
        [1, 1, 1, 1, 1, 0.25, 0, 0, 0],
    ]


def test_a_large_corpus_is_decoded_once_and_only_a_sample_is_held(monkeypatch):
    monkeypatch.setattr("ivtorch.data.layers._HELD_SAMPLES", 60 * RATE)
    loads = []
    songs = [
        Deferred(60 * RATE, lambda n=n: loads.append(n) or torch.randn(60 * RATE)) for n in range(4)
    ]
    events = [[Event(0, 60, label)] for label in "aaab"]
    scenes = Scenes(
        Clips(songs, torch.eye(2)[[0, 0, 0, 1]], ["a", "b"], RATE, None, events), 2, [0]
    )
    assert {event.label for n in range(20) for event in scenes.make([n]).events} == {"a", "b"}
    assert len(loads) == len(set(loads))
    assert scenes.layers.clips.targets.sum(0).tolist() == [3, 3]
