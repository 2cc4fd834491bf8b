"""A four-layer log-mel CNN from scratch, on the clips of the mixed-SNR experiment.

It gets what `multistream` gets: the same split and augmentation, and its best epoch and
thresholds from the same validation clips.
"""

import argparse
import copy
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn

from ivtorch.config import TrainingConfig, TuningConfig
from ivtorch.data.clips import Clips
from ivtorch.data.folders import class_files
from ivtorch.experiments.bank import read_bank
from ivtorch.experiments.mixing import plan_mixtures
from ivtorch.features import LogMel
from ivtorch.functional.batches import map_batches, pad
from ivtorch.functional.decisions import fit_thresholds
from ivtorch.metrics import F1, Ranking
from ivtorch.report.text import Cell, print_table
from ivtorch.runtime.errors import clean_exit
from ivtorch.runtime.progress import track
from ivtorch.runtime.waveforms import Waveform, loaded
from ivtorch.training import ClipDataModule
from ivtorch.training.steps import endless


class CNN(nn.Module):
    def __init__(self, sample_rate: int, classes: int) -> None:
        super().__init__()
        self.mel = LogMel(sample_rate, frame=0.032, hop=0.016, bands=64)
        layers: list[nn.Module] = [nn.BatchNorm2d(2)]
        for inputs, outputs in (2, 16), (16, 32), (32, 64), (64, 128):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers)
        self.scorer = nn.Sequential(nn.Dropout(0.3), nn.Linear(128 * 4, classes))

    def forward(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        # Like the streams, it sees the spectrogram with and without each band's mean.
        mel, frames = self.mel(waveforms, lengths)
        real = (torch.arange(mel.shape[1]) < frames[:, None])[..., None]
        mean = (mel * real).sum(1, keepdim=True) / frames[:, None, None]
        image = torch.stack([mel.where(real, mean), (mel - mean) * real], -1).permute(0, 3, 1, 2)
        scores = self.scorer(self.layers(image).transpose(1, 2).flatten(2))
        return scores.logsumexp(1) - torch.tensor(scores.shape[1]).log()

    @torch.no_grad()
    def score_each(self, waveforms: Sequence[Waveform]) -> Tensor:
        return torch.stack(map_batches(self.eval(), waveforms))


def fit(clips: Clips, epochs: int, seed: int) -> tuple[CNN, Tensor]:
    """The network and its thresholds."""
    torch.manual_seed(seed)
    data = ClipDataModule(clips, replace(TrainingConfig(), tuning=TuningConfig(epochs)), seed)
    network, validation = CNN(clips.sample_rate, len(clips.labels)), data.split.validation
    batches = endless(loader := data.train_dataloader(), len(loader), 0, seed)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, epochs * len(loader))
    best = -1.0, network
    for _ in track(range(epochs), "CNN"):
        for waveforms, targets in islice(batches, len(loader)):
            scores = network.train()(*pad([loaded(waveform) for waveform in waveforms]))
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(scores, targets).backward()
            optimiser.step()
            schedule.step()
        figures = Ranking(len(clips.labels))(
            network.score_each(validation.waveforms), validation.targets
        )
        if (merit := float(figures["mean_average_precision"])) > best[0]:
            best = merit, copy.deepcopy(network)
    return best[1], fit_thresholds(best[1].score_each(validation.waveforms), validation.targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=Path, required=True)
    parser.add_argument("--noise", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    bank = read_bank(class_files(options.events), class_files(options.noise, loose=True))
    sides = plan_mixtures(bank, 1374, options.seed)
    rows: list[list[Cell]] = []
    for snr in 10, 5, 0:
        train, test = (side.clips(snr) for side in sides)
        start = time.process_time()
        network, thresholds = fit(train, options.epochs, options.seed)
        figures = F1(len(test.labels))(
            network.score_each(test.waveforms) - thresholds, test.targets
        )
        rows.append([f"{snr}dB", float(figures["macro_f1"]), round(time.process_time() - start)])
    print_table(f"CNN, seed {options.seed}", ["condition", "macro_f1", "CPU seconds"], rows)


if __name__ == "__main__":
    with clean_exit():
        main()
