"""A researcher's habits from any other Lightning project carry over."""

import copy
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from helpers import RATE, read_csv, tiny_config
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.distributed.utils import _recursive_to
from torch.utils.data import DataLoader, TensorDataset

from ivtorch import InputError
from ivtorch.backends import Linear
from ivtorch.metrics import Ranking
from ivtorch.training import ClipDataModule, DetectorModule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
BARE = QUIET | {"logger": False, "enable_checkpointing": False}


class Counted(Linear):
    built = 0

    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)
        Counted.built += 1


def hinge(scores, targets):
    hinge.calls.append(torch.is_grad_enabled())
    return (1 - (2 * targets - 1) * scores).relu().mean()


hinge.calls = []


class Watch(pl.Callback):
    """Keeps the detector's scores after each epoch."""

    def __init__(self, clips):
        self.clips, self.scores = clips, []

    def on_train_batch_start(self, trainer, module, batch, _):
        # DDP on CUDA moves every tensor that it finds in a batch, and held audio must stay.
        assert _recursive_to(batch, torch.device("meta"), False)[0] is batch

    def on_validation_end(self, trainer, module):
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.scores.append(module.detector.score_each(self.clips.waveforms))


@pytest.fixture(scope="module")
def sides(mixtures):
    return mixtures[0].clips(0).subset(range(70)), mixtures[1].clips(0).subset(range(24))


@pytest.fixture(scope="module")
def config():
    return tiny_config("--training.folds=3", "--training.tuning.epoch_clips=32")


@pytest.fixture(scope="module")
def fitted(sides, config, tmp_path_factory):
    """A run that early stopping ends, after more epochs than the config names."""
    folder, watch = tmp_path_factory.mktemp("run"), Watch(sides[1])
    callbacks = [
        EarlyStopping("val_loss", min_delta=1e9, patience=2),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=49),
        watch,
    ]
    trainer = pl.Trainer(max_epochs=30, callbacks=callbacks, logger=CSVLogger(folder), **QUIET)
    module = DetectorModule(config.model, config.training, labels=sides[0].labels)
    trainer.fit(module, ClipDataModule(sides[0], config.training, test=sides[1]))
    return trainer, module, folder, watch.scores


def precision(scores, clips):
    return float(Ranking(6)(scores, clips.targets)["mean_average_precision"])


def test_the_trainer_decides_on_epochs_and_every_phase_is_logged(fitted):
    trainer, _, _, scores = fitted
    assert (trainer.current_epoch, trainer.global_step) == (3, 35 + 5 + 3 * 6)
    assert not torch.equal(scores[1], scores[2])
    rows = read_csv(Path(trainer.logger.log_dir, "metrics.csv"))
    logged = {name: [float(row[name]) for row in rows if row[name]] for name in rows[0]}
    for name in "em_ubm_0", "em_matrix_1", "em_tracker_ubm_1":
        assert logged[name][-1] > logged[name][0]
    for name in "heads", "locating", "clip", "scene", "train", "val":
        assert logged[f"{name}_loss"]
    assert len(logged["val_event_overlap_f1"]) == len(logged["val_average_precision"]) == 3


def test_every_checkpoint_is_the_finished_model_of_its_time(fitted, sides):
    _, module, folder, scores = fitted
    for epoch, expected in enumerate(scores):
        loaded = DetectorModule.load_from_checkpoint(folder / f"epoch={epoch}.ckpt").detector
        assert torch.equal(loaded.score_each(sides[1].waveforms), expected)
    torch.testing.assert_close(loaded.state_dict(), module.detector.state_dict(), atol=0, rtol=0)
    assert loaded.validation == module.detector.validation
    assert precision(scores[-1], sides[1]) > 0.5


def test_a_checkpoint_amid_an_epoch_has_thresholds_of_its_own(fitted):
    before, amid = (
        DetectorModule.load_from_checkpoint(fitted[2] / name).detector
        for name in ("epoch=0.ckpt", "step=49.ckpt")
    )
    assert amid.thresholds.any()
    assert not torch.equal(before.thresholds, amid.thresholds)


