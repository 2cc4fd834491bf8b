"""Wall time and peak memory of the commands, with the default model, on synthetic audio.

On a GPU, the last column is the share of the time in which the card ran no kernel.
"""

import argparse
import csv
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import soundfile
import torch
from measuring import PYTHON, of_command, quoted

from ivtorch.data.audio import resample
from ivtorch.experiments.mixing import plan_mixtures
from ivtorch.experiments.synthetic import synthetic_bank
from ivtorch.runtime.errors import clean_exit
from ivtorch.runtime.waveforms import loaded

RATE = 16000
IVTORCH = f"{PYTHON} -m ivtorch"
RECIPE = f"{PYTHON} {quoted(Path(__file__).parents[1] / 'recipes' / 'mixed_snr.py')}"
STEP = f"{RECIPE} --systems '[mfom]' --snrs '[0]'"
BUSY = "trap 'kill $(jobs -p)' EXIT; for _ in {1..6}; do while :; do :; done & done"


class Run(NamedTuple):
    name: str
    command: str
    hours: float = 0
    """Of audio."""
    repeats: int = 1


def runs(device: str) -> list[Run]:
    model, on = f"model --device {device}", f"--trainer.accelerator {device}"
    short = 3000 / 3600
    return [
        Run("import torch", f"{PYTHON} -c 'import torch'", repeats=3),
        Run("--help", f"{IVTORCH} --help", repeats=3),
        Run("train, 300 clips of 10 s", f"{IVTORCH} train clips.csv --out model {on}"),
        Run("fit-extractor, those clips", f"{IVTORCH} fit-extractor clips.csv --out em {on}"),
        Run("evaluate, those clips", f"{IVTORCH} evaluate {model} clips.csv --out report"),
        Run("tag, one clip", f"{IVTORCH} tag {model} 0.wav", repeats=3),
        Run("tag, 3,000 files of 1 s", f"{IVTORCH} tag {model} short", short),
        Run("tag, 10 h WAV", f"{IVTORCH} tag {model} 10h.wav", 10),
        Run("embed, one clip", f"{IVTORCH} embed {model} 0.wav --out one.npz"),
        Run("embed, 3,000 files of 1 s", f"{IVTORCH} embed {model} short --out short.npz", short),
        Run("embed, 10 h WAV", f"{IVTORCH} embed {model} 10h.wav --out long.npz", 10),
        Run("detect, one clip", f"{IVTORCH} detect {model} 0.wav", repeats=3),
        Run("detect, 3,000 files of 1 s", f"{IVTORCH} detect {model} short", short),
        Run("detect, 1 h WAV", f"{IVTORCH} detect {model} 1h.wav > events.tsv", 1),
        Run("detect, 10 h WAV", f"{IVTORCH} detect {model} 10h.wav", 10),
        Run("detect, 1 h MP3 at 44.1 kHz", f"{IVTORCH} detect {model} 1h.mp3", 1),
        Run("search, 1 h WAV", f"{IVTORCH} search 0.wav --in 1h.wav > found.tsv", 1),
        Run("review, what search found", f"{IVTORCH} review found.tsv --out page"),
        Run("export", f"{IVTORCH} export model --out model.onnx"),
        Run("a recipe's step", f"{STEP} {on}"),
        Run("a recipe's step beside six busy jobs", f"{BUSY}; {STEP} {on}"),
    ]


def make_audio(folder: Path, commands: str) -> None:
    """The clips, and whichever other files the commands name."""
    # Hard enough that the frozen model leaves room to gain, so that training includes the tuning.
    clips = plan_mixtures(synthetic_bank(), 1400, seed=0)[0].clips(-10)
    groups = clips.groups or []
    order = sorted(range(600), key=groups.__getitem__)
    waveforms = [loaded(waveform) for waveform in clips.waveforms[:600]]
    with (folder / "clips.csv").open("w") as table:
        print("path,labels,group", file=table)
        for n, pair in enumerate(torch.tensor(order).view(-1, 2).tolist()):
            soundfile.write(folder / f"{n}.wav", torch.cat([waveforms[x] for x in pair]), RATE)
            present = zip(clips.labels, clips.targets[pair].any(0), strict=True)
            print(f"{n}.wav,{';'.join(x for x, on in present if on)},{groups[pair[0]]}", file=table)
    line = torch.cat(waveforms)
    (folder / "short").mkdir()
    for n, second in enumerate(line.split(RATE)):
        soundfile.write(folder / "short" / f"{n}.wav", second, RATE)
    for name, hours, rate in ("1h.wav", 1, RATE), ("10h.wav", 10, RATE), ("1h.mp3", 1, 44100):
        if name in commands:
            ten_minutes = resample(line[: 600 * RATE], RATE, rate)
            with soundfile.SoundFile(folder / name, "w", rate, 1) as file:
                for _ in range(6 * hours):
                    file.write(ten_minutes)


@contextmanager
def card_use(device: str) -> Iterator[list[float]]:
    """Afterwards the list holds, for every tenth of a second, the share with a kernel running."""
    shares: list[float] = []
    if device == "cpu":
        yield shares
        return
    query = "nvidia-smi --id=0 --query-gpu=utilization.gpu --format=csv,noheader,nounits -lms 100"
    with subprocess.Popen(query.split(), stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield shares
        finally:
            sampler.terminate()
        shares += [float(x) / 100 for x in sampler.communicate()[0].split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", metavar="PATTERN", default="", help="of the rows' names")
    parser.add_argument("--model", type=Path, help="one to use, instead of training it")
    options = parser.parse_args()
    chosen = [
        run
        for run in runs(options.device)
        if (
            not options.model
            if "--out model " in run.command
            else re.search(options.only, run.name)
        )
    ]
    with TemporaryDirectory() as scratch:
        make_audio(folder := Path(scratch), " ".join(run.command for run in chosen))
        if options.model:
            (folder / "model").symlink_to(options.model.resolve())
        table = csv.writer(sys.stdout)
        table.writerow(["command", "seconds", "cpu", "peak_gb", "times_real_time", "card_waits"])
        for name, command, hours, repeats in chosen:
            with card_use(options.device) as shares:
                costs = [of_command(command, folder) for _ in range(repeats)]
            cpu, wall, peak = min(costs, key=lambda cost: cost.wall)
            speed = f"{3600 * hours / wall:.0f}" if hours else ""
            waits = f"{1 - fmean(shares):.2f}" if shares else ""
            table.writerow([name, f"{wall:.2f}", f"{cpu:.2f}", f"{peak:.2f}", speed, waits])
            sys.stdout.flush()


if __name__ == "__main__":
    with clean_exit():
        main()
