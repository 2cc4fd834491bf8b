"""Our side of `speakers.py`, as a program of its own, so that its start counts too.

It runs in the folder of the lists, and is given a way, a `DetectorConfig` as JSON, and a seed.
"""

import json
import sys
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import soundfile
import torch
from torch import Tensor

from ivtorch.config import DetectorConfig, EMConfig, from_plain
from ivtorch.data.audio import read_audio
from ivtorch.em import fit_em
from ivtorch.functional.batches import pad
from ivtorch.inference.verification import verify
from ivtorch.models import Extractor, Statistics
from ivtorch.models.extraction import clip_ivectors
from ivtorch.models.fitting import fit_extractor

Files = dict[str, list[str]]
"""Of each list."""
_BATCH_FILES = 8


def in_two_calls(extractor: Extractor, files: Files, em: EMConfig, seed: int) -> Iterator[Tensor]:
    """These keep no features, and so compute those of the training audio three times."""
    for name, paths in files.items():
        waveforms = [read_audio(x, extractor.config.sample_rate) for x in paths]
        if name == "train":
            fit_extractor(extractor, waveforms, em, seed)
        yield clip_ivectors(extractor, waveforms)


def staged(extractor: Extractor, files: Files, em: EMConfig, seed: int) -> Iterator[Tensor]:
    """One stream's stages, each once, as in Kaldi's script. Samples are taken as they are."""
    (stream,) = extractor

    def frames(paths: list[str]) -> Iterator[list[Tensor]]:
        for first in range(0, len(paths), _BATCH_FILES):
            some = (soundfile.read(x, dtype="float32") for x in paths[first : first + _BATCH_FILES])
            yield stream.frames(*pad([torch.from_numpy(samples) for samples, _ in some]))

    for name, paths in files.items():
        batches = list(frames(paths))
        if name == "train":
            clips = list(chain(*batches))
            share = (em.ubm_frames or sys.maxsize) / sum(map(len, clips))
            sample = torch.cat([x[torch.rand(len(x)) < share] for x in clips])
            fit_em(stream.ubm, [sample], em.ubm_iterations, seed)
        statistics = Statistics.join([stream.align(*pad(batch)) for batch in batches])
        if name == "train":
            fit_em(stream.variability, [stream.observe(statistics)], em.matrix_iterations, seed)
        yield extractor.vectors([statistics])


@torch.no_grad()
def main(way: str, config: DetectorConfig, seed: int) -> None:
    Path("start.txt").write_text(str(time.process_time()))
    torch.manual_seed(seed)
    keys = {x: Path(f"{x}.wavs").read_text().split()[::2] for x in ("train", "whole", "2s")}
    files = {name: [f"{key}.wav" for key in some] for name, some in keys.items()}
    extract = staged if way == "staged" else in_two_calls
    rows = extract(Extractor(config.model).eval(), files, config.training.em, seed)
    train, whole, short = (dict(zip(x, next(rows), strict=True)) for x in keys.values())
    for name in "whole", "2s":
        for scoring in "cosine", "plda":
            listed = f"{name}.trials", whole | short, f"{scoring}-{name}.txt"
            verify(None, *listed, train=train, speakers="utt2spk", scoring=scoring)


if __name__ == "__main__":
    main(sys.argv[1], from_plain(DetectorConfig, json.loads(sys.argv[2])), int(sys.argv[3]))
