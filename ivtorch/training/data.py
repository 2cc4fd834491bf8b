"""The DataModule: clips split by source, and augmented batches that a seed determines."""

from collections.abc import Iterator, Sequence
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from ivtorch.config import TrainingConfig
from ivtorch.data.augmentation import augment, background_clips
from ivtorch.data.clips import Clips
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform, load_ahead


class Batch(NamedTuple):
    waveforms: Sequence[Waveform]
    """This rank's share."""
    targets: Tensor
    """`(B, K)`, of all ranks' clips."""


class ClipDataModule(LightningDataModule):
    """Feeds a `DetectorModule`. It divides batches among ranks itself, without padding them.

    Args:
        clips: The labelled audio; one fold of it is held out for validation.
        config: The same that the module has.
        seed: Of the split, the order and the augmentation.
        unlabelled: More waveforms for the UBMs and the matrices.
    """

    def __init__(
        self,
        clips: Clips,
        config: TrainingConfig | None = None,
        seed: int = 0,
        unlabelled: Sequence[Waveform] = (),
    ) -> None:
        super().__init__()
        require(len(clips) > 1, "training needs at least two clips")
        self.config, self.seed, self.unlabelled = config or TrainingConfig(), seed, unlabelled
        held_out = clips.held_out(self.config.folds, seed)
        self.training = clips.subset(np.flatnonzero(~held_out))
        self.validation = clips.subset(np.flatnonzero(held_out))
        self.span = float(np.clip(np.median(clips.seconds), 5, 30))
        self.longest = float(min(np.quantile(clips.seconds, 0.98), 60))
        tuning = self.config.tuning
        self.batch_size = min(tuning.batch_size, len(self.training))
        self.steps_per_epoch = max(
            1, min(len(self.training), tuning.epoch_clips) // self.batch_size
        )

    def for_backends(self, seconds: float) -> tuple[list[Clips], Clips]:
        """Training clips with their background, and validation clips: `seconds` of each kind."""
        training = [self.training.at_most(seconds, self.seed)]
        if self.config.background:
            background = background_clips(training[0], self.span, self.seed)
            training.append(background.at_most(seconds / 4, self.seed))
        return training, self.validation.at_most(seconds / 4, self.seed)

    def batch(self, step: int) -> Batch:
        """It depends on the seed and the step alone, whatever the ranks."""
        examples = []
        for draw in range(step * self.batch_size, (step + 1) * self.batch_size):
            sweep, place = divmod(draw, len(self.training))
            index = int(
                np.random.default_rng([self.seed, sweep]).permutation(len(self.training))[place]
            )
            key = [self.seed, sweep, index]
            examples.append(augment(self.training, index, self.config.tuning.augmentation, key))
        waveforms, targets = zip(*examples, strict=True)
        return Batch(ranks.share(waveforms), torch.stack(targets))

    def fits_in_one_pass(self, waveforms: Sequence[Waveform]) -> bool:
        seconds = sum(map(len, waveforms)) / self.training.sample_rate
        return seconds <= self.config.tuning.pass_seconds

    def epoch(self, number: int) -> Iterator[Batch]:
        """Its batches, loaded ahead; one that is too long for that is loaded as it is used."""
        steps = range(number * self.steps_per_epoch, (number + 1) * self.steps_per_epoch)
        batches, coming = tee(map(self.batch, steps))
        audio = load_ahead(
            b.waveforms if self.fits_in_one_pass(b.waveforms) else [] for b in coming
        )
        for batch, waveforms in zip(batches, audio, strict=True):
            yield Batch(waveforms or batch.waveforms, batch.targets)

    def train_dataloader(self) -> "_CurrentEpoch":
        return _CurrentEpoch(self)

    def val_dataloader(self) -> Any:
        """One batch on every rank, however empty, so that all take the same steps."""
        return _OneBatch(Batch(ranks.share(self.validation.waveforms), self.validation.targets))

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, _: int) -> Batch:
        """Waveforms are moved once they are padded."""
        return batch._replace(targets=batch.targets.to(device))


class _CurrentEpoch:
    def __init__(self, data: ClipDataModule) -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        # A generator, since Lightning may ask for the iterator before it has restored the epoch.
        yield from self.data.epoch(self.data.trainer.current_epoch if self.data.trainer else 0)


class _OneBatch:
    """Lightning would take a list for several loaders."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Batch]:
        yield self.batch
