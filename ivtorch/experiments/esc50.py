"""ESC-50 (K. J. Piczak, "ESC: Dataset for Environmental Sound Classification"; CC BY-NC 3.0)."""

import hashlib
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pooch
import torch

from ivtorch.data.audio import read_audio
from ivtorch.data.clips import Clips
from ivtorch.data.folders import ClassFile, read_each
from ivtorch.data.tables import distinct_labels, read_table, tidy
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import note

COMMIT = "33c8ce9eb2cf0b1c2f8bcf322eb349b6be34dbb6"
URL = f"https://github.com/karolpiczak/ESC-50/archive/{COMMIT}.zip"
# The archive's own hash is not stable, so the table inside it is checked.
TABLE_MD5 = "54a0d0055a10bb7df84ad340a148722e"
_TABLE = Path("meta", "esc50.csv")


class Listing(NamedTuple):
    files: list[ClassFile]
    folds: list[int]

    def of_classes(self, labels: Sequence[str]) -> list[ClassFile]:
        known = sorted({file.label for file in self.files})
        for label in labels:
            require(label in known, f"ESC-50 has no class {label!r}; it has {', '.join(known)}")
        return [file for file in self.files if file.label in labels]

    def read(self, sample_rate: int) -> Clips:
        decoded = read_each(lambda file: read_audio(file.path, sample_rate), self.files)
        labels = distinct_labels(file.label for file in self.files)
        targets = torch.eye(len(labels))[[labels.index(file.label) for file in self.files]]
        sources = [file.source for file in self.files]
        return Clips([waveform for _, waveform in decoded], targets, labels, sample_rate, sources)


@dataclass
class ESC50Classes:
    """Events and noises from ESC-50, for whichever of the two has no folder named.

    Args:
        events: The classes of ESC-50 to detect.
        noises: The classes of ESC-50 to use as noise.
        folder: A local copy; by default it is downloaded once.
    """

    events: list[str] = field(default_factory=list)
    noises: list[str] = field(default_factory=list)
    folder: Path | None = None

    def files(self, labels: Sequence[str], folds: Sequence[int] = ()) -> list[ClassFile]:
        """Of these classes, in these folds or else in all."""
        listing = list_esc50(self.folder)
        fold = dict(zip(*listing, strict=True))
        return [x for x in listing.of_classes(labels) if not folds or fold[x] in folds]


def is_esc50(folder: Path) -> bool:
    return (folder / _TABLE).is_file()


def list_esc50(folder: Path | None = None) -> Listing:
    """The clips of a local copy, or by default of the one downloaded to the user's cache."""
    folder = folder or download_esc50()
    require(is_esc50(folder), f"{folder}: is not ESC-50, since it has no {_TABLE}")
    files, folds = [], []
    for row in read_table(folder / _TABLE, ["filename", "fold", "category", "src_file"]):
        fold, path = row.number("fold"), folder / "audio" / row["filename"]
        require(fold and fold.is_integer(), f"{row}: the fold must be a whole number from 1 up")
        require(row["category"] and row["src_file"], f"{row}: category or src_file is empty")
        require(path.is_file(), f"{row}: no such file: {path}")
        # Freesound's numbers, as banks cut from the same recordings spell them.
        files.append(ClassFile(path, tidy(row["category"]), f"fs{row['src_file']}"))
        folds.append(int(fold or 0))
    distinct_labels(file.label for file in files)
    return Listing(files, folds)


def download_esc50(cache: Path | None = None, url: str = URL, table_md5: str = TABLE_MD5) -> Path:
    """Fetch the data set once. Its folder appears whole and checked, or not at all."""
    cache = cache or pooch.os_cache("ivtorch")
    folder = cache / f"ESC-50-{COMMIT}"
    if folder.is_dir():
        return folder
    note(f"Downloading ESC-50 (about 600 MB, CC BY-NC 3.0) to {folder}")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache) as scratch:
            archive, unpacked = Path(scratch, "archive.zip"), Path(scratch, folder.name)
            pooch.HTTPDownloader(progressbar=True)(url, str(archive), None)
            with zipfile.ZipFile(archive) as contents:
                contents.extractall(scratch)
            found = hashlib.md5((unpacked / _TABLE).read_bytes(), usedforsecurity=False).hexdigest()
            require(found == table_md5, f"{_TABLE} has MD5 {found}, not {table_md5}")
            unpacked.rename(folder)
    except (OSError, zipfile.BadZipFile, InputError) as error:
        raise InputError(
            f"could not fetch ESC-50 from {url}: {error}\nTry again, or name a local copy."
        ) from None
    return folder
