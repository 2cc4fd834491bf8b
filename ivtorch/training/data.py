"""The DataModule: clips split by source, and augmented batches that a seed determines."""

import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from ivtorch.config import AugmentationConfig, TrainingConfig
from ivtorch.data.alike import merge_alike
from ivtorch.data.augmentation import augment, noise_clip
from ivtorch.data.band_limits import share_band_limits
from ivtorch.data.clips import Clips
from ivtorch.data.silence import trim_padding
from ivtorch.features.pretrained import frozen_encoders
from ivtorch.functional.batches import batch_indices
from ivtorch.models.extraction import clip_ivectors
from ivtorch.models.extractor import Extractor
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import note
from ivtorch.runtime.waveforms import Waveform, loaded

# One training clip in so many is steady noise, so that tuned heads still know "no event".
_CLIPS_A_NOISE = 32
_UNVARIED = AugmentationConfig(shift=False, speed=0, gain_db=0, sums=0)


@dataclass(frozen=True)
class Split:
    """All that a detector learns from."""

    training: Clips
    validation: Clips
    unlabelled: Sequence[Waveform] = ()

    @property
    def seconds(self) -> np.ndarray:
        return np.concatenate([self.training.seconds, self.validation.seconds])

    @property
    def span(self) -> float:
        """Seconds in a typical clip, within limits."""
        return float(np.clip(np.median(self.seconds), 5, 30))


class ClipDataModule(LightningDataModule):
    """Labelled clips for a `DetectorModule`, with a validation set that shares no source.

    Its loaders give `(waveforms, targets)`: a list of tensors `(samples,)`, and `(B, K)`. A batch
    depends on the seed and its number alone, and the ranks divide it without padding it.

    Args:
        clips: The labelled audio.
        config: The training config, which must be the module's.
        seed: The seed of the split, the order and the augmentation.
        unlabelled: More waveforms for the UBMs and the matrices.
        validation: A validation set of your own. By default one fold of `clips` is held out.
        test: The clips for `Trainer.test` and `Trainer.predict`.
        merge_alike: Whether clips whose i-vectors show one recording count as one source.
        trim: Whether digital silence at the clips' ends is left out.
    """

    def __init__(
        self,
        clips: Clips,
        config: TrainingConfig | None = None,
        seed: int = 0,
        unlabelled: Sequence[Waveform] = (),
        validation: Clips | None = None,
        test: Clips | None = None,
        merge_alike: bool = True,
        trim: bool = True,
    ) -> None:
        super().__init__()
        require(len(clips) > 1, "training needs at least two clips")
        for other in filter(None, (validation, test)):
            require(
                (list(other.labels), other.sample_rate) == (list(clips.labels), clips.sample_rate),
                "all sets of clips must have the same labels and sample rate",
            )
        self.config, self.seed, self.unlabelled = config or TrainingConfig(), seed, unlabelled
        self._given, self._validation, self._test, self._trim = clips, validation, test, trim
        self._merges_alike = merge_alike and not validation
        self._is_audio = True
        self.varies_clips = True
        """Whether the training loader augments them."""

    def serve(self, extractor: Extractor) -> None:
        """Leave out what does not suit this extractor.

        Precomputed frames are taken as they are, and a frozen encoder is spared variations.
        """
        is_audio = not extractor.config.frame_dim
        self.varies_clips = is_audio and all(x.augment for x in frozen_encoders(extractor))
        if is_audio != self._is_audio:
            self._is_audio = is_audio
            for name in "clips", "split":
                vars(self).pop(name, None)

    @cached_property
    def clips(self) -> Clips:
        """As training hears them. They are worked out on first use, when the ranks are running."""
        clips = self._trimmed(self._given)
        return share_band_limits(clips, self.seed) if self._is_audio else clips

    @cached_property
    def split(self) -> Split:
        if self._validation:
            return Split(self.clips, self._trimmed(self._validation), self.unlabelled)
        held_out = self.clips.held_out(self.config.folds, self.seed)
        training, validation = (self.clips.subset(np.flatnonzero(x)) for x in (~held_out, held_out))
        return Split(training, validation, self.unlabelled)

    def _trimmed(self, clips: Clips) -> Clips:
        return trim_padding(clips) if self._trim and self._is_audio else clips

    def use_groups(self, groups: Sequence[str] | None) -> None:
        """Split the clips by these sources from now on."""
        self.clips = replace(self.clips, groups=groups)
        vars(self).pop("split", None)

    def merge_sources(self, extractor: Extractor) -> None:
        """Split again, now that a fitted extractor can tell which clips share a recording."""
        if not self._merges_alike:
            return
        clips, self._merges_alike = self.clips, False
        vectors = ranks.shared_rows(partial(clip_ivectors, extractor), clips.waveforms)
        groups = ranks.from_first(lambda: merge_alike(vectors, clips.targets, clips.groups))
        before, after = len(set(clips.groups or range(len(clips)))), len(set(groups))
        if after < before:
            note(f"By their sound, the {before} sources are {after} recordings, which stay whole")
            self.use_groups(groups)

    def train_dataloader(self) -> DataLoader:
        config = replace(self.config, background=self.config.background and self._is_audio)
        if not self.varies_clips:
            config.tuning = replace(config.tuning, augmentation=_UNVARIED)
        batches = _AugmentedBatches(self.split.training, config, self.seed)
        workers = 0 if batches.lazy else self.config.workers
        return loader(batches, _Numbers(batches.in_an_epoch), workers, self._on_gpu)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._in_order(self.split.validation) if len(self.split.validation) else []

    def test_dataloader(self) -> DataLoader:
        if not self._test:
            raise InputError("give the ClipDataModule its test clips, as test=")
        return self._in_order(self._trimmed(self._test))

    predict_dataloader = test_dataloader

    def _in_order(self, clips: Clips) -> DataLoader:
        batches = _OrderedBatches(clips)
        return loader(batches, _Numbers(len(batches.places), repeating=True), 0)

    @property
    def _on_gpu(self) -> bool:
        return bool(self.trainer and self.trainer.strategy.root_device.type == "cuda")


