import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, read_csv, run

import ivtorch
from ivtorch.data.audio import read_audio


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(class_folders):
    return Path(shutil.copytree(class_folders / "train", "data"))


@pytest.mark.usefixtures("few_steps")
def test_train_says_its_task_and_takes_options(
    capsys, data, tiny_yaml, class_folders, model_folder
):
    done = run(
        capsys, "train", "--training.l2", "[0.01]", data, "--out", "a", "--config", tiny_yaml
    )
    assert done.failure is None
    assert "single-label" in done.out
    assert "macro_f1" in done.out

    arguments = ["train", data, "--config", tiny_yaml]
    run(capsys, *arguments, "--out", "b", "--task", "multi-label", "--unlabelled", class_folders)
    plain, with_more = ivtorch.load("a"), ivtorch.load("b")
    assert (plain.single_label, with_more.single_label) == (True, False)
    assert not torch.equal(*(m.extractor.streams[0].ubm.mixture.centre for m in (plain, with_more)))

    (data / "music").rename(data / "_background")
    assert "multi-label" in run(capsys, "train", data, "--out", "c", "--extractor", "a").out
    reused = ivtorch.load("c")
    assert reused.labels == ["bird", "dog"]
    torch.testing.assert_close(reused.extractor.state_dict(), plain.extractor.state_dict())


def test_train_lists_every_bad_file_and_skips_them_only_when_asked(capsys, data, tiny_yaml):
    (data / "dog" / "empty.wav").touch()
    (data / "bird" / "text.mp3").write_text("not sound")
    arguments = ["train", data, "--out", "model", "--config", tiny_yaml]
    failure = run(capsys, *arguments).failure
    assert "empty.wav: the file is empty" in failure
    assert "text.mp3: is not an audio" in failure
    assert not Path("model").exists()
    assert run(capsys, *arguments, "--skip-bad").failure is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--config", "typo.yaml"], "windw"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--model.window", "-1"], "window must be positive"),
        (["--backend", "nowhere.Class"], "cannot import 'nowhere.Class'"),
        (["--backend", "torch.nn.Identity"], "one score a class"),
        (["--out", "data"], "already exists"),
    ],
)
def test_train_refuses_a_mistake_before_it_reads_any_audio(capsys, data, options, message):
    (data / "dog" / "empty.wav").touch()
    Path("typo.yaml").write_text("model: {windw: 2}")
    assert message in run(capsys, "train", data, "--out", "model", *options).failure


def test_tag_goes_on_past_a_bad_file_and_then_fails(capsys, model_folder, class_folders):
    done = run(capsys, "tag", model_folder, "absent.wav", class_folders / "test")
    assert "absent.wav: no such file" in done.err
    assert done.failure
    assert done.out.startswith("path,labels,bird,dog,music\n")
    assert len(done.rows()) == 9
    for row in done.rows():
        assert row["labels"] == Path(row["path"]).parent.name
        assert float(row[row["labels"]]) > 0


def test_detect_prints_events_and_writes_labels_and_plots(capsys, model_folder, class_folders):
    clip = class_folders / "test" / "dog" / "dog9.wav"
    done = run(capsys, "detect", model_folder, clip, clip, "--audacity", "out", "--plot", "out")
    assert done.out.startswith("filename\tonset\toffset\tevent_label\tscore\n")
    assert [(row["filename"], row["event_label"]) for row in done.rows("\t")] == [
        (str(clip), "dog")
    ] * 2
    assert Path("out/dog9.txt").read_text() == "0.000\t2.000\tdog\n"
    assert {p.name for p in Path("out").iterdir()} == {"dog9.txt", "dog9.png"}


def test_embed_writes_numpy_and_kaldi_files(capsys, model_folder, detector, class_folders):
    shutil.copy(class_folders / "test" / "dog" / "dog9.wav", "my dog.wav")
    expected = detector.extractor(read_audio("my dog.wav", RATE)[None]).detach()
    for name in "a.npz", "a.ark":
        assert run(capsys, "embed", model_folder, "my dog.wav", "--out", name).failure is None
    assert np.load("a.npz")["paths"].tolist() == ["my dog.wav"]
    np.testing.assert_allclose(np.load("a.npz")["ivectors"], expected, atol=1e-5)
    header = b"my%20dog.wav \0BFV \4" + struct.pack("<i", 640)
    assert Path("a.ark").read_bytes() == header + np.load("a.npz")["ivectors"].tobytes()
    assert "already holds" in run(capsys, "embed", model_folder, "x.wav", "--out", "a.npz").failure


