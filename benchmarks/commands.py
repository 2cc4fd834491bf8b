"""Wall time and peak memory of the commands, with the default model, on synthetic audio."""

import shlex
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import PYTHON, of_command

MAKE_AUDIO = """
import soundfile, torch
from ivtorch.data.audio import resample
from ivtorch.experiments.mixing import plan_mixtures
from ivtorch.experiments.synthetic import synthetic_bank

# Hard enough that the frozen model leaves room to gain, so that training includes the tuning.
clips = plan_mixtures(synthetic_bank(), 1000, seed=0)[0].clips(-10)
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
IVTORCH = f"{PYTHON} -m ivtorch"
# Name, command, repeats, and hours of audio.
RUNS = [
    ("import torch", f"{PYTHON} -c 'import torch'", 5, 0),
    ("--help", f"{IVTORCH} --help", 5, 0),
    ("train, 500 clips of 5 s", f"{IVTORCH} train clips.csv --out model", 1, 0),
    ("tag, one clip", f"{IVTORCH} tag model 0.wav", 5, 0),
    ("tag, 500 clips", f"{IVTORCH} tag model clips.csv", 1, 500 / 720),
    ("evaluate, 500 clips", f"{IVTORCH} evaluate model clips.csv --out report", 1, 0),
    ("embed, 1 h WAV", f"{IVTORCH} embed model 1h.wav --out 1h.npz", 1, 1),
    ("detect, 1 h WAV", f"{IVTORCH} detect model 1h.wav", 1, 1),
    ("detect, 1 h MP3 at 44.1 kHz", f"{IVTORCH} detect model 1h.mp3", 1, 1),
    ("detect, 10 h WAV", f"{IVTORCH} detect model 10h.wav", 1, 10),
]

if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        of_command(f"{PYTHON} -c {shlex.quote(MAKE_AUDIO)}", Path(scratch))
        print("command,seconds,peak_gb,times_real_time")
        for name, command, repeats, hours in RUNS:
            _, seconds, peak = min(of_command(command, Path(scratch)) for _ in range(repeats))
            speed = f"{3600 * hours / seconds:.0f}" if hours else ""
            print(f'"{name}",{seconds:.2f},{peak:.2f},{speed}', flush=True)
