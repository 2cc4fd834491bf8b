"""Our side of `speakers.py`, as a program of its own, so that its start counts too.

It runs in the folder of the lists, and is given a `DetectorConfig` as JSON.
"""

import json
import sys
import time
from pathlib import Path

import torch

from ivtorch.config import DetectorConfig, from_plain
from ivtorch.data.audio import read_audio
from ivtorch.inference.verification import verify
from ivtorch.models import Extractor
from ivtorch.models.extraction import clip_ivectors
from ivtorch.models.fitting import fit_extractor


def main(config: DetectorConfig, seed: int) -> None:
    Path("start.txt").write_text(str(time.process_time()))
    torch.manual_seed(seed)
    extractor, vectors = Extractor(config.model).eval(), {}
    for name in "train", "whole", "2s":
        files = dict(line.split() for line in Path(f"{name}.wavs").read_text().splitlines())
        waveforms = [read_audio(Path(x), extractor.config.sample_rate) for x in files.values()]
        if name == "train":
            fit_extractor(extractor, waveforms, config.training.em, seed)
        vectors[name] = dict(zip(files, clip_ivectors(extractor, waveforms), strict=True))
    tried, train = vectors["whole"] | vectors["2s"], vectors["train"]
    for name in "whole", "2s":
        for scoring in "cosine", "plda":
            listed = f"{name}.trials", tried, f"{scoring}-{name}.txt"
            verify(None, *listed, train=train, speakers="utt2spk", scoring=scoring)


if __name__ == "__main__":
    main(from_plain(DetectorConfig, json.loads(sys.argv[1])), int(sys.argv[2]))
