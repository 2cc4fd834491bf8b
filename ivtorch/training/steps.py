"""The steps of an epoch: the loader's batches of clips, interleaved with scenes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

from pytorch_lightning import Trainer
from pytorch_lightning.trainer.states import RunningStage

from ivtorch.data.scenes import Scene
from ivtorch.functional.randomness import seeded
from ivtorch.runtime.errors import require
from ivtorch.training.batches import Batch


@dataclass(frozen=True)
class Step:
    """This rank's share of one training step. A step may lack either part."""

    clips: Batch | None = None
    scenes: Sequence[Scene] | None = None


class Schedule(NamedTuple):
    """The first epoch begins with a warm-up. Clips and scenes are then spread evenly over each."""

    warm_up: int = 0
    """Steps on cached vectors."""
    clips: int = 0
    """An epoch's steps that have clips."""
    scenes: int = 0

    @property
    def length(self) -> int:
        """Of an epoch, without the warm-up."""
        return max(self.clips, self.scenes)

    def done(self, step: int) -> tuple[int, int]:
        """How many steps before this one had clips, and how many had scenes."""
        tuned, length = max(0, step - self.warm_up), max(1, self.length)
        return tuned * self.clips // length, tuned * self.scenes // length


class Epochs:
    """Stands in for the `Trainer`'s loader. An epoch that is cut short goes on in the next."""

    def __init__(self, trainer: Trainer, schedule: Schedule, steps: Iterator[Step]) -> None:
        self.trainer, self.schedule, self.steps = trainer, schedule, steps

    def __len__(self) -> int:
        return max(
            1, self.schedule.length + self.schedule.warm_up * (self.trainer.current_epoch == 0)
        )

    def __iter__(self) -> Iterator[Step]:
        yield from islice(self.steps, len(self))

    def replace_loader(self) -> None:
        # Lightning has no public way to wrap a loader that was given to `fit`.
        self.trainer.fit_loop._data_source.instance = self  # type: ignore[assignment]
        self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]


def given_loaders(trainer: Trainer, stage: RunningStage) -> list[Any]:
    """Those that `fit` was given, sharded over the ranks as Lightning would shard them."""
    training = stage == RunningStage.TRAINING
    source = (trainer.fit_loop if training else trainer.fit_loop.epoch_loop.val_loop)._data_source
    given = source.dataloader() if source.is_defined() else []
    several = isinstance(given, list) and not (given and isinstance(given[0], tuple | list))
    return [
        trainer._data_connector._prepare_dataloader(loader, training, stage)
        for loader in (given if several else [given])
    ]


def endless(loader: Iterable[Any], length: int, first: int, seed: int) -> Iterator[Any]:
    """The loader's batches, pass after pass, from the one with this number."""
    start, skipped = divmod(first, length)
    for number in count(start):
        if set_epoch := getattr(getattr(loader, "sampler", None), "set_epoch", None):
            set_epoch(number)
        # A loader draws its order when it is first read, and that must repeat after a resume.
        with seeded(seed + number):
            batches = iter(loader)
        for place in range(length):
            with seeded(seed + number * length + place):
                batch = next(batches, None)
            if batch is None:
                require(place, "the training loader gave no batch on a later pass")
                break
            if number > start or place >= skipped:
                yield batch


def interleaved(
    schedule: Schedule,
    first: Callable[[], int],
    clips: Callable[[int], Iterator[Batch | None]],
    scenes: Callable[[int], Iterator[Sequence[Scene]]],
) -> Iterator[Step]:
    """All steps from the first on. Nothing is loaded before the warm-up is over."""
    start = first()
    yield from (Step() for _ in range(start, schedule.warm_up))
    start = max(start, schedule.warm_up)
    clips_done, scenes_done = schedule.done(start)
    sources = clips(clips_done), scenes(scenes_done)
    for step in count(start):
        due = zip(sources, schedule.done(step), schedule.done(step + 1), strict=True)
        yield Step(*(next(x) if after > before else None for x, before, after in due))  # type: ignore[arg-type]
