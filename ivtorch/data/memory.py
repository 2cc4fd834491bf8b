"""Audio that a caller holds in memory, listed as files are."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ivtorch.config import USUAL_FRAME_RATE
from ivtorch.data.audio import InMemory
from ivtorch.data.clips import Clips
from ivtorch.data.entries import Entry
from ivtorch.data.frames import Frames
from ivtorch.data.tables import tidy
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import track
from ivtorch.runtime.waveforms import loaded

# A number beside a waveform is its sample rate from here up, and else its class.
_LOWEST_RATE = 1000


def names_files(audio: object) -> bool:
    several = isinstance(audio, list | tuple | set)
    return all(isinstance(x, str | Path) for x in (audio if several else [audio]))  # type: ignore[attr-defined]


def list_in_memory(
    audio: Any,
    name: str,
    sample_rate: int | None = None,
    classes: Sequence[str] | None = None,
    labelled: bool = False,
    frames: bool = False,
) -> list[Entry]:
    """The entries `name[0]`, `name[1]`, … of one recording, or of a list or `Dataset` of them.

    An item is `waveform` or `(waveform, rate)`, and may go on with its labels. It is fetched
    again whenever it is needed, so a `Dataset` need not fit in memory. With `frames`, a
    matrix of precomputed frames stands in the place of each waveform.
    """
    if isinstance(audio, Clips):
        return list(_of_clips(audio, name))
    rate = USUAL_FRAME_RATE if frames else sample_rate or getattr(audio, "sample_rate", None)
    classes = classes or getattr(audio, "classes", None)
    single = _is_array(audio) or (isinstance(audio, tuple) and audio[1:] and np.isscalar(audio[1]))
    items = [audio] if single else audio
    require(
        isinstance(items, Iterable) or hasattr(items, "__getitem__"),
        f"{name} must be files, a waveform, or a list or Dataset, not {type(audio).__name__}",
    )
    items = items if hasattr(items, "__len__") and hasattr(items, "__getitem__") else list(items)
    entries: list[Entry] = []
    for number in track(range(len(items)), "Listing"):
        title = f"{name}[{number}]"
        fetch: Callable[[], Any] = partial(items.__getitem__, number)
        matrix, samples = partial(_matrix, fetch), partial(_samples, fetch, rate)
        source = Frames(title, matrix) if frames else InMemory(title, samples)
        entry = Entry(title, Path(title), samples=source)
        try:
            entries += (
                _with_labels(entry, _parts(fetch(), rate)[2], classes) if labelled else [entry]
            )
        except InputError as error:
            raise InputError(f"{title}: {error}") from None
    return entries


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _parts(item: Any, rate: int | None) -> tuple[Any, int, list[Any]]:
    """The waveform, its rate, and what follows them."""
    if isinstance(item, Mapping) and "audio" in item:
        item = [item["audio"], *(item[key] for key in ("labels", "label") if key in item)]
    waveform, *rest = item if isinstance(item, tuple | list) and item else [item]
    if isinstance(waveform, Mapping):
        waveform = waveform.get("array"), waveform.get("sampling_rate")
    if isinstance(waveform, tuple):
        waveform, *rest = [*waveform, *rest]
    if rest and isinstance(rest[0], Integral) and int(rest[0]) >= _LOWEST_RATE:
        rate = rest.pop(0)
    require(_is_array(waveform), f"a waveform must be a tensor or an array, not {type(waveform)}")
    if rate is None:
        raise InputError("its rate is unknown: give (waveform, rate), or sample_rate=")
    return waveform, rate, rest


def _matrix(fetch: Callable[[], Any]) -> Any:
    return _parts(fetch(), USUAL_FRAME_RATE)[0]


def _samples(fetch: Callable[[], Any], rate: int | None) -> tuple[Any, int]:
    """`(samples,)` or `(samples, channels)`, from either order of the axes."""
    waveform, rate, _ = _parts(fetch(), rate)
    if waveform.ndim == 2 and len(waveform) < waveform.shape[1]:
        require(
            len(waveform) <= 2,
            f"the {len(waveform)} rows may be clips or channels: give list(x) or x.T",
        )
        return waveform.T, rate
    return waveform, rate


def _with_labels(entry: Entry, rest: list[Any], classes: Sequence[str] | None) -> list[Entry]:
    """From a name or number, a list of names, a 0/1 row, or `(onset, offset, label)` events."""
    require(rest, "needs its labels, as in (waveform, labels) or (waveform, rate, labels)")
    given = rest[0].tolist() if hasattr(rest[0], "tolist") else rest[0]
    items = list(given) if isinstance(given, list | tuple | set) else [given] * (given is not None)

    def named(label: Any) -> str:
        if isinstance(label, str):
            return tidy(label)
        require(isinstance(label, Integral), f"{label!r} is neither a name nor a class number")
        require(not classes or 0 <= label < len(classes), f"there is no class number {label}")
        return classes[label] if classes else str(label)

    if items and all(isinstance(x, tuple | list) and len(x) >= 3 for x in items):
        for onset, offset, *_ in items:
            require(0 <= onset < offset, f"an event's offset, {offset}, is not after its onset")
        timed = ({"start": x[0], "end": x[1], "labels": (named(x[2]),)} for x in items)
        return [entry._replace(**event, event=True) for event in timed]
    if isinstance(given, list | tuple) and items and not isinstance(items[0], str):
        require(
            set(items) <= {0, 1} and len(items) == len(classes or items),
            f"a row of targets must hold a 0 or 1 for each class, not {items}",
        )
        items = [number for number, present in enumerate(items) if present]
    return [entry._replace(labels=tuple(filter(None, map(named, items))))]


def _of_clips(clips: Clips, name: str) -> Iterator[Entry]:
    for number, (waveform, targets) in enumerate(zip(clips.waveforms, clips.targets, strict=True)):
        title, events = f"{name}[{number}]", clips.events and clips.events[number]
        source = InMemory(title, partial(lambda x: (loaded(x), clips.sample_rate), waveform))
        group = clips.groups[number] if clips.groups else ""
        entry = Entry(title, Path(title), group=group, samples=source)
        yield from _with_labels(entry, [events or targets], clips.labels)
