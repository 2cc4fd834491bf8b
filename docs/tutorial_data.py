"""Lay out the tutorial's audio in the current folder: `python tutorial_data.py ESC50_FOLDER`."""

import shutil
import sys
from pathlib import Path

import soundfile
import torch

from ivtorch.data.audio import read_audio
from ivtorch.data.tables import read_table
from ivtorch.runtime.errors import clean_exit, require

SOUNDS = "dog", "door_wood_knock", "rooster", "siren"
OTHERS = "engine", "footsteps", "pouring_water", "rain", "train", "washing_machine", "wind"
RATE = 16000


def main(esc50: Path) -> None:
    for name in "clips", "more_clips", "site", "more_site", "recording.wav":
        require(not Path(name).exists(), f"{name} already exists: start in an empty folder")
    unheard: dict[str, list[Path]] = {}
    for row in read_table(esc50 / "meta" / "esc50.csv", ["filename", "fold", "category"]):
        name, file, fresh = row["category"], esc50 / "audio" / row["filename"], row["fold"] == "5"
        if name in (*SOUNDS, *OTHERS):
            folder = Path("more_" * fresh + (f"clips/{name}" if name in SOUNDS else "site"))
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
            unheard.setdefault(name, []).extend([file] * fresh)

    def at_level(file: Path, level: float) -> torch.Tensor:
        return (samples := read_audio(file, RATE)) * (level / samples.std())

    recording = torch.cat([at_level(file, 0.01) for file in unheard["rain"] + unheard["wind"][:4]])
    for number, name in enumerate(SOUNDS):
        sound = at_level(unheard[name][0], 0.02)
        recording[(4 + 14 * number) * RATE :][: len(sound)] += sound
    soundfile.write("recording.wav", recording, RATE)


if __name__ == "__main__":
    with clean_exit():
        require(len(sys.argv) == 2, __doc__)
        main(Path(sys.argv[1]))