@pytest.mark.parametrize("checkpoint", ["epoch=1.ckpt", "step=49.ckpt"])
def test_a_resumed_run_reaches_the_same_model(fitted, sides, config, checkpoint):
    class Stop(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == fitted[0].global_step

    module = DetectorModule(config.model, config.training, labels=sides[0].labels)
    trainer = pl.Trainer(max_epochs=30, callbacks=[Stop()], **BARE)
    trainer.fit(module, ClipDataModule(sides[0], config.training), ckpt_path=fitted[2] / checkpoint)
    torch.testing.assert_close(module.state_dict(), fitted[1].state_dict(), atol=0, rtol=0)


def test_a_checkpoint_of_other_clips_is_refused(fitted, sides, config):
    module = DetectorModule(config.model, config.training, labels=sides[0].labels)
    data = ClipDataModule(sides[1], config.training)
    with pytest.raises(InputError, match="of other clips"):
        pl.Trainer(**BARE).fit(module, data, ckpt_path=fitted[2] / "epoch=0.ckpt")


def test_validate_test_and_predict_tell_the_truth_and_change_nothing(fitted, sides):
    trainer, module, _, scores = fitted
    before, data = copy.deepcopy(module.state_dict()), trainer.datamodule
    (validated,) = trainer.validate(module, data, verbose=False)
    assert validated["val_macro_f1"] == pytest.approx(module.detector.validation["macro_f1"])
    (tested,) = trainer.test(module, data, verbose=False)
    assert tested["test_average_precision"] == pytest.approx(precision(scores[-1], sides[1]))
    assert abs(validated["val_average_precision"] - tested["test_average_precision"]) < 0.2
    torch.testing.assert_close(torch.cat(trainer.predict(module, data)), scores[-1])
    unlabelled = DataLoader(torch.stack(sides[1].waveforms), 5)
    found = torch.cat(trainer.predict(module, unlabelled))
    torch.testing.assert_close(found, scores[-1], atol=1e-3, rtol=0)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)


def test_plain_loaders_and_ones_own_parts_train_in_the_trainers_loop(sides):
    config = tiny_config(
        "--training={optimizer: torch.optim.RMSprop, optimizer_args: {alpha: 0.9}, workers: 1}",
        "--training={scheduler: torch.optim.lr_scheduler.ExponentialLR}",
        "--training={scheduler_args: {gamma: 0.5}, l2: [0.001, 0.01], background: false}",
    ).with_backend(Counted)
    config.training.loss, Counted.built = f"{__name__}.hinge", 0
    training, validation = (
        DataLoader(TensorDataset(torch.stack(x.waveforms), x.targets), 24, shuffle=x is sides[0])
        for x in sides
    )
    module = DetectorModule(config.model, config.training, labels=sides[0].labels)
    trainer = pl.Trainer(max_epochs=2, gradient_clip_val=10, **BARE)
    trainer.fit(module, training, validation)
    assert Counted.built == 2
    # Both heads at each of two penalties, and then in each tuning step; and the scenes.
    assert sum(hinge.calls) == 2 * (2 * 35 + 2 * 3) + 2 * 6
    (optimiser,) = trainer.optimizers
    rates = {group["name"]: group["lr"] for group in optimiser.param_groups}
    assert (type(optimiser), rates["ubms"]) == (torch.optim.RMSprop, 0.01 / 4)
    assert module.detector.validation["clips"] == 24
    assert precision(module(torch.stack(sides[1].waveforms)).detach(), sides[1]) > 0.5


def test_class_numbers_and_padding_without_a_validation_set(bank, capsys):
    sounds = bank.events[:24]
    padded = torch.stack([torch.cat([x.waveform[:RATE], torch.zeros(RATE)]) for x in sounds])
    numbers = torch.arange(24) // 12
    config = tiny_config("--model={tracker: null, task: single-label}")
    module = DetectorModule(config.model, config.training, labels=["one", "two"])
    pl.Trainer(max_epochs=1, **BARE).fit(module, DataLoader(TensorDataset(padded, numbers), 8))
    assert "No validation set" in capsys.readouterr().err
    assert module.split.training.seconds.max() <= 1
    assert torch.equal(module(padded[:, :RATE]).argmax(1), numbers)
    with pytest.raises(InputError, match=r"must be \(waveforms, targets\)"):
        pl.Trainer(**BARE).validate(module, DataLoader([{"audio": padded[0]}]))
