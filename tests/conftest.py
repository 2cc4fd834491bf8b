import os
import runpy
import sys
from dataclasses import fields
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest
import soundfile
import torch
import yaml
from helpers import RATE, TINY_YAML, brief_config, read_csv, tiny_config

import ivtorch
from ivtorch.config import EMConfig, ScenesConfig, TrainingConfig, TuningConfig
from ivtorch.experiments.mixing import plan_mixtures

ROOT = Path(__file__).parents[1]
SLOW = ("test_ranks", "test_recipes", "test_training", "test_detection", "test_docs", "test_med")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture run in one worker: those of the model, and each file's."""
    # The slowest come first, so that neither worker is left with them at the end.
    items.sort(key=lambda x: ("model_folder" not in x.fixturenames, x.path.stem not in SLOW))
    for item in items:
        group = "model" if "model_folder" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _subprocesses_import_this_tree():
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))


@pytest.fixture(scope="session", autouse=True)
def _one_thread_a_worker():
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture
def few_steps(monkeypatch):
    """For commands that are run as the docs give them, with no config."""
    brief = {
        ScenesConfig: {"steps": 4, "batch_size": 2, "seconds": 3.2, "locating_steps": 2},
        TrainingConfig: {"warm_steps": 10, "loss_steps": 5, "background": False},
        TuningConfig: {"epochs": 2, "epoch_clips": 4, "batch_size": 4},
        EMConfig: {"ubm_iterations": 2, "matrix_iterations": 1, "ubm_frames": 5000},
    }
    for kind, values in brief.items():
        defaults = zip(fields(kind), kind.__init__.__defaults__, strict=True)
        changed = tuple(values.get(field.name, default) for field, default in defaults)
        monkeypatch.setattr(kind.__init__, "__defaults__", changed)


@pytest.fixture(scope="session")
def bank():
    from preloaded import BANK

    return BANK


@pytest.fixture(scope="session")
def mixtures(bank):
    return plan_mixtures(bank, 240, seed=0)


@pytest.fixture(scope="session")
def class_folders(bank, tmp_path_factory):
    """`train` and `test`, each with a folder of birds, of dogs and of music."""
    root = tmp_path_factory.mktemp("classes")
    for sound in bank.events:
        if sound.label in ("bird", "dog", "music"):
            number = int(sound.source.rpartition("-")[2])
            folder = root / ("train" if number < 9 else "test") / sound.label
            folder.mkdir(parents=True, exist_ok=True)
            samples = 0.5 * sound.waveform / sound.waveform.abs().max()
            soundfile.write(folder / f"{sound.label}{number}.wav", samples.numpy(), RATE)
    return root


@pytest.fixture(scope="session")
def tiny_yaml(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "tiny.yaml"
    path.write_text(TINY_YAML)
    return path


@pytest.fixture(scope="session")
def model_folder(class_folders, tmp_path_factory):
    """The default model, trained on the class folders with fewer scenes."""
    folder = tmp_path_factory.mktemp("models") / "default"
    ivtorch.train(class_folders / "train", folder, brief_config())
    return folder


@pytest.fixture(scope="session")
def detector(model_folder):
    return ivtorch.load(model_folder)


@pytest.fixture
def tiny():
    return tiny_config()


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no real audio beside the checkout")
    return folder


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path` on the loopback address, and notes each request."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as http:
        Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{http.server_port}", requests=requests)
        http.shutdown()


@pytest.fixture
def recipe(tmp_path, monkeypatch, bank):
    """Runs a recipe with tiny models and fewer sounds, and returns the rows of its results."""
    for module in "standin", "synthetic":
        monkeypatch.setattr(f"ivtorch.experiments.{module}.synthetic_bank", lambda _rate: bank)
    monkeypatch.chdir(tmp_path)
    tiny = yaml.safe_load(TINY_YAML)
    paper = {
        "model": {"streams": [{"components": 16, "rank": 12}]},
        "training": tiny["training"],
    }
    tiny["training"]["background"] = False
    small = {"multistream": tiny, "paper": paper, "hmm": {"states": 2, "components": 3, "folds": 2}}
    Path("small.yaml").write_text(yaml.safe_dump(small))

    def run(name, *options, out="out", results=True):
        arguments = ["--config", "small.yaml", "--out", out, *map(str, options)]
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "recipes" / name), run_name="__main__")
        return results and read_csv(Path(out, "results.csv"))

    return run