def loader(
    batches: Dataset, numbers: Iterable[int], workers: int | None, gpu: bool = False
) -> DataLoader:
    """For a dataset whose items are whole batches."""
    workers = _usual_workers(gpu) if workers is None else workers
    # Only a fork hands a worker the clips without copying them, and needs no guard in a script.
    context = "fork" if workers else None
    return DataLoader(
        batches,
        batch_size=None,
        sampler=numbers,
        num_workers=workers,
        collate_fn=_unchanged,
        multiprocessing_context=context,
        generator=torch.Generator(),
    )


def _unchanged(batch: Any) -> Any:
    return batch


def _usual_workers(gpu: bool) -> int:
    # Workers pass batches through shared memory, of which a container may have next to none.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    if not os.access("/dev/shm", os.W_OK) or shutil.disk_usage("/dev/shm").free < 2**30:
        return 0
    if gpu:
        ranks_here = min(ranks.count(), max(1, torch.cuda.device_count()))
        return min(8, len(os.sched_getaffinity(0)) // ranks_here)
    return min(4, torch.get_num_threads() // 2)


class _Numbers(DistributedSampler):
    """Gives every rank every batch's number. Lightning leaves a sampler of this class alone."""

    def __init__(self, count: int, repeating: bool = False) -> None:
        super().__init__(range(count), num_replicas=1, rank=0)  # type: ignore[arg-type]
        self.repeating = repeating

    def __iter__(self) -> Iterator[int]:
        first = 0 if self.repeating else self.epoch * len(self)
        return iter(range(first, first + len(self)))


class _AugmentedBatches(Dataset):
    """This rank's share of any number of batches, which sweep the clips in shuffled orders."""

    def __init__(self, clips: Clips, config: TrainingConfig, seed: int) -> None:
        self.clips, self.config, self.seed = clips, config, seed
        self.size = min(config.tuning.batch_size, len(clips))
        self.in_an_epoch = max(1, min(len(clips), config.tuning.epoch_clips) // self.size)
        self.places = ranks.share(range(self.size))
        self.lazy = len(self.places) * clips.seconds.max() > config.tuning.pass_seconds
        """Whether a batch may be too long to hold, and so is loaded as it is used."""

    def __getitem__(self, number: int) -> tuple[list[Waveform], Tensor]:
        examples = [self._example(number * self.size + place) for place in self.places]
        targets = torch.cat([self.clips.targets[:0], *(target[None] for _, target in examples)])
        return [x if self.lazy else loaded(x) for x, _ in examples], targets

    def _example(self, draw: int) -> tuple[Waveform, Tensor]:
        sweep, place = divmod(draw, len(self.clips))
        index = int(_order(self.seed, sweep, len(self.clips))[place])
        key = [self.seed, sweep, index]
        if self.config.background and draw % _CLIPS_A_NOISE == _CLIPS_A_NOISE - 1:
            noise = noise_clip(len(self.clips.waveforms[index]), self.clips.sample_rate, key)
            return noise, 0 * self.clips.targets[index]
        return augment(self.clips, index, self.config.tuning.augmentation, key)


@lru_cache(2)
def _order(seed: int, sweep: int, clips: int) -> np.ndarray:
    return np.random.default_rng([seed, sweep]).permutation(clips)


class _OrderedBatches(Dataset):
    """This rank's share of each run of clips, so that all ranks take the same steps."""

    def __init__(self, clips: Clips) -> None:
        self.clips = clips
        count = max(1, len(batch_indices(clips.waveforms)) // ranks.count())
        runs = np.array_split(np.arange(len(clips)), count)
        self.places = [ranks.share(run.tolist()) for run in runs]

    def __getitem__(self, number: int) -> tuple[list[Tensor], Tensor]:
        places = self.places[number]
        return [loaded(self.clips.waveforms[n]) for n in places], self.clips.targets[places]