def test_evaluate_finds_a_mislabelled_clip(capsys, model_folder, class_folders):
    shutil.copytree(class_folders / "test", "test")
    Path("test/dog/dog9.wav").rename("test/bird/dog9.wav")
    done = run(capsys, "evaluate", model_folder, "test", "--out", "report")
    assert "average_precision" in done.out
    figures = {(row["label"], row["metric"]): row for row in read_csv(Path("report/metrics.csv"))}
    recall = figures["bird", "recall"]
    assert float(recall["low"]) < float(recall["value"]) == 0.75 < float(recall["high"])
    assert float(figures["music", "eer"]["value"]) == 0
    mistakes = {tuple(row.values())[:3] for row in read_csv(Path("report/mistakes.csv"))}
    assert mistakes == {
        ("test/bird/dog9.wav", *x) for x in [("bird", "miss"), ("dog", "false alarm")]
    }
    assert Path("report/det.png").stat().st_size > 5000
    assert (
        "already holds" in run(capsys, "evaluate", model_folder, "test", "--out", "report").failure
    )


def test_users_text_stays_text(capsys, data, tiny_yaml):
    odd = {"bird": "=1+1", "dog": "<b>[bold]$\\x{$", "music": "_čáp\there"}
    for old, new in odd.items():
        (data / old).rename(data / new)
    shutil.copy(data / "=1+1" / "bird0.wav", "=a\t$^$.wav")
    run(capsys, "train", data, "--out", "model", "--config", tiny_yaml, "--model.tracker", "null")
    (row,) = run(capsys, "tag", "model", "=a\t$^$.wav").rows()
    assert list(row) == ["path", "labels", odd["dog"], "'=1+1", odd["music"]]
    assert (row["path"], row["labels"]) == ("'=a\t$^$.wav", "'=1+1")
    (row,) = run(capsys, "detect", "model", "=a\t$^$.wav", "--plot", "plots").rows("\t")
    assert (row["filename"], row["event_label"]) == ("'=a\t$^$.wav", "'=1+1")
    assert odd["dog"] in run(capsys, "evaluate", "model", data, "--out", "report").out


PLUGINS = """
import torch
from torch import nn

class Backend(nn.Linear):
    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)

class Filters(nn.Module):
    def __init__(self, sample_rate, count):
        super().__init__()
        self.filters = nn.Conv1d(1, count, 64, 64)

    def forward(self, waveforms, lengths):
        return self.filters(waveforms[:, None]).mT.square().add(1e-4).log(), lengths // 64

def hinge(scores, targets, margin):
    return (margin - scores * (2 * targets - 1)).relu().mean()
"""


def test_a_users_backend_stream_and_loss_train_save_and_load(capsys, data, tiny_yaml, monkeypatch):
    Path("mine.py").write_text(PLUGINS)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    stream = "{features: mine.Filters, feature_args: {count: 4}, components: 4, rank: 4}"
    done = run(
        capsys,
        *("train", data, "--out", "model", "--config", tiny_yaml, "--backend", "mine.Backend"),
        *("--model.streams+", stream, "--training.loss", "mine.hinge"),
        *("--training.loss_args", "{margin: 1}"),
    )
    assert done.failure is None
    clip, features = data / "dog" / "dog0.wav", ["--features", "mine.Filters"]
    assert "--features" in run(capsys, "tag", "model", clip).failure
    assert "--backend" in run(capsys, "tag", "model", clip, *features).failure
    (row,) = run(capsys, "tag", "model", clip, *features, "--backend", "mine.Backend").rows()
    assert row["labels"] == "dog"
    assert ivtorch.load_extractor("model", ["mine.Filters"]).out_features == 24


def test_the_api_takes_a_class_that_cannot_be_imported(data, tiny):
    class Local(ivtorch.backends.MLP):
        pass

    trained = ivtorch.train(data, "model", tiny, backend=Local)
    loaded = ivtorch.load("model", backend=Local)
    assert list(ivtorch.tag(loaded, data / "dog")) == list(ivtorch.tag(trained, data / "dog"))


@pytest.fixture
def farm(class_folders):
    """A recording with a dog, a bird and music, of which the table misses the music."""
    samples = 0.002 * torch.randn(30 * RATE)
    for label, onset in ("dog", 3), ("bird", 13), ("music", 23):
        clip = read_audio(class_folders / "test" / label / f"{label}9.wav", RATE)
        samples[onset * RATE :][: len(clip)] += clip
    soundfile.write("farm.wav", samples, RATE)
    Path("farm.csv").write_text("path,onset,offset,label\nfarm.wav,3,5,dog\nfarm.wav,13,15,bird\n")


