"""The parts that have no peer, through the API, on synthetic audio of unlike shapes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import soundfile
import torch
from measuring import of_call
from workloads import RATE, WORKLOADS, write_wavs

from ivtorch.config import DetectorConfig, EMConfig, ModelConfig
from ivtorch.data.audio import read_audio, resample
from ivtorch.data.clips import Clips
from ivtorch.detector import Detector
from ivtorch.experiments.baselines import (
    ForestConfig,
    ForestSystem,
    GMMUBMSystem,
    PLDAConfig,
    PLDASystem,
    SVMConfig,
)
from ivtorch.experiments.synthetic import synthetic_bank
from ivtorch.functional.batches import map_batches, pad
from ivtorch.functional.warping import warp
from ivtorch.models import Extractor
from ivtorch.models.fitting import fit_extractor
from ivtorch.runtime.parsing import parse_config
from ivtorch.runtime.waveforms import Deferred, Waveform

CONFIG = Path(__file__).parents[1] / "configs" / "elizalde.yaml"
QUICK_EM = EMConfig(ubm_iterations=4, matrix_iterations=2)
Part = tuple[str, Callable[[], object], Sequence[Waveform]]
"""A name, the work, and the audio that it gets through."""


def default_model(line: torch.Tensor) -> Iterator[Part]:
    clips = line.split(5 * RATE)[:128]
    detector = Detector(ModelConfig(tracker=None), list("abcdef"))
    fit_extractor(detector.extractor, clips, QUICK_EM)
    batch = pad(clips[:32])
    for number, stream in enumerate(detector.extractor, 1):
        name = f"features, stream {number} ({type(stream.features).__name__})"
        yield name, partial(stream.features, *batch), clips[:32]
    yield "forward, with gradient", lambda: detector(*batch), clips[:32]
    yield "forward and backward", lambda: detector(*batch).sum().backward(), clips[:32]
    lengths = (RATE * np.geomspace(0.05, 60, 200) * np.linspace(0.9, 1.1, 200)).astype(int).tolist()
    for name, some in {
        "one clip of 1 s": [line[:RATE]],
        "1,000 clips of 1 s": line.split(RATE)[:1000],
        "10,000 clips of 1 s": line.split(RATE)[:10_000],
        "128 clips of 5 s": clips,
        "200 clips of 0.05 to 60 s": line[: sum(lengths)].split(lengths),
    }.items():
        yield f"scores, {name}", partial(detector.score_each, some), some


def paper_systems(line: torch.Tensor, folder: Path) -> Iterator[Part]:
    """Elizalde's, for 15 events; each goes from three-minute WAV files to scores."""
    short, long = line.split(10 * RATE)[:150], line.split(180 * RATE)[:40]
    clips = Clips(short, torch.eye(15).repeat(10, 1), [f"E{n}" for n in range(15)], RATE)
    extractor = Extractor(parse_config(DetectorConfig, [f"--config={CONFIG}"])[0].model)
    fit_extractor(extractor, short, QUICK_EM)
    (stream,) = extractor
    files = [Deferred(180 * RATE, partial(read_audio, x, RATE)) for x in write_wavs(long, folder)]
    yield (
        "warping",
        partial(warp, torch.randn(1, 18_000, 60), torch.tensor([18_000]), 150),
        long[:1],
    )
    yield "warped features", partial(map_batches, stream.frames, files[:10]), files[:10]
    plda = PLDASystem(extractor, PLDAConfig()).fit(clips)
    yield "ivector-plda", partial(plda.score_each, files), files
    yield "PLDA alone, 10,000 i-vectors", partial(plda.backend, torch.randn(10_000, 400)), []
    yield "gmm-ubm", partial(GMMUBMSystem(stream).fit(clips).score_each, files[:10]), files[:10]
    forest = ForestSystem(stream, ForestConfig(), SVMConfig()).fit(clips)
    yield "forest", partial(forest.score_each, files[:10]), files[:10]


def decoding(line: torch.Tensor, folder: Path) -> Iterator[Part]:
    """Ten minutes of stereo at 44.1 kHz, to 16 kHz."""
    samples = resample(audio := line[: 600 * RATE] / line.abs().max(), RATE, 44100).numpy()
    seconds = np.array_split(np.stack([samples, samples], 1), 600)
    for suffix in "wav", "mp3":
        with soundfile.SoundFile(folder / f"long.{suffix}", "w", 44100, 2) as file:
            for second in seconds:
                file.write(second)
    with av.open(str(folder / "long.mp4"), "w") as media:
        track = media.add_stream("aac", 44100, {"aac_coder": "fast"}, layout="stereo")
        for second in seconds:
            frame = av.AudioFrame.from_ndarray(second.reshape(1, -1), "flt", "stereo")
            frame.sample_rate = 44100
            media.mux(track.encode(frame))
        media.mux(track.encode())
    for suffix in "wav", "mp3", "mp4":
        read = partial(read_audio, folder / f"long.{suffix}", RATE)
        yield f"decoding {suffix.upper()}", read, [audio]


if __name__ == "__main__":
    sound = torch.cat(WORKLOADS["large"]._replace(clips=60).audio(synthetic_bank()))
    print("part,seconds,times_real_time")
    with TemporaryDirectory() as scratch:
        here = Path(scratch)
        for parts in default_model(sound), paper_systems(sound, here), decoding(sound, here):
            for name, work, audio in parts:
                times = [of_call(work).wall]
                seconds = min(times + [of_call(work).wall for _ in range(3 * (times[0] < 3))])
                speed = f"{sum(map(len, audio)) / RATE / seconds:.0f}" if audio else ""
                print(f'"{name}",{seconds:.3g},{speed}', flush=True)
