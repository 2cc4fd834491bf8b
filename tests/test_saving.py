import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import RATE

import ivtorch
from ivtorch.inference.scanning import scan_waveforms

FORMAT_1 = Path(__file__).parent / "models" / "format-1"


def probe():
    """Two seconds of a rising, pulsing tone: the same on every machine."""
    time = torch.arange(2 * RATE, dtype=torch.float64) / RATE
    return (torch.sin(6000 * time * (1 + time)) * torch.sin(20 * time) ** 4).float()[None]


def padded_probe():
    return torch.nn.functional.pad(probe()[0], (7 * RATE, 9 * RATE))


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "model"))


def edit(folder, change):
    saved = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    change(saved)
    (folder / "config.json").write_text(json.dumps(saved))


def test_a_model_of_format_1_gives_the_scores_that_it_gave_when_it_was_saved():
    detector = ivtorch.load(FORMAT_1)
    assert detector.labels == ["bird", "dog", "music"]
    assert detector(probe())[0].tolist() == pytest.approx([6.142, -6.812, -7.305], abs=0.02)
    (scan,) = scan_waveforms(detector, [padded_probe()])
    assert scan.events() == [pytest.approx((6.999, 9.003, "bird", 4.611), abs=0.02)]


def test_a_model_of_format_1_is_saved_again_whole(tmp_path):
    ivtorch.save(first := ivtorch.load(FORMAT_1), tmp_path)
    assert torch.equal(ivtorch.load(tmp_path)(probe()), first(probe()))


def test_event_thresholds_can_be_edited(model_folder, tmp_path):
    folder = Path(shutil.copytree(model_folder, tmp_path / "model"))
    edit(folder, lambda saved: saved.update(event_thresholds=[1, 2, 3]))
    assert ivtorch.load(folder).event_thresholds.tolist() == [1, 2, 3]
    edit(folder, lambda saved: saved["model"]["tracker"].update(head="stranger.Class"))
    with pytest.raises(ivtorch.InputError, match=r"'stranger\.Class'.*--frame-head"):
        ivtorch.load(folder)


def test_a_saved_model_is_the_same_model(detector, tmp_path):
    ivtorch.save(detector, tmp_path)
    again = ivtorch.load(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert (again.config, again.validation) == (detector.config, detector.validation)
    assert torch.equal(again(probe()), detector(probe()))
    assert torch.equal(ivtorch.load_extractor(tmp_path)(probe()), detector.extractor(probe()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is damaged"),
        (lambda f: (f / "config.json").write_text("[]"), "config.json is damaged"),
        (lambda f: os.truncate(f / "model.safetensors", 999), "model.safetensors is damaged"),
        (lambda f: edit(f, lambda s: s.update(format_version=99)), "version 99.*newer release"),
        (lambda f: edit(f, lambda s: s["labels"].pop()), "does not fit the weights"),
        (lambda f: edit(f, lambda s: s.pop("model")), "KeyError: 'model'"),
    ],
)
def test_damage_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(ivtorch.InputError, match=message):
        ivtorch.load(folder)


@pytest.mark.parametrize("where", ["backend", "features"])
def test_loading_never_imports_what_the_file_names(folder, monkeypatch, where):
    monkeypatch.chdir(folder)
    Path("stranger.py").write_text("open('imported', 'w')")
    part = {"backend": lambda s: s["model"], "features": lambda s: s["model"]["streams"][0]}[where]
    edit(folder, lambda saved: part(saved).update({where: "stranger.Class"}))
    with pytest.raises(ivtorch.InputError, match=f"'stranger.Class'.*--{where}"):
        ivtorch.load(folder)
    assert not Path("imported").exists()


def test_other_work_is_never_replaced(folder):
    before = (folder / "config.json").read_bytes()
    for taken in folder, folder.parent, folder / "config.json":
        with pytest.raises(ivtorch.InputError, match="already exists"):
            ivtorch.save(ivtorch.load(folder), taken)
    assert (folder / "config.json").read_bytes() == before


def test_a_kill_during_a_save_leaves_no_half_model(folder):
    script = (
        "import os, ivtorch; model = ivtorch.load('model');"
        "os.fsync = lambda file: os.kill(os.getpid(), 9); ivtorch.save(model, 'copy')"
    )
    assert subprocess.call([sys.executable, "-c", script], cwd=folder.parent) == -signal.SIGKILL
    assert not (folder.parent / "copy").exists()
    ivtorch.save(ivtorch.load(folder), folder.parent / "copy")
    assert ivtorch.load(folder.parent / "copy").labels == ["bird", "dog", "music"]