@pytest.mark.usefixtures("farm")
def test_detect_takes_thresholds_for_all_labels_or_for_one(capsys, model_folder):
    def labels(*thresholds):
        done = run(
            capsys, "detect", model_folder, "farm.wav", *(f"--threshold={x}" for x in thresholds)
        )
        return done.failure or [row["event_label"] for row in done.rows("\t")]

    assert labels("dog=99") == ["bird", "music"]
    assert labels("bird=1", 99) == ["bird"]
    assert "no label 'cat'" in labels("cat=1")
    assert "finite" in labels("nan")


@pytest.mark.usefixtures("farm")
def test_evaluate_scores_events_and_saves_thresholds_that_meet_an_aim(capsys, model_folder):
    aim = "--false-rate", 0, "--save-model", "strict"
    done = run(capsys, "evaluate", model_folder, "farm.csv", "--out", "report", *aim)
    assert "PSDS" in done.out
    found = {(x["label"], x["metric"]): x["value"] for x in read_csv(Path("report/events.csv"))}
    assert [found[label, "collar_f1"] for label in ("bird", "dog", "music")] == [
        "1.0",
        "1.0",
        "0.0",
    ]
    assert float(found["all", "false_events_an_hour"]) == 120
    sweep = [
        x["found_events"] for x in read_csv(Path("report/thresholds.csv")) if x["label"] == "all"
    ]
    assert float(sweep[0]) >= 3 > float(sweep[-1]) == 0
    assert Path("report/thresholds.png").stat().st_size > 5000
    assert "music" not in run(capsys, "detect", "strict", "farm.wav").out

    run(
        capsys,
        "evaluate",
        model_folder,
        "farm.csv",
        "--out",
        "b",
        "--precision",
        1,
        "--save-model",
        "exact",
    )
    rows = run(capsys, "detect", "exact", "farm.wav").rows("\t")
    assert [row["event_label"] for row in rows] == ["dog", "bird"]
    assert (
        "goes with"
        in run(capsys, "evaluate", model_folder, "farm.csv", "--out", "c", *aim[:2]).failure
    )


@pytest.mark.usefixtures("farm")
def test_evaluate_counts_the_false_events_in_background(capsys, model_folder):
    Path("site/_background").mkdir(parents=True)
    shutil.copy("farm.wav", "site/_background")
    for number, source in enumerate([["--background", "farm.wav"], ["site"]]):
        done = run(capsys, "evaluate", model_folder, *source, "--out", f"report{number}")
        assert done.out.split()[-3:] == ["all", "3", "360.000"]


def test_background_means_the_same_as_an_option_and_as_a_folder(capsys, data, tiny_yaml):
    Path("site").mkdir()
    soundfile.write("site/night.wav", 0.1 * torch.randn(40 * RATE), RATE)
    run(capsys, "train", data, "--config", tiny_yaml, "--background", "site", "--out", "a")
    Path("site").rename(data / "_background")
    done = run(capsys, "train", data, "--config", tiny_yaml, "--out", "b")
    assert "35 clips from 32 sources, 3 labels: multi-label" in done.err
    assert "collar_f1" in done.out
    assert ivtorch.load("a").validation["clips"] == ivtorch.load("b").validation["clips"]
    assert ivtorch.load("a").config == ivtorch.load("b").config


def test_a_users_frame_head_trains_saves_and_loads(capsys, data, tiny_yaml, monkeypatch):
    Path("mine.py").write_text(PLUGINS)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    Path("plain.yaml").write_text(
        tiny_yaml.read_text().replace("head_args: {hidden: 16, dilations: [1, 2]}", "block: 0.04")
    )
    options = "--config", "plain.yaml", "--out", "model", "--frame-head"
    assert (
        "each block and class" in run(capsys, "train", data, *options, "torch.nn.Identity").failure
    )
    assert run(capsys, "train", data, *options, "mine.Backend").failure is None
    assert "--frame-head" in run(capsys, "detect", "model", data / "dog").failure
    assert (
        run(capsys, "detect", "model", data / "dog", "--frame-head", "mine.Backend").failure is None
    )
    assert type(ivtorch.load("model", frame_head="mine.Backend").tracker.head).__name__ == "Backend"
