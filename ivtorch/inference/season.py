"""Detection over many recordings, into a folder that a later run takes up."""

import json
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, tee
from pathlib import Path
from typing import Any, NamedTuple

from ivtorch.config import plain
from ivtorch.data.entries import Entry
from ivtorch.data.excerpts import stream_entry
from ivtorch.data.recordings import Audio, list_audio, mirrored_names
from ivtorch.detector import Detector
from ivtorch.inference.companions import Companions
from ivtorch.inference.files import Detections, OnError, Threshold, event_thresholds
from ivtorch.inference.scanning import scan_each
from ivtorch.report.detections import HEADER, write_table
from ivtorch.report.output import claim_folder
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.fingerprints import fingerprint
from ivtorch.runtime.progress import bar, note
from ivtorch.runtime.threads import side_by_side, workers_for
from ivtorch.workspace import write_whole

TABLE, RECORD = "detections.tsv", "detections.json"


class _Task(NamedTuple):
    entry: Entry
    name: str
    """Of its result, from the folder and without a suffix."""
    changed: bool
    """Whether the recording has changed since its files were written."""


def detect_into(
    detector: Detector,
    audio: Audio,
    out: str | Path,
    on_error: OnError = None,
    root: Path | None = None,
    threshold: Threshold = None,
    companions: Companions | None = None,
) -> Path:
    """Write a table for each recording, mirroring their folders, and return the combined one.

    The same call does only what is missing: after a kill, or with new or changed recordings. It
    uses all cores, and ranks that make it together share the recordings.

    Args:
        detector: The detector. A folder holds the results of one model and its thresholds only.
        audio: Files, folders or manifests.
        out: The folder for the tables.
        on_error: A function that is given the error of each unusable file. Without it, the first
            error is raised once all files are done.
        root: The folder in which a manifest's paths start, if that is not its own.
        threshold: Replaces the model's thresholds, as it does in `detect`.
        companions: Label tracks, selection tables or plots to write too.
    """
    out, companions = Path(out), companions or Companions()
    thresholds, rate = event_thresholds(detector, threshold), detector.config.sample_rate
    model = fingerprint(
        [detector.labels, plain(detector.config), detector.state_dict(), thresholds]
    )
    dim = detector.config.frame_dim
    tasks, names = ranks.from_first(lambda: _plan(audio, root, dim, out, model, companions))
    mine, faults = deque(ranks.share(tasks)), []

    def work(_: int) -> None:
        taken, reading = tee(_emptying(mine))
        recordings = (stream_entry(task.entry, rate) for task in reading)
        for (entry, name, changed), scan in zip(
            taken, scan_each(detector, recordings, thresholds), strict=True
        ):
            if isinstance(scan, InputError):
                faults.append(scan)
            else:
                found = Detections(entry.name, scan.events(entry.start or 0), scan, entry)
                companions.write(name, found, rate, keep=not changed)
                # The table comes last, since it marks the recording as done.
                write_table(out / f"{name}.tsv", str(entry.path.absolute()), found.events)
            progress.update()

    with bar("Recordings", len(mine)) as progress:
        # With enough recordings, each core decodes its own. Else they share each one's spans.
        workers = workers_for(detector)
        list(side_by_side(work, range(workers if len(mine) >= workers else 1), detector))
    everyones = [fault for some in ranks.gather(faults) for fault in some]
    ranks.from_first(lambda: _combine(out, names))
    for fault in everyones:
        if on_error is None:
            raise fault
        on_error(fault)
    return out / TABLE


def _plan(
    audio: Audio, root: Path | None, frame_dim: int, out: Path, model: str, companions: Companions
) -> tuple[list[_Task], list[str]]:
    """What is missing, and the names of all results. The record is written before any of them."""
    known = _read_record(out, model)
    mirrored, tasks, new = mirrored_names(audio, root, frame_dim), [], []
    names = {record["source"]: name for name, record in known.items()}
    taken = {name.casefold() for name in [*known, Path(TABLE).stem]}
    entries = list_audio(audio, root, frame_dim=frame_dim)
    for entry in {entry.title: entry for entry in entries}.values():
        source = str(entry.path.resolve()) + entry.fragment
        if source not in names:
            wanted = mirrored[entry.title]
            options = (f"{wanted}-{n}" if n > 1 else wanted for n in count(1))
            names[source] = next(name for name in options if name.casefold() not in taken)
            taken.add(names[source].casefold())
            new.append(names[source])
        name, version = names[source], _version(entry.archive or entry.path)
        changed = bool(version) and name in known and known[name]["version"] != version
        files = [out / f"{name}.tsv", *companions.files(name).values()]
        if changed or not all(file.exists() for file in files):
            tasks.append(_Task(entry, name, changed))
        if version or name not in known:
            known[name] = {"source": source, "version": version}
    claim_folder(out, [f"{name}.tsv" for name in new])
    companions.claim(new)
    for task in tasks:
        if task.changed:
            (out / f"{task.name}.tsv").unlink(missing_ok=True)
    write_whole(out / RECORD, json.dumps({"model": model, "recordings": known}, indent=1).encode())
    note(f"{len(tasks)} recordings to do, and {len(known) - len(tasks)} from earlier runs")
    return list({task.name: task for task in tasks}.values()), sorted(known)


def _read_record(out: Path, model: str) -> dict[str, Any]:
    if not (out / RECORD).exists():
        claim_folder(out, [TABLE])
        return {}
    try:
        record = json.loads((out / RECORD).read_bytes())
        same, known = record["model"] == model, dict(record["recordings"])
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{out / RECORD} is damaged, or is not detect's: name another folder"
        ) from None
    require(same, f"{out} holds the results of another model or threshold: name another folder")
    return known


def _version(path: Path) -> list[int]:
    with suppress(OSError):
        return [path.stat().st_size, path.stat().st_mtime_ns]
    return []


def _emptying(tasks: deque[_Task]) -> Iterator[_Task]:
    with suppress(IndexError):
        while True:
            yield tasks.popleft()


def _combine(out: Path, names: Sequence[str]) -> None:
    staged = out / f".{TABLE}.partial"
    with staged.open("wb") as combined:
        combined.write("\t".join(HEADER).encode() + b"\n")
        for name in names:
            with suppress(FileNotFoundError), (out / f"{name}.tsv").open("rb") as own:
                own.readline()
                shutil.copyfileobj(own, combined)
    staged.replace(out / TABLE)
