"""`ivtorch detect` beside YAMNet: on one thread, on all cores, and as two jobs at once.

The figures after start-up are the whole command's, less those of the same command on one second.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import soundfile
from measuring import PYTHON, Cost, of_command, quoted

from ivtorch.report.text import Cell, print_table
from ivtorch.runtime.errors import clean_exit, require
from ivtorch.runtime.progress import track

ONE = "OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1"


def commands(model: Path, yamnet: Path | None) -> dict[str, str]:
    """Each reads the file `$f`."""
    ours = f'{PYTHON} -m ivtorch detect {quoted(model)} "$f"'
    listed = {
        "ivtorch, one thread": f"{ONE} {ours}",
        "ivtorch, all cores": ours,
        "ivtorch, two jobs on one thread each": f"{ONE} {ours} & {ONE} {ours}; wait $!",
        "ivtorch, two jobs as they come": f"{ours} & {ours}; wait $!",
    }
    if yamnet:
        script = Path(__file__).with_name("yamnet.py")
        theirs = f'{ONE} {PYTHON} {quoted(script)} {quoted(yamnet)} "$f"'
        listed["YAMNet, one thread"] = f"{theirs} 1"
        listed["YAMNet, all cores"] = f"{theirs} {len(os.sched_getaffinity(0))}"
    return listed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder from `train`")
    parser.add_argument("audio", type=Path, help="a long mono WAV file at 16 kHz")
    parser.add_argument("--yamnet", type=Path, help="yamnet_spectra_in.tflite")
    parser.add_argument("--repeats", type=int, default=3, help="the best one counts")
    options = parser.parse_args()
    require(options.audio.is_file(), f"{options.audio}: no such file")
    info, runs = soundfile.info(options.audio), commands(options.model, options.yamnet)
    require((info.samplerate, info.channels) == (16000, 1), "the audio must be mono, at 16 kHz")
    costs: dict[tuple[str, Path], list[Cost]] = {}
    with TemporaryDirectory() as scratch:
        soundfile.write(second := Path(scratch, "1s.wav"), *soundfile.read(options.audio, 16000))
        for name in track(list(runs) * options.repeats, "Commands"):
            for file in options.audio, second:
                cost = of_command(f"f={quoted(file)}; {runs[name]}", Path(scratch))
                costs.setdefault((name, file), []).append(cost)
    rows: list[list[Cell]] = []
    for name in runs:
        whole, start = (min(x.wall for x in costs[name, file]) for file in (options.audio, second))
        cpu, _, peak = min(costs[name, options.audio])
        rows.append([name, cpu, whole, start, round(info.duration / (whole - start)), peak])
    columns = ["command", "CPU s", "wall s", "start-up s", "× real time after it", "peak GB"]
    print_table(f"{info.duration:.0f} s of audio", columns, rows)


if __name__ == "__main__":
    with clean_exit():
        main()
