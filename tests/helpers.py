"""What several test files need."""

import csv
import io
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
import torch
import yaml

from ivtorch import cli
from ivtorch.config import DetectorConfig, ScenesConfig, TrainingConfig
from ivtorch.runtime.parsing import parse_config

RATE = 16000
TINY_YAML = """
model:
  streams:
    - {feature_args: {bands: 16, cepstra: 8, deltas: 1}, components: 16, rank: 12, order: 2, damping: 0.5}
    - {features: ivtorch.features.Patches, feature_args: {bands: 16}, components: 8, rank: 8}
  tracker: {head_args: {hidden: 16, dilations: [1, 2]}}
training:
  scenes: {steps: 12, batch_size: 2, seconds: 2.4, locating_steps: 5, head_rate: 0.01}
  warm_steps: 25
  loss_steps: 10
  l2: [0.001]
  em: {ubm_iterations: 4, matrix_iterations: 2, ubm_frames: 20000}
  tuning: {epochs: 2, batch_size: 16, epoch_clips: 48}
"""  # noqa: E501


def tiny_config(*options):
    inline = yaml.safe_dump(yaml.safe_load(TINY_YAML), default_flow_style=True)
    return parse_config(DetectorConfig, [f"--config={inline}", *options])[0]


def brief_config(steps=200):
    """The default, with fewer steps."""
    scenes = ScenesConfig(steps, batch_size=8, seconds=4.8, locating_steps=60)
    training = TrainingConfig(scenes=scenes, warm_steps=80, loss_steps=20, l2=[3e-4])
    return DetectorConfig(training=training)


class Outcome(NamedTuple):
    failure: object
    out: str
    err: str

    def rows(self, delimiter=","):
        return list(csv.DictReader(io.StringIO(self.out), delimiter=delimiter))


def run(capsys, *arguments):
    """The command, in this process. `failure` is its message or exit code, if it failed."""
    capsys.readouterr()
    try:
        cli.main([str(argument) for argument in arguments])
        failure = None
    except SystemExit as exit:
        failure = exit.code
    return Outcome(failure, *capsys.readouterr())


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def tone(seconds=1.0, rate=RATE, hz=440):
    """At a root mean square of 0.25."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.25 * 2**0.5 * np.sin(2 * np.pi * hz * time)).astype(np.float32)


def encode(path, samples, rate, codec=None, video=None, **options):
    """A media file from FFmpeg's encoders, with an audio track, a video track, or both."""
    with av.open(str(path), "w", options=options) as media:
        sound = codec and media.add_stream(codec, rate, layout="mono")
        if video:
            pictures = media.add_stream(video, 5, width=32, height=32, pix_fmt="yuv420p")
            for _ in range(round(5 * len(samples) / rate)):
                picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24")
                media.mux(pictures.encode(picture))
            media.mux(pictures.encode())
        if sound:
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
            media.mux(sound.encode(frame))
            media.mux(sound.encode())
    return path


def clustered_frames(count=3000, dim=4, clusters=5):
    centres = 4 * torch.randn(clusters, dim)
    return centres[torch.randint(clusters, (count,))] + torch.randn(count, dim)


def relative_error(found, expected):
    expected = torch.as_tensor(expected).detach().double()
    return float((found.detach().double() - expected).norm() / expected.norm())
