"""A detector's tracker as one graph, which runs without this package."""

import io
import json
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ivtorch.detector import Detector
from ivtorch.models.extractor import checked_lengths
from ivtorch.models.tracker import Tracker
from ivtorch.report.output import claim_folder
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import note
from ivtorch.workspace import write_whole

_TOLERANCE = 1e-3
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")

_Converted = tuple[bytes, Callable[[Tensor], Tensor]]
"""A file's contents, and a function that runs them."""
_Converter = Callable[[ExportedProgram, dict[str, str]], _Converted]


def export(detector: Detector, path: str | Path) -> None:
    """Write the graph from `waveform` `(1, S)`, of any length, to `tracks` `(1, T, K)`.

    The file is written only if it gives the tracker's own scores on short, silent and noisy audio.

    Args:
        detector: A detector, as `train` or `load` returned it.
        path: A new `.onnx` file, or a new `.pt2` file for `torch.export.load`.
    """
    path = Path(path)
    require(path.suffix in (".onnx", ".pt2"), f"{path}: the name must end in .onnx or .pt2")
    if detector.tracker is None:
        raise InputError(
            "this model has no tracker, which is the part that is exported; "
            "train it again with `model.tracker` and `model.window` left at their defaults"
        )
    require(
        path.suffix == ".pt2" or all(map(find_spec, _ONNX_PACKAGES)),
        f"writing ONNX needs more packages: pip install {' '.join(_ONNX_PACKAGES)}",
    )
    claim_folder(path.parent, [path.name])
    tracker = deepcopy(detector.tracker).cpu().float().eval().requires_grad_(False)
    convert = _to_onnx if path.suffix == ".onnx" else _to_pt2
    note("Tracing the model and checking the result, which can take a minute")
    try:
        contents = _checked(_Tracks(tracker), convert)
    except InputError as whole:
        note("That failed; looking for the part that prevents it")
        for name, part in _parts(tracker):
            try:
                _checked(part, convert)
            except InputError as error:
                raise InputError(f"{name} cannot be exported: {error}") from error
        raise InputError(f"the tracker cannot be exported: {whole}") from whole
    # The name may have been taken in the meantime.
    claim_folder(path.parent, [path.name])
    write_whole(path, contents)


class _Tracks(nn.Module):
    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self.tracker = tracker

    def forward(self, waveform: Tensor) -> Tensor:
        return self.tracker(waveform)[0][None]


class _HeadAlone(_Tracks):
    def forward(self, waveform: Tensor) -> Tensor:
        blocks = (checked_lengths(waveform, None) // self.tracker.block_size).clamp(min=1)
        phases = torch.arange(blocks.item())[:, None] + torch.arange(len(self.tracker.centre))
        return self.tracker.score(phases.float().sin()[None])


class _FeaturesAlone(_Tracks):
    def __init__(self, tracker: Tracker, features: nn.Module) -> None:
        super().__init__(tracker)
        self.features = features

    def forward(self, waveform: Tensor) -> Tensor:
        lengths = checked_lengths(waveform, None)
        frames, counts = self.features(self.tracker.fitted(waveform, lengths), lengths)
        return frames.index_select(1, torch.arange(counts.item()))


def _parts(tracker: Tracker) -> Iterator[tuple[str, _Tracks]]:
    """Those that a user can replace."""
    yield f"the frame head {tracker.config.head}", _HeadAlone(tracker)
    for number, stream in enumerate(tracker.extractor, 1):
        name = f"the feature module {stream.config.features} of the tracker's stream {number}"
        yield name, _FeaturesAlone(tracker, stream.features)


def _checked(model: _Tracks, convert: _Converter) -> bytes:
    """The file's contents. Whatever goes wrong becomes an `InputError` of one line."""
    tracker = model.tracker
    noise = torch.randn(1, 11 * tracker.sample_rate + 1, generator=torch.Generator().manual_seed(0))
    probes = noise[:, : tracker.block_size // 2], torch.zeros(1, tracker.sample_rate), noise / 10
    try:
        with _hushed():
            example = noise[:, : 2 * tracker.sample_rate].clone()
            program = torch.export.export(model, (example,), dynamic_shapes=({1: Dim.DYNAMIC},))
            # Tracing follows one branch of a test of the length, and only notes the limit.
            (waveform,) = program.graph.find_nodes(op="placeholder", target="waveform")
            limit = program.range_constraints[waveform.meta["val"].shape[1].node.expr].upper
            require(math.isinf(limit), f"its graph holds only for up to {limit} samples")
            contents, run = convert(program, _metadata(tracker))
            for probe in probes:
                found, expected = run(probe), model(probe)
                require(
                    found.shape == expected.shape
                    and found.allclose(expected, rtol=0, atol=_TOLERANCE),
                    f"its graph gives other results than it does, on {probe.shape[1]} samples",
                )
    # A user's code, torch and the ONNX packages each raise their own kinds.
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(str(cause).strip().partition("\n")[0] or repr(cause)) from error
    return contents


def _metadata(tracker: Tracker) -> dict[str, str]:
    values: dict[str, Any] = {
        "labels": tracker.labels,
        "sample_rate": tracker.sample_rate,
        "hop": tracker.block,
        "thresholds": tracker.thresholds.tolist(),
        "pauses": tracker.pauses.tolist(),
    }
    return {name: json.dumps(value) for name, value in values.items()}


def _to_onnx(program: ExportedProgram, metadata: dict[str, str]) -> _Converted:
    import onnxruntime
    from onnxscript import optimizer
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    # The whole optimiser drops a small constant such as that of `log(x + 1e-8)`.
    onnx = torch.onnx.export(program, output_names=["tracks"], optimize=False, verbose=False)
    assert onnx is not None
    optimizer.fold_constants(onnx.model)
    optimizer.remove_unused_nodes(onnx.model)
    # Each node would carry a stack trace, with the user's paths.
    ClearMetadataAndDocStringPass()(onnx.model)
    graph: Any = onnx.model.graph
    onnx.rename_axes({graph.inputs[0].shape[1]: "samples", graph.outputs[0].shape[1]: "blocks"})
    onnx.model.metadata_props.update(metadata)
    contents = onnx.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    return contents, lambda x: torch.from_numpy(session.run(None, {"waveform": x.numpy()})[0])


def _to_pt2(program: ExportedProgram, metadata: dict[str, str]) -> _Converted:
    torch.export.save(program, file := io.BytesIO(), extra_files=metadata)
    return file.getvalue(), program.module()


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporters warn of their own insides, and print pages of graph when they fail."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
