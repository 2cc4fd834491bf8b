"""The DataModule: clips split by source, and augmented batches that a seed determines."""

from collections.abc import Callable, Iterator, Sequence
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from ivtorch.config import TrainingConfig
from ivtorch.data.augmentation import augment, background_clips
from ivtorch.data.clips import Clips
from ivtorch.data.scenes import Scene
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform, load_ahead, make_ahead
from ivtorch.training.schedule import Schedule


class Batch(NamedTuple):
    waveforms: Sequence[Waveform]
    """This rank's share of the clips."""
    targets: Tensor
    """`(B, K)`, of all ranks' clips."""


class Step(NamedTuple):
    """What one training step has. A step may lack either part."""

    clips: Batch | None
    scenes: Sequence[Scene] | None
    """This rank's share."""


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
        self.seconds = clips.seconds
        self.span = float(np.clip(np.median(self.seconds), 5, 30))
        tuning = self.config.tuning
        self.batch_size = min(tuning.batch_size, len(self.training))
        self.clip_steps = max(1, min(len(self.training), tuning.epoch_clips) // self.batch_size)
        self.schedule = Schedule(self.clip_steps)
        # The module says what it needs, once it knows.
        self.wants_clips = True
        self.step_scenes: Callable[[int], Sequence[Callable[[], Scene]]] = lambda step: ()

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

    def epoch(self, number: int) -> Iterator[Step]:
        """Its steps, loaded ahead; a batch that is too long for that is loaded as it is used."""
        plan = self.schedule.epoch(number)
        batches, coming = tee(
            None if step is None or not self.wants_clips else self.batch(step) for step, _ in plan
        )
        audio = load_ahead(
            b.waveforms if b and self.fits_in_one_pass(b.waveforms) else [] for b in coming
        )
        made: Iterator[list[Scene]] = make_ahead(
            [] if step is None else self.step_scenes(step) for _, step in plan
        )
        for (_, step), batch, waveforms, scenes in zip(plan, batches, audio, made, strict=True):
            clips = batch and Batch(waveforms or batch.waveforms, batch.targets)
            yield Step(clips, None if step is None else scenes)

    def train_dataloader(self) -> "_CurrentEpoch":
        return _CurrentEpoch(self)

    def val_dataloader(self) -> Any:
        """One batch on every rank, however empty, so that all take the same steps."""
        return _OneBatch(Batch(ranks.share(self.validation.waveforms), self.validation.targets))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, _: int) -> Any:
        """Audio is moved once it is padded, and targets with the scores."""
        return batch


class _CurrentEpoch:
    def __init__(self, data: ClipDataModule) -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.schedule.length

    def __iter__(self) -> Iterator[Step]:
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
