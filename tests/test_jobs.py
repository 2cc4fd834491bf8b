"""A job never returns another job's model, and its options work or are refused at once."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import read_csv, run
from pytorch_lightning import Callback

import ivtorch
from ivtorch.runtime import ranks

FROZEN = ["--model.tracker=null", "--training.tuning.epochs=0", "--training.background=false"]


@pytest.fixture
def train(capsys, class_folders, tiny_yaml, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def train(out, *options):
        data = class_folders / "train"
        return run(capsys, "train", data, "--config", tiny_yaml, "--out", out, *FROZEN, *options)

    return train


def same(one, other):
    states = (ivtorch.load(folder).state_dict().values() for folder in (one, other))
    return all(torch.equal(*pair) for pair in zip(*states, strict=True))


class Crash(Callback):
    armed = False

    def on_train_end(self, *_):
        if Crash.armed:
            raise OSError("the power is cut")


def test_a_work_folder_never_gives_the_model_of_another_loss_or_trainer(train, monkeypatch):
    def with_loss(sign, out, *options, crash=False):
        Path("mine.py").write_text(f"def loss(s, t):\n    return {sign} * (s.tanh() * t).mean()\n")
        monkeypatch.delitem(sys.modules, "mine", raising=False)
        monkeypatch.setattr(Crash, "armed", crash)
        parts = "--training.loss=mine.loss", f"--trainer.callbacks={__name__}.Crash"
        return train(out, "--work=work", *parts, *options)

    assert with_loss(-1, "first").failure is None
    assert not any(Path("work").glob("*checkpoint*"))
    assert "power is cut" in with_loss(-1, "none", crash=True).failure
    assert "Resuming" not in with_loss(5.0, "edited").err
    assert "Resuming" not in with_loss(-1, "limited", "--trainer.max_steps=3").err
    assert "Resuming" in with_loss(-1, "resumed").err
    assert same("resumed", "first")
    assert not same("edited", "first")


def test_loggers_and_callbacks_by_name_and_another_jobs_slurm_checkpoint(train, monkeypatch):
    logger = "--trainer.logger", "CSVLogger", "--trainer.logger.save_dir", "logs"
    keep = "{class_path: pytorch_lightning.callbacks.ModelCheckpoint, init_args: {dirpath: kept}}"
    more = "--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=val_loss"
    done = train("other", *logger, "--trainer.callbacks", keep, *more, "--seed", 1)
    assert done.failure is None
    logged = read_csv(Path("logs/lightning_logs/version_0/metrics.csv"))[0]
    assert {"em_ubm_0", "heads_loss", "val_loss", "refit_with_validation_loss"} <= set(logged)

    assert train("plain").failure is None
    shutil.copy(next(Path("kept").iterdir()), "hpc_ckpt_1.ckpt")
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    assert train("model").failure is None
    assert same("model", "plain")
    monkeypatch.setenv("SLURM_NTASKS", "2")
    assert "SLURM started 2 tasks" in train("none", "--devices", 3).failure


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--work", "model/work"], "must lie outside"),
        (["--model.window_hop", "1e-9"], "window_hop must be"),
        (["--training.folds", "1000000000"], "folds must be"),
        (["--trainer.precision", "bf16-true"], "bf16-mixed"),
        (["--trainer.callbacks", "torch.nn.Identity"], "Lightning's Callback"),
        (["--trainer.logger", "NoLogger"], "cannot import"),
        (["--trainer.epochs", "3"], "options do not work"),
        (["--training.optimizer_args", "{speed: 1}"], "cannot make torch.optim.AdamW"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(train, options, message):
    done = train("model", *options)
    assert message in done.failure
    assert not any(Path().iterdir())


def test_a_users_own_file_beside_the_jobs_is_kept(train):
    Path("model.unfinished").mkdir()
    Path("model.unfinished/notes.ivtorch.txt").touch()
    assert train("model").failure is None
    assert [path.name for path in Path("model.unfinished").iterdir()] == ["notes.ivtorch.txt"]


def test_a_skipped_phase_says_why(train):
    done = train("model", "--training.tuning.epochs=2")
    assert "validation clips cannot show a gain" in done.err


def test_a_shipped_config_is_found_by_name_and_a_printed_one_repeats_it(capsys, tmp_path):
    printed = run(capsys, "train", "--model.words=0", "--config", "huang", "--print_config").out
    assert yaml.safe_load(printed)["model"]["streams"][0]["components"] == 128
    (tmp_path / "again.yaml").write_text(printed)
    assert (
        run(capsys, "train", "--config", tmp_path / "again.yaml", "--print_config").out == printed
    )


def test_a_closed_output_is_named():
    command = f"exec '{sys.executable}' -m ivtorch tag model a.wav >&-"
    done = subprocess.run(command, shell=True, stderr=subprocess.PIPE, text=True)
    assert done.stderr.startswith("error: standard output is closed")


def test_under_nccl_cpu_tensors_and_objects_go_through_gloo(monkeypatch):
    groups = []
    fakes = {
        "is_initialized": lambda: True,
        "get_world_size": lambda: 2,
        "get_backend": lambda group: "nccl",
        "new_group": lambda backend, timeout: backend,
        "all_reduce": lambda values, group: groups.append(group),
        "all_gather_object": lambda values, value, group: groups.append(group),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.distributed, name, fake)
    ranks._cpu_group.cache_clear()
    ranks.sum_(torch.zeros(2)), ranks.gather(torch.zeros(2)), ranks.sum_(torch.zeros(2).to("meta"))
    ranks._cpu_group.cache_clear()
    assert groups == ["gloo", "gloo", torch.distributed.group.WORLD]
