"""A log-mel CRNN and YAMNet beside the default model, on the soundscapes or the coughs.

    python benchmarks/trackers.py soundscapes|coughs [--yamnet FILE] [the recipe's options]

Both get the default model's clips, split, times of sounds, scenes, thresholds and post-processing.
The CRNN also gets its loss, and the CPU time that all of its training takes.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torchaudio.functional import melscale_fbanks

from ivtorch.config import DetectorConfig, StreamConfig, TrackerConfig
from ivtorch.data.clips import Clips
from ivtorch.data.scenes import block_targets
from ivtorch.detector import Detector
from ivtorch.experiments.coughs import CoughsConfig, CoughTest
from ivtorch.experiments.detection import DetectionTest
from ivtorch.experiments.run import recipe_config
from ivtorch.experiments.soundscape_test import SoundscapesConfig, SoundscapeTest
from ivtorch.features import LogMel
from ivtorch.models.extractor import checked_lengths
from ivtorch.models.tracker import Tracker
from ivtorch.report.results import Results
from ivtorch.runtime.errors import clean_exit, require
from ivtorch.runtime.fingerprints import fingerprint
from ivtorch.runtime.progress import bar, note, track
from ivtorch.training import ClipDataModule, DetectorModule, fit_detector
from ivtorch.training.launch import quiet
from ivtorch.training.objective import Objective
from ivtorch.training.tracking import TrackerTraining
from ivtorch.training.trainers import new_trainer
from ivtorch.workspace import Workspace

CONFIGS = Path(__file__).parents[1] / "configs"
BANDS, FRAMES_A_BLOCK = 64, 4
YAMNET_SCENES = 1000


class Peer(Tracker):
    """A tracker with other vectors. Its one tiny stream is never used."""

    def __init__(self, clips: Clips) -> None:
        config = TrackerConfig([StreamConfig(components=1, rank=1)])
        super().__init__(config, clips.sample_rate, clips.labels)

    def vectors(self, waveforms: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, ...]:
        lengths = checked_lengths(waveforms, lengths)
        blocks = (lengths // self.block_size).clamp(min=1).tolist()
        return tuple(
            map(self.describe, (x[:n] for x, n in zip(waveforms, lengths, strict=True)), blocks)
        )

    def describe(self, waveform: Tensor, blocks: int) -> Tensor:
        raise NotImplementedError


class Network(nn.Module):
    """Three convolutions that pool over frequency, and a bidirectional GRU."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.BatchNorm2d(2)]
        for inputs, outputs, pool in (2, 16, (2, 2)), (16, 32, (2, 2)), (32, 64, (1, 4)):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            layers += [convolution, nn.MaxPool2d(pool), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.convolutions, self.dropout = nn.Sequential(*layers), nn.Dropout(0.2)
        self.recurrent = nn.GRU(64 * BANDS // 16, 64, batch_first=True, bidirectional=True)
        self.last = nn.Linear(128, classes)
        nn.init.constant_(self.last.bias, -3)

    def forward(self, vectors: Tensor) -> Tensor:
        images = vectors.reshape(len(vectors), -1, BANDS, 2).permute(0, 3, 1, 2)
        hidden = self.convolutions(images).transpose(1, 2).flatten(2)
        return self.last(self.dropout(self.recurrent(self.dropout(hidden))[0]))


class CRNN(Peer):
    def __init__(self, clips: Clips) -> None:
        super().__init__(clips)
        hop = self.block / FRAMES_A_BLOCK
        self.mel = LogMel(self.sample_rate, 2 * hop, hop, BANDS, span=4.0, ahead=0.24)
        self.head = Network(len(self.labels))

    def describe(self, waveform: Tensor, blocks: int) -> Tensor:
        """Like the streams, it sees the spectrogram with and without each band's mean."""
        margin = self.mel.hop // 2
        padded = nn.functional.pad(
            waveform, (margin, blocks * self.block_size + margin - len(waveform))
        )
        mel, frames = self.mel(padded[None], torch.tensor([len(padded)]))
        return torch.stack([mel, mel - self.mel.local_mean(mel, frames)], -1).view(blocks, -1)


class YAMNet(Peer):
    """Its embeddings, every 0.48 s, interpolated to the blocks."""

    def __init__(self, clips: Clips, file: Path) -> None:
        from ai_edge_litert.interpreter import Interpreter

        require(clips.sample_rate == 16000, "YAMNet needs 16 kHz")
        super().__init__(clips)
        self.network = Interpreter(str(file), num_threads=1, experimental_preserve_all_tensors=True)
        self.network.allocate_tensors()
        self.filters = melscale_fbanks(257, 125, 7500, 64, 16000)
        self.head = nn.Linear(1024, len(self.labels))
        self.known: dict[str, Tensor] = {}
        """Embeddings, since validation hears the same scenes many times."""

    def describe(self, waveform: Tensor, blocks: int) -> Tensor:
        if (key := fingerprint(waveform)) not in self.known:
            self.known[key] = self._embed(waveform)
        embeddings, places = self.known[key], (torch.arange(blocks) + 0.5) * self.block / 0.48
        before = places.long()
        return embeddings[before].lerp(embeddings[before + 1], (places - before)[:, None])

    def _embed(self, waveform: Tensor) -> Tensor:
        # It depends on the level, so every recording is brought to that of the scenes.
        waveform = 0.05 * waveform / (waveform.square().mean().sqrt() + 1e-9)
        padded = nn.functional.pad(waveform, (7680, 2 * 7680))
        spectra = torch.stft(padded, 512, 160, 400, torch.hann_window(400), return_complex=True)
        rows = []
        for patch in (spectra.abs().T @ self.filters + 0.001).log().unfold(0, 96, 48).mT:
            self.network.set_tensor(0, patch[None].contiguous().numpy())
            self.network.invoke()
            rows.append(self.network.get_tensor(90).ravel().astype(np.float32) / 64)
        return torch.from_numpy(np.stack(rows))


def fit_crnn(training: TrackerTraining, seconds: float) -> None:
    """Its schedule follows the clock."""
    network, steps = training.tracker.train(), training.config.scenes.steps
    optimiser = torch.optim.AdamW(network.head.parameters(), weight_decay=0.05, betas=(0.9, 0.98))
    start, step = time.process_time(), 0
    with bar("CRNN, steps") as progress:
        while (done := (time.process_time() - start) / seconds) < 1:
            optimiser.param_groups[0]["lr"] = 3e-3 * min(1, (step + 1) / 20, 2 * (1 - done))
            scenes = training.batches()[step]
            optimiser.zero_grad()
            training.loss(scenes, round(done * steps)).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
            step += 1
            progress.update()
    note(f"The CRNN took {step} steps in {seconds:.0f} s")
    network.eval()
    training.calibrate()


@torch.no_grad()
def fit_yamnet(training: TrackerTraining) -> None:
    """Logistic regression on every sixth block, with the penalty and scale that validate best."""
    network, vectors, targets = training.tracker, [], []
    for number in track(range(YAMNET_SCENES), "YAMNet, scenes"):
        waveform, events = training.scenes.make([2, number])
        (blocks,) = network.vectors(waveform[None])
        vectors.append(blocks[::6])
        targets.append(block_targets(events, network.labels, len(blocks), network.block)[::6] > 0.5)
    centre, spread = torch.cat(vectors).mean(0).numpy(), torch.cat(vectors).std().item()
    inputs, trials = (torch.cat(vectors).numpy() - centre) / spread, []
    for penalty in 1000, 100, 10:
        fits = [
            LogisticRegression(alpha=penalty, max_iter=1000).fit(inputs, y)
            for y in torch.cat(targets).T
        ]
        weight = np.concatenate([x.coef_ for x in fits]) / spread
        bias = np.concatenate([x.intercept_ for x in fits]) - weight @ centre
        # Its log odds are milder than those that the thresholds and edges were made for.
        for gain, shift in product((1, 2.5), (0, 1.5)):
            weights = {"weight": gain * weight, "bias": gain * (bias + shift)}
            network.head.load_state_dict({k: torch.from_numpy(x) for k, x in weights.items()})
            figures = training.calibrate()[0]
            precision, recall = (figures.get(f"event_{x}", 0) for x in ("precision", "recall"))
            merit = figures["event_overlap_f1"] + 2 * precision * recall / (precision + recall or 1)
            trials.append((merit, {name: x.clone() for name, x in network.state_dict().items()}))
    network.load_state_dict(max(trials, key=lambda trial: trial[0])[1])


class UntilLocated(Callback):
    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        module.calibrates, trainer.should_stop = False, not module.phase


def fit_all(
    clips: Clips, config: DetectorConfig, seed: int, seconds: float | None, yamnet: Path | None
) -> Iterator[tuple[str, Detector | Tracker]]:
    if seconds is None:
        start = time.process_time()
        detector = fit_detector(clips, config.model, config.training, seed)
        seconds = time.process_time() - start
        yield "multistream", detector
    torch.manual_seed(seed)
    data = ClipDataModule(clips, config.training, seed, merge_alike=False)
    # The network has dropout of its own.
    settings = replace(config.training, scenes=replace(config.training.scenes, dropout=0))

    def training_of(tracker: Tracker) -> TrackerTraining:
        return TrackerTraining(tracker, data.split, Objective(settings), seed)

    # The default model's warm-up gives the times of the sounds.
    model = replace(
        config.model,
        streams=[StreamConfig(components=1, rank=1)],
        tracker=config.model.settled_tracker(),
    )
    module = DetectorModule(model, config.training, seed, labels=clips.labels)
    with quiet():
        new_trainer({"max_epochs": 1}, [UntilLocated()]).fit(module, data)
    assert module.tracking
    for name in ["crnn"] * bool(seconds) + ["yamnet"] * bool(yamnet):
        training = training_of(
            YAMNet(clips, yamnet) if yamnet and name == "yamnet" else CRNN(clips)
        )
        training.use(module.tracking.located)
        fit_yamnet(training) if name == "yamnet" else fit_crnn(training, seconds)
        yield name, training.tracker.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recipe", choices=["soundscapes", "coughs"])
    parser.add_argument(
        "--yamnet", type=Path, help="yamnet_spectra_in.tflite; needs ai-edge-litert"
    )
    parser.add_argument(
        "--seconds", type=float, help="the default model's CPU time, if it is known"
    )
    options, sys.argv[1:] = parser.parse_known_args()
    test: DetectionTest
    config: CoughsConfig | SoundscapesConfig
    if options.recipe == "coughs":
        config = recipe_config(CoughsConfig, CONFIGS / "coughs.yaml", None)[0]
        test = CoughTest(config, Workspace())
    else:
        config = recipe_config(SoundscapesConfig, CONFIGS / "soundscapes.yaml", None)[0]
        test = SoundscapeTest(config)
    results = Results()
    for condition, clips in test.conditions.items():
        for name, model in fit_all(
            clips, config.multistream, config.seed, options.seconds, options.yamnet
        ):
            for figures in test.measure(model):
                results.add(name, condition, test.labels, figures)
    results.print_summaries(results.distinct("metric"), f"{test.title}, seed {config.seed}")


if __name__ == "__main__":
    with clean_exit():
        main()
