"""Wall time and peak memory of the commands, with the default model, on synthetic audio."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

MAKE_AUDIO = """
import soundfile, torch
from ivtorch.data.audio import resample
from ivtorch.data.mixing import plan_mixtures
from ivtorch.data.synthetic import synthetic_bank

clips = plan_mixtures(synthetic_bank(), 1000, seed=0)[0].clips(0)
with open("clips.csv", "w") as table:
    print("path,labels,group", file=table)
    for n, (waveform, targets) in enumerate(zip(clips.waveforms, clips.targets)):
        soundfile.write(f"{n}.wav", waveform, 16000)
        labels = ";".join(label for label, on in zip(clips.labels, targets) if on)
        print(f"{n}.wav,{labels},{clips.groups[n]}", file=table)
ten_minutes = torch.cat(clips.waveforms[:120])
for name, hours, rate in ("1h.wav", 1, 16000), ("10h.wav", 10, 16000), ("1h.mp3", 1, 44100):
    with soundfile.SoundFile(name, "w", rate, 1) as file:
        for _ in range(6 * hours):
            file.write(resample(ten_minutes, 16000, rate))
"""
IVTORCH = ["-m", "ivtorch"]
# Name, arguments to Python, repeats, and hours of audio.
RUNS = [
    ("import torch", ["-c", "import torch"], 5, 0),
    ("--help", [*IVTORCH, "--help"], 5, 0),
    ("train, 500 clips of 5 s", [*IVTORCH, "train", "clips.csv", "--out", "model"], 1, 0),
    ("tag, one clip", [*IVTORCH, "tag", "model", "0.wav"], 5, 0),
    ("tag, 500 clips", [*IVTORCH, "tag", "model", "clips.csv"], 1, 500 / 720),
    ("evaluate, 500 clips", [*IVTORCH, "evaluate", "model", "clips.csv", "--out", "report"], 1, 0),
    ("embed, 1 h WAV", [*IVTORCH, "embed", "model", "1h.wav", "--out", "1h.npz"], 1, 1),
    ("detect, 1 h WAV", [*IVTORCH, "detect", "model", "1h.wav"], 1, 1),
    ("detect, 1 h MP3 at 44.1 kHz", [*IVTORCH, "detect", "model", "1h.mp3"], 1, 1),
    ("detect, 10 h WAV", [*IVTORCH, "detect", "model", "10h.wav"], 1, 10),
]


def measure(arguments: list[str], folder: Path) -> tuple[float, float]:
    """Seconds and gigabytes. A child's peak starts at its parent's, so this process stays small."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {arguments}")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        measure(["-c", MAKE_AUDIO], Path(scratch))
        print("command,seconds,peak_gb,times_real_time")
        for name, arguments, repeats, hours in RUNS:
            seconds, peak = min(measure(arguments, Path(scratch)) for _ in range(repeats))
            speed = f"{3600 * hours / seconds:.0f}" if hours else ""
            print(f'"{name}",{seconds:.2f},{peak:.2f},{speed}', flush=True)
