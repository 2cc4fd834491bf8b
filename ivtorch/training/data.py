"""The DataModule: clips split by source, and augmented batches that a seed determines."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from ivtorch.config import TrainingConfig
from ivtorch.data.augmentation import augment, background_clips
from ivtorch.data.clips import Clips
from ivtorch.errors import require

Batch = tuple[list[Tensor], Tensor]
"""Waveforms of any lengths, and their targets `(B, K)`."""

# Long clips come fewer to a step, so that a step's memory stays bounded.
_STEP_SECONDS = 640


class ClipDataModule(LightningDataModule):
    """Feeds a `DetectorModule`.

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
        unlabelled: Sequence[Tensor] = (),
    ) -> None:
        super().__init__()
        require(len(clips) > 1, "training needs at least two clips")
        self.config, self.seed, self.unlabelled = config or TrainingConfig(), seed, unlabelled
        held_out = clips.held_out(self.config.folds, seed)
        self.training = clips.subset(np.flatnonzero(~held_out))
        self.validation = clips.subset(np.flatnonzero(held_out))
        seconds = np.array([len(waveform) for waveform in clips.waveforms]) / clips.sample_rate
        self.span = float(np.clip(np.median(seconds), 5, 30))
        self.longest = float(min(np.quantile(seconds, 0.98), 60))
        tuning = self.config.tuning
        most = max(2, int(_STEP_SECONDS / seconds.mean()))
        self.batch_size = min(tuning.batch_size, len(self.training), most)
        self.steps_per_epoch = max(
            1, min(len(self.training), tuning.epoch_clips) // self.batch_size
        )

    def for_backends(self) -> list[Clips]:
        """What back-ends are fitted on: the training clips, and background made from them."""
        if not self.config.background:
            return [self.training]
        rng = np.random.default_rng(self.seed)
        return [self.training, background_clips(self.training, self.span, rng)]

    def train_dataloader(self) -> DataLoader:
        draws = _Draws(self.steps_per_epoch * self.batch_size)
        return DataLoader(_Augmented(self), self.batch_size, sampler=draws, collate_fn=_collate)

    def val_dataloader(self) -> DataLoader:
        pairs: Any = list(zip(self.validation.waveforms, self.validation.targets, strict=True))
        return DataLoader(pairs, 128, collate_fn=_collate)


class _Draws(Sampler[int]):
    """Numbers the examples through all epochs."""

    def __init__(self, per_epoch: int) -> None:
        self.per_epoch, self.epoch = per_epoch, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.per_epoch

    def __iter__(self) -> Iterator[int]:
        # A generator, since Lightning may ask for the iterator before it sets the epoch.
        yield from range(self.epoch * self.per_epoch, (self.epoch + 1) * self.per_epoch)


class _Augmented(Dataset):
    """Example number n depends on the seed and n alone."""

    def __init__(self, data: ClipDataModule) -> None:
        self.clips, self.seed = data.training, data.seed
        self.augmentation = data.config.tuning.augmentation

    def __getitem__(self, draw: int) -> tuple[Tensor, Tensor]:
        sweep, place = divmod(draw, len(self.clips))
        index = int(np.random.default_rng([self.seed, sweep]).permutation(len(self.clips))[place])
        rng = np.random.default_rng([self.seed, sweep, index, 1])
        return augment(self.clips, index, self.augmentation, rng)


def _collate(pairs: Sequence[tuple[Tensor, Tensor]]) -> Batch:
    waveforms, targets = zip(*pairs, strict=True)
    return list(waveforms), torch.stack(targets)
