"""Real gloo processes give one process's answer."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from forks import run_script
from helpers import read_csv, relative_error, run, tiny_config

import ivtorch

TESTS = Path(__file__).parent
COMMAND = TESTS.parent / "ivtorch" / "__main__.py"


def call(*command, **options):
    command = list(map(str, command))
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def slurm(tasks):
    """The environment of each task."""
    job = {"JOB_ID": 1, "NTASKS": tasks, "NNODES": 1, "NODEID": 0, "NODELIST": "127.0.0.1"}
    shared = {f"SLURM_{name}": str(x) for name, x in job.items()} | {
        "MASTER_PORT": str(free_port())
    }
    return [shared | {"SLURM_PROCID": str(n), "SLURM_LOCALID": str(n)} for n in range(tasks)]


def elastic(count):
    """The environments that `torchrun` gives."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "TORCHELASTIC_RUN_ID": 1}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]


def on_ranks(count, folder):
    for done in run_script(
        TESTS / "on_ranks.py", folder, folder=folder, environments=elastic(count)
    ):
        assert done.returncode == 0, done.stderr[-4000:]
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return on_ranks(1, tmp_path_factory.mktemp("alone"))[0]


@pytest.mark.parametrize("count", [2, 3])
def test_a_plain_trainer_em_losses_metrics_and_baselines_agree(expected, count, tmp_path):
    """A batch has two clips, so the third rank has none."""
    results = on_ranks(count, tmp_path)
    loads = [result["loads"] for result in results]
    assert sum(loads) == expected["loads"]
    assert max(loads) < 1.05 * expected["loads"] / count
    for found in results:
        for name in (
            "gradient",
            "soft_f1_gradient",
            "thresholds",
            "tracks",
            "HMMSystem",
            "SVMSystem",
        ):
            assert relative_error(found[name], expected[name]) < 0.01, name
        for name in "extractor", "gmm", "validation", "validated":
            torch.testing.assert_close(found[name], expected[name], atol=2e-3, rtol=0)
        for name in "f1", "micro_f1", "average_precision", "eer":
            assert torch.equal(found[name], expected[name])


def test_train_on_two_devices_prints_once(class_folders, tiny_yaml, tmp_path):
    arguments = ["train", class_folders / "train", "--config", tiny_yaml, "--out", tmp_path / "two"]
    arguments += ["--trainer.max_epochs", 2, "--training.background", "false"]
    options = ["--devices", 2, "--trainer.accelerator", "cpu", "--memory-gb", 0.001]
    # As one SLURM task, which must start the second rank by itself.
    done = call(sys.executable, "-m", "ivtorch", *arguments, *options, env=os.environ | slurm(1)[0])
    assert done.returncode == 0, done.stderr
    assert "Running on 2 × CPU" in done.stderr
    assert "tuned; keeping" in done.stderr
    assert (done.stdout.count("macro_f1"), done.stderr.count("27 clips")) == (1, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["two"]
    config = tiny_config("--training.background=false")
    resources = ivtorch.Resources(trainer={"max_epochs": 2})
    one, two = (
        ivtorch.train(class_folders / "train", None, config, resources=resources),
        ivtorch.load(tmp_path / "two"),
    )
    probe = torch.randn(2, 16000)
    assert relative_error(two(probe), one(probe)) < 0.01


def test_a_recipe_runs_on_two_ranks(tiny_yaml, tmp_path):
    done, other = run_script(
        *(TESTS.parent / "recipes" / "mixed_snr.py", "--segments", 120, "--snrs", "[-9]"),
        *("--systems", "[multistream]", "--multistream", tiny_yaml),
        *("--trainer.accelerator", "cpu", "--trainer.max_epochs", 1),
        folder=tmp_path,
        environments=elastic(2),
    )
    assert (other.returncode, other.stdout) == (0, "")
    assert done.returncode == 0, done.stderr[-4000:]
    assert (done.stdout.count("macro_f1"), done.stderr.count("tuned; keeping")) == (1, 1)
    (folder,) = (tmp_path / "results").iterdir()
    assert len(list(folder.iterdir())) == 4
    assert sum(row["metric"] == "macro_f1" for row in read_csv(folder / "results.csv")) == 1


FAILING = """
import os
from ivtorch import InputError
from ivtorch.features import MFCC

class Features(MFCC):
    def describe(self, spectrogram, lengths):
        if len(lengths) > 2 and os.environ["LOCAL_RANK"] == "1":
            raise InputError("rank 1 gives up")
        return super().describe(spectrogram, lengths)
"""


def test_a_failure_on_one_rank_ends_the_job_with_its_message(class_folders, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    (done,) = run_script(
        *(COMMAND, "train", class_folders / "train", "--out", "model"),
        *("--model.streams", "[{features: failing.Features, components: 4}]"),
        *("--devices", 2, "--trainer.accelerator", "cpu"),
        folder=tmp_path,
    )
    assert done.returncode != 0
    assert done.stderr.count("rank 1 gives up") == 1
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "model").exists()


TERMINATING = """
import os, signal
from pytorch_lightning import Callback

class Terminate(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.current_epoch == 1 and trainer.is_global_zero:
            os.kill(os.getpid(), signal.SIGTERM)
"""


def test_srun_tasks_work_together_and_a_sigterm_fails_them_all(class_folders, tiny_yaml, tmp_path):
    (tmp_path / "ending.py").write_text(TERMINATING)
    command = ["train", class_folders / "train", "--out", "model", "--config", tiny_yaml]
    command += ["--trainer.callbacks", "ending.Terminate", "--trainer.accelerator", "cpu"]
    tasks = run_script(COMMAND, *command, folder=tmp_path, environments=slurm(2))
    messages = [task.stderr for task in tasks]
    assert "Running on 2 × CPU" in messages[0]
    assert [task.returncode for task in tasks] == [143, 1]
    assert "Traceback" not in "".join(messages)
    assert not (tmp_path / "model").exists()
    assert any((tmp_path / "model.unfinished").glob("*checkpoint*"))


def test_ranks_share_a_season_of_files(model_folder, class_folders, tmp_path, capsys):
    arguments = "detect", model_folder, class_folders / "test"
    both = run_script(COMMAND, *arguments, "--out", "out", folder=tmp_path, environments=elastic(2))
    assert [done.returncode for done in both] == [0, 0], both
    tables = (tmp_path / "out/detections.tsv").read_text(), run(capsys, *arguments).out
    shared, alone = (sorted(line.split("\t")[::3] for line in x.splitlines()) for x in tables)
    assert shared == alone
    assert len(list(tmp_path.glob("out/*/*.tsv"))) == 9
