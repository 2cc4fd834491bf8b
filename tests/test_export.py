"""An exported tracker gives the package's tracks, at any length."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import RATE, tone
from torch import nn

from ivtorch.config import MFCC, PATCHES, ModelConfig, StreamConfig, TrackerConfig
from ivtorch.detector import Detector
from ivtorch.inference.export import export
from ivtorch.inference.scanning import scan_waveforms
from ivtorch.runtime.errors import InputError

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

LABELS = ["Bär", 'a "b"']
PATCH_STREAM = StreamConfig(PATCHES, {"bands": 8, "span": 4.0, "ahead": 0.24}, 3, 2, damping=0.5)


class Loudness(nn.Module):
    def __init__(self, sample_rate):
        super().__init__()

    def forward(self, waveforms, lengths):
        pieces = nn.functional.pad(waveforms, (0, 160)).unfold(1, 160, 160)
        return (pieces.square().mean(2, True) + 1e-8).log(), (lengths // 160).clamp(min=1)


class OtherwiseIfLong(Loudness):
    def forward(self, waveforms, lengths):
        return super().forward(waveforms * (2 if waveforms.shape[1] > 10**6 else 1), lengths)


class Plain(nn.Linear):
    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)


class Branching(Plain):
    def forward(self, vectors):
        return super().forward(vectors if vectors.sum() > 0 else -vectors)


class Unfaithful(Plain):
    def forward(self, vectors):
        return super().forward(vectors) + 0.002 * torch.compiler.is_exporting()


def detector_of(*streams, **tracker):
    tracker = TrackerConfig(list(streams), **tracker)
    config = ModelConfig(streams=[StreamConfig(components=1, rank=1)], tracker=tracker)
    detector = Detector(config, LABELS).eval().requires_grad_(False)
    for parameter in detector.tracker.parameters():
        parameter.normal_(0, 0.5)
    return detector


def waveforms():
    """From one sample, over the edges of a frame and of blocks, to more than any span."""
    for size in 1, 399, 1279, 1280, 2559, 2560, 20 * RATE + 7:
        yield 0.1 * torch.randn(1, size)
    yield torch.zeros(1, RATE)
    yield torch.from_numpy(np.pad(tone(), (RATE, 6 * RATE)))[None]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    detector = detector_of(PATCH_STREAM, head_args={"hidden": 8, "dilations": [2]})
    tracker = detector.tracker
    # The first class is made to sound in the tone, and nothing elsewhere.
    tracks = tracker(torch.from_numpy(np.pad(tone(2), 2 * RATE))[None])[0]
    quiet, loud = tracks[5], tracks[37]
    gain = 12 / (loud - quiet) * torch.tensor([1, 0])
    tracker.head.last.weight.mul_(gain[:, None])
    tracker.head.last.bias.sub_(quiet).mul_(gain).sub_(6)
    tracker.thresholds.copy_(torch.tensor([1.5, 2.0]))
    tracker.pauses.copy_(torch.tensor([0.5, 0.25]))
    export(detector, path := tmp_path_factory.mktemp("export") / "model.onnx")
    return detector, path


def test_onnx_gives_the_same_tracks_at_any_length(exported):
    detector, path = exported
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].shape == [1, "samples"]
    assert session.get_outputs()[0].shape == [1, "blocks", 2]
    for waveform in waveforms():
        (found,) = session.run(["tracks"], {"waveform": waveform.numpy()})
        expected = detector.tracker(waveform)[0][None]
        torch.testing.assert_close(torch.from_numpy(found), expected, rtol=0, atol=1e-3)


def test_the_metadata_describe_the_model_and_not_the_machine(exported):
    metadata = onnxruntime.InferenceSession(exported[1]).get_modelmeta().custom_metadata_map
    assert {name: json.loads(value) for name, value in metadata.items()} == {
        "labels": LABELS,
        "sample_rate": RATE,
        "hop": 0.08,
        "thresholds": [1.5, 2.0],
        "pauses": [0.5, 0.25],
    }
    assert b"tracker.py" not in exported[1].read_bytes()


def test_the_manuals_example_finds_the_events_of_detect(exported, monkeypatch):
    detector, path = exported
    monkeypatch.chdir(path.parent)
    page = (Path(__file__).parents[1] / "docs" / "export.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert re.findall(r"import (\w+)", code) == ["json", "numpy", "onnxruntime"]
    Path("events.py").write_text(code, encoding="utf-8")
    samples = np.tile(np.pad(tone(2), (2 * RATE, 6 * RATE)), 2)
    found = list(runpy.run_path("events.py")["events"](samples))
    (scan,) = scan_waveforms(detector, [torch.from_numpy(samples)])
    assert len(found) == 2
    for event, expected in zip(found, scan.events(), strict=True):
        assert event[:2] == pytest.approx(expected[:2], abs=0.12)
        assert event[2:] == (expected.label, pytest.approx(expected.score, abs=0.2))


def test_torch_export_gives_the_same_tracks_at_any_length(tmp_path):
    stream = StreamConfig(MFCC, {"bands": 8, "cepstra": 3, "deltas": 1}, 3, 2, order=2)
    detector = detector_of(stream, head=Plain)
    export(detector, tmp_path / "model.pt2")
    files = {"labels": ""}
    program = torch.export.load(tmp_path / "model.pt2", extra_files=files).module()
    assert json.loads(files["labels"]) == LABELS
    for waveform in waveforms():
        expected = detector.tracker(waveform)[0][None]
        torch.testing.assert_close(program(waveform), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("features", "head", "message"),
    [
        (Loudness, Branching, "frame head test_export.Branching cannot be exported: Could not"),
        (Loudness, Unfaithful, "frame head test_export.Unfaithful .* gives other results"),
        (OtherwiseIfLong, Plain, "OtherwiseIfLong of the tracker's stream 1 .* only for up to"),
    ],
)
def test_the_part_that_prevents_the_export_is_named(features, head, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(detector_of(StreamConfig(features, {}, 2, 2), head=head), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_written_is_refused(exported, monkeypatch):
    detector, path = exported
    with pytest.raises(InputError, match="nothing is overwritten"):
        export(detector, path)
    with pytest.raises(InputError, match=r"must end in \.onnx or \.pt2"):
        export(detector, path.with_name("model"))
    untracked = ModelConfig(streams=[StreamConfig(components=1, rank=1)], tracker=None)
    with pytest.raises(InputError, match="has no tracker"):
        export(Detector(untracked, LABELS), path.with_name("new.onnx"))
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match="pip install onnx onnxscript onnxruntime"):
        export(detector, path.with_name("new.onnx"))
