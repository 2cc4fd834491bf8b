"""Block i-vectors and score tracks."""

from dataclasses import replace

import pytest
import torch
from helpers import RATE, relative_error

from ivtorch.config import ModelConfig, StreamConfig, TrackerConfig
from ivtorch.functional.batches import pad
from ivtorch.functional.blocks import Runs, cut_blocks
from ivtorch.functional.projection import projected_moments
from ivtorch.functional.sequences import trailing_mean
from ivtorch.inference import tracks
from ivtorch.inference.scanning import scan_each, scan_waveforms
from ivtorch.models import Stream
from ivtorch.models.tracker import Tracker


def scattered(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return module.eval()


@pytest.fixture
def tracker():
    return scattered(Tracker(ModelConfig().settled_tracker(), RATE, ["a", "b"]))


@pytest.mark.parametrize(("order", "damping"), [(1, 0.0), (1, 0.5), (2, 0.5)])
def test_block_vectors_are_the_diagonal_form_of_the_usual_statistics(order, damping):
    config = StreamConfig("ivtorch.features.MFCC", {"cepstra": 2}, 5, 4, order, damping)
    stream = scattered(Stream(config, RATE)).double()
    features = torch.randn(2, 23, 6, dtype=torch.float64)
    lengths, blocks = torch.tensor([23, 11]), torch.tensor([4, 3])
    each_block = Runs(blocks, torch.arange(7), torch.ones(7, dtype=torch.long))
    counts, sums, _ = stream.observe(stream.align(features, lengths, each_block))
    matrix = stream.variability.matrix
    precision = torch.eye(4) + torch.einsum("nc,dcr,dcs->nrs", counts, matrix, matrix)
    expected = torch.einsum("ndc,dcr->nr", sums, matrix) / precision.diagonal(0, 1, 2)
    found = stream.block_vectors(features, lengths, blocks, 0)[:, :4]
    assert relative_error(found, expected / expected.norm(dim=1, keepdim=True)) < 1e-10


@pytest.mark.parametrize(("terms", "damping"), [(3, 0.5), (5, 0.0)])
def test_the_projections_gradient_agrees_with_finite_differences(monkeypatch, terms, damping):
    monkeypatch.setattr("ivtorch.functional.projection.chunk_length", lambda *_: 2)
    shapes, real = [(5, 3, 2), (4, 5), (terms, 4, 3)], torch.rand(5, 3) < 0.8
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(
        lambda frames, *parts: projected_moments(frames, real, *parts, damping), inputs
    )


def test_a_trailing_mean_is_that_of_the_frames_which_exist():
    values, lengths = torch.randn(2, 12, 3), torch.tensor([12, 7])
    found = trailing_mean(values, lengths, 5, 1)
    for clip, length in enumerate(lengths.tolist()):
        for step in range(length):
            expected = values[clip, max(0, step - 3) : min(step + 2, length)].mean(0)
            torch.testing.assert_close(found[clip, step], expected)


def test_a_frame_goes_to_the_block_that_its_middle_lies_in():
    # Frames of five hops: the first has its middle in hop 2.
    middles = torch.arange(2.0, 10)[None, :, None]
    frames, real = cut_blocks(middles, torch.tensor([8]), torch.tensor([3]), lost=4)
    found = [block[some].flatten().tolist() for block, some in zip(frames, real, strict=True)]
    assert found == [[2, 3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize("rate", [RATE, 22050])
def test_a_click_shows_in_its_own_block_in_every_stream(rate):
    config = ModelConfig().settled_tracker()
    for stream in config.streams:
        # The level must not carry the click onwards.
        plain = replace(stream, feature_args=stream.feature_args | {"subtract_mean": False})
        tracker = scattered(Tracker(TrackerConfig([plain]), rate, ["a"]))
        waveform = torch.zeros(1, 60 * rate)
        waveform[0, round(700.5 * tracker.block_size)] = 1
        (vectors,) = tracker.vectors(waveform)
        change = (vectors[690:711] - vectors[100]).abs().amax(1)
        assert float((change > 0.1 * change.max()).nonzero().double().mean()) == pytest.approx(
            10, abs=0.51
        )


@pytest.mark.parametrize("samples", [342, 1500, 30_001])
def test_a_clip_has_the_same_track_beside_a_loud_longer_one(tracker, samples):
    clip = 0.01 * torch.randn(samples)
    (alone,) = tracker(clip[None])
    assert alone.shape == (max(1, samples // 1280), 2)
    beside = tracker(*pad([torch.randn(50_000), clip]))[1]
    torch.testing.assert_close(beside, alone, atol=1e-3, rtol=0)


def test_gradients_reach_the_waveform_and_every_parameter_also_in_silence(tracker):
    waveforms = torch.cat([torch.randn(2, RATE), torch.zeros(2, RATE)], 1).requires_grad_()
    torch.stack(tracker(waveforms)).square().sum().backward()
    for tensor in waveforms, *tracker.parameters():
        assert tensor.grad.isfinite().all()
        assert tensor.grad.any()


def test_a_long_recording_in_spans_and_pieces_has_the_tracks_of_the_whole(tracker, monkeypatch):
    monkeypatch.setattr(tracks, "_KEPT", 8.0)
    monkeypatch.setattr(tracks, "referenced", lambda scores, *_: scores)
    recording = (
        torch.randn(45 * RATE + 77) * torch.randn(45).exp().repeat_interleave(RATE + 2)[:-13]
    )
    _, streamed = scan_each(tracker, [[recording[:9000]], recording.split(12_345)])
    torch.testing.assert_close(streamed.tracks, tracker(recording[None])[0], atol=2e-3, rtol=0)
    (whole,) = scan_waveforms(tracker, [recording])
    torch.testing.assert_close(streamed.tracks, whole.tracks, atol=2e-3, rtol=0)


def test_a_model_with_streams_of_its_own_tracks_with_them_and_a_paper_system_not_at_all():
    streams = [StreamConfig(components=3, rank=2)]
    assert ModelConfig(streams=streams).settled_tracker().streams == streams
    assert ModelConfig(streams=streams, window=None).settled_tracker() is None
