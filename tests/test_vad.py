"""The energy mask."""

from dataclasses import replace

import pytest
import torch
from helpers import RATE, relative_error

from ivtorch.config import EMConfig, ModelConfig, StreamConfig, TrackerConfig
from ivtorch.functional.batches import pad
from ivtorch.models import Extractor, Stream, extraction
from ivtorch.models.fitting import fit_extractor
from ivtorch.runtime.errors import InputError

MFCC = StreamConfig(feature_args={"bands": 16, "cepstra": 4}, components=4, rank=4, vad=True)
PATCHES = replace(MFCC, features="ivtorch.features.Patches", feature_args={"bands": 16}, order=2)
OTHER = replace(MFCC, features="ivtorch.features.LogMel", feature_args={"bands": 8})


def burst():
    """Three seconds, of which the second is loud."""
    return torch.randn(3 * RATE) * torch.tensor([1e-3, 1, 1e-3]).repeat_interleave(RATE)


def mask_of(stream, *clips):
    audio = pad(clips)
    return stream.mask(*audio, *stream.features(*audio))


@pytest.mark.parametrize(
    ("config", "together", "first", "step"),
    [(MFCC, 1, 0.0125, 0.01), (PATCHES, 4, 0.0875, 0.04), (OTHER, 1, 0.0125, 0.01)],
)
def test_the_mask_is_the_loud_second_at_any_gain_and_in_any_batch(config, together, first, step):
    stream, clip = Stream(config, RATE), burst()
    (mask,) = mask_of(stream, clip)
    steps = mask.view(-1, together)
    assert (steps == steps[:, :1]).all()
    distance = (first + step * torch.arange(len(steps)) - 1.5).abs()
    assert steps[distance < 0.51].all()
    assert not steps[distance > 0.53].any()
    beside = mask_of(stream, 1e-4 * (clip + 0.5), 100 * torch.randn(4 * RATE))[0]
    assert torch.equal(beside[: len(mask)], mask)
    assert not beside[len(mask) :].any()
    assert len(stream.frames(*pad([clip]))[0]) == mask.sum()


def test_dropped_frames_count_for_nothing_and_windows_keep_their_times():
    extractor = Extractor(ModelConfig(streams=[MFCC, PATCHES], window=0.5, window_hop=0.5))
    clips = [burst(), burst(), torch.zeros(RATE), torch.randn(5)]
    fit_extractor(extractor, clips, EMConfig(2, 2, None))
    waveforms, lengths = pad(clips)
    for stream in extractor:
        frames = stream.frames(waveforms, lengths)
        assert relative_error(stream.ubm.mixture.centre, torch.cat(frames[:2]).mean(0)) < 1e-5
        expected = stream.ubm.statistics(*pad(frames[:2]))
        assert relative_error(stream.statistics(waveforms, lengths).sums[:2], expected.sums) < 1e-4

    embedded = extractor.embed(waveforms.requires_grad_(), lengths)
    assert embedded.windows[:6].any(1)[[0, 2, 3, 5]].tolist() == [False, True, True, False]
    assert not embedded.clips[2].any()
    (embedded.clips.sum() + embedded.windows.sum()).backward()
    assert all(x.grad.isfinite().all() for x in (waveforms, *extractor.parameters()))


def test_a_long_recordings_quiet_parts_count_for_nothing(monkeypatch):
    monkeypatch.setattr(extraction, "_PART_SECONDS", 3)
    extractor = Extractor(ModelConfig(streams=[MFCC, replace(MFCC, vad=False)]))
    fit_extractor(extractor, [clip := burst(), burst()], EMConfig(2, 2, None))
    paused = torch.cat([clip, 1e-3 * torch.randn(6 * RATE).cumsum(0).sin()])
    alone, long = extraction.clip_ivectors(extractor, [clip, paused])
    assert relative_error(long[:4], alone[:4]) < 1e-4
    assert relative_error(long[4:], alone[4:]) > 0.1


def test_the_tracker_hears_everything_and_precomputed_frames_have_no_energy():
    assert not ModelConfig(streams=[MFCC]).settled_tracker().streams[0].vad
    with pytest.raises(InputError, match="scores every moment"):
        ModelConfig(tracker=TrackerConfig([MFCC]))
    with pytest.raises(InputError, match="vad needs audio"):
        ModelConfig(streams=[MFCC]).for_frames(13)
