"""Finding the media in folders, and reading many files with every fault reported at once."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from ivtorch.data.frames import NUMPY_SUFFIX
from ivtorch.data.tables import distinct_labels, read_table, tidy
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import note, track

# What lies beside audio and is none. Any other file is tried, since extensions can be wrong.
_OTHER_SUFFIXES = {
    *(".txt", ".md", ".rst", ".rtf", ".pdf", ".doc", ".docx", ".html", ".htm", ".log", ".nfo"),
    *(".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".xls", ".xlsx", ".ods", ".ini", ".db"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".zip", ".py", ".npy", ".npz", ".safetensors"),
    *(".lab", ".textgrid", ".srt", ".cue", ".asd", ".pkf", ".reapeaks", ".aup3", ".url", ".lnk"),
    *(".rttm", ".ann", ".eaf", ".jams"),
}
_OTHER_NAMES = {"readme", "license", "licence", "copying", "notice", "authors", "icon\r"}
# What archives, file servers and operating systems leave on a disk, deleted files included.
_SYSTEM_FOLDERS = re.compile(
    r"__macosx|__pycache__|@eadir|[#@]recycle|\$recycle\.bin|recycler|system volume information"
    r"|lost\+found|lost\.dir|found\.\d{3}",
    re.IGNORECASE,
)


class ClassFile(NamedTuple):
    path: Path
    label: str
    source: str


def _hidden(name: str) -> bool:
    return name.startswith(".") or bool(_SYSTEM_FOLDERS.fullmatch(name))


def visible_files(folder: Path) -> list[Path]:
    """The files at any depth that are neither hidden nor the system's, sorted."""
    found, visited = [], set()
    for parent, children, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        children[:] = sorted(
            name
            for name in children
            if not _hidden(name) and Path(parent, name).resolve() not in visited
        )
        found += [Path(parent, name) for name in names if not _hidden(name)]
    return sorted(found)


def media_among(files: Sequence[Path]) -> list[Path]:
    """Those that may be audio or video; or, if none may, the arrays of precomputed frames."""
    media = [
        path
        for path in files
        if path.name.lower() not in _OTHER_NAMES and path.suffix.lower() not in _OTHER_SUFFIXES
    ]
    return media or [path for path in files if path.suffix.lower() == NUMPY_SUFFIX]


def media_files(folder: Path) -> list[Path]:
    """The media among the files at any depth, sorted."""
    return media_among(visible_files(folder))


def class_files(folder: Path, loose: bool = False) -> list[ClassFile]:
    """The files of a folder of class folders. If `loose`, a file beside them is its own class.

    A file's source is given by `manifest.csv` (`path`, `source`), else by its name up to `__`.
    """
    require(folder.is_dir(), f"{folder}: no such folder")
    sources = listed_sources(folder)
    files = []
    for path in media_files(folder):
        top, *below = path.relative_to(folder).parts
        require(below or loose, f"{path}: is in no class folder; {folder} needs one folder a class")
        source = sources.get(tidy(str(path.resolve()))) or path.stem.split("__")[0]
        files.append(ClassFile(path, tidy(top if below else path.stem), source))
    require(files, f"{folder}: holds no audio or video files")
    distinct_labels(file.label for file in files)
    return files


def listed_sources(folder: Path) -> dict[str, str]:
    """What the folder's `manifest.csv` gives as the source of each resolved path."""
    if not (manifest := folder / "manifest.csv").exists():
        return {}
    sources = {}
    for row in read_table(manifest, ["path"], {"group": "source", "filename": "path"}):
        path = row.path("path")
        require(path.is_file(), f"{row}: no such file: {path}")
        sources[tidy(str(path.resolve()))] = tidy(row["source"])
    return sources


def read_each[Item, Result](
    read: Callable[[Item], Result],
    items: Sequence[Item],
    skip_bad: bool = False,
    description: str = "Reading audio",
) -> Iterator[tuple[Item, Result]]:
    """Read on all cores and ranks. Then list every file that failed: as an error, or as skipped."""

    def attempt(item: Item) -> Result | InputError:
        try:
            return read(item)
        except InputError as error:
            return error

    def attempt_all(mine: list[Item]) -> list[Result | InputError]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(track(pool.map(attempt, mine), description, len(mine)))

    faults = []
    for item, result in zip(items, ranks.shared_list(attempt_all, items), strict=True):
        if isinstance(result, InputError):
            faults.append(f"\n  {result}")
        else:
            yield item, result
    report = f"{len(faults)} of {len(items)} files cannot be used:{''.join(faults)}"
    require(skip_bad or not faults, report)
    if faults:
        note(f"Skipping: {report}")
