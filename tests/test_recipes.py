from itertools import product
from pathlib import Path

import openpyxl
import pytest
import soundfile
from helpers import RATE

from ivtorch.data.audio import resample
from ivtorch.experiments import systems as systems_module
from ivtorch.experiments.coughs import CoughsConfig, CoughTest
from ivtorch.experiments.soundscape_test import SoundscapesConfig, SoundscapeTest
from ivtorch.training.tracking import TrackerTraining
from ivtorch.workspace import Workspace

ROOT = Path(__file__).parents[1]
SYSTEMS = ["hmm", "svm-linear", "svm-gaussian", "mfom", "mfom-end-to-end", "multistream"]


@pytest.fixture
def esc50(bank, tmp_path):
    """A stand-in with ESC-50's layout."""
    folder, rows = tmp_path / "esc", ["filename,fold,target,category,esc10,src_file,take"]
    (folder / "audio").mkdir(parents=True)
    (folder / "meta").mkdir()
    for n, sound in enumerate([*bank.events[:36], *bank.noises[4:12]]):
        soundfile.write(folder / "audio" / f"{n}.wav", sound.waveform[: 2 * RATE], RATE, "FLOAT")
        rows.append(f"{n}.wav,{n % 2 + 1},0,{sound.label},False,{n},A")
    (folder / "meta" / "esc50.csv").write_text("\n".join(rows))
    return folder


def test_mixed_snr_runs_offline_and_repeats_from_its_own_config(recipe, capsys):
    rows = recipe("mixed_snr.py", "--segments", 60, "--snrs", "[10]", "--seed", 3)
    assert "SYNTHETIC" in capsys.readouterr().out
    assert list(rows[0]) == ["system", "condition", "label", "metric", "value"]
    assert [r["system"] for r in rows if r["metric"] == "macro_f1"] == SYSTEMS
    assert {r["metric"] for r in rows if r["system"] == "multistream"} == {
        *("precision", "recall", "f1", "macro_f1", "macro_pr_f1", "micro_f1"),
        *("segment_f1", "event_f1"),
    }
    assert all(r["condition"] == "10dB" and 0 <= float(r["value"]) <= 1 for r in rows)
    assert len(list(Path("out").glob("figure*.png"))) == 2
    again = recipe("mixed_snr.py", "--config=out/config.yaml", "--systems=[mfom]", out="again")
    assert again == [row for row in rows if row["system"] == "mfom"]
    with pytest.raises(SystemExit, match="already holds"):
        recipe("mixed_snr.py")


def test_mixed_snr_takes_aurora_noises_and_another_backend(recipe, bank, class_folders):
    Path("noises").mkdir()
    for sound in bank.noises[::4]:
        samples = resample(sound.waveform / sound.waveform.abs().max(), RATE, 8000) * 9000
        samples.numpy().astype(">i2").tofile(f"noises/{sound.label}.raw")
    rows = recipe(
        "mixed_snr.py",
        *("--config", ROOT / "configs" / "mixed_snr_findsounds_aurora.yaml"),
        *("--events", class_folders / "train", "--noise", "noises", "--segments", 60),
        *("--systems", "[mfom]", "--backend", "ivtorch.backends.Cosine"),
    )
    assert {row["label"] for row in rows} == {"bird", "dog", "music", "all"}
    assert {row["condition"] for row in rows} == {"10dB", "5dB", "0dB"}
    assert "8000 Hz" in Path("out/config.yaml").read_text()


def test_mixed_snr_takes_its_sounds_from_esc50(recipe, esc50):
    rows = recipe(
        "mixed_snr.py",
        *("--config", ROOT / "configs" / "mixed_snr_esc50.yaml", "--esc50.folder", esc50),
        *("--esc50.events", "[dog, bird]", "--esc50.noises", "[rain, engine]"),
        *("--segments", 40, "--systems", "[svm-linear]", "--snrs", "[5]"),
    )
    assert {row["label"] for row in rows} == {"bird", "dog", "all"}


def test_esc50_reports_each_fold_and_their_mean(recipe, esc50):
    rows = recipe("esc50.py", "--data", esc50)
    for system in "svm-gaussian", "multistream":
        values = {row["condition"]: float(row["value"]) for row in rows if row["system"] == system}
        assert values["mean"] == pytest.approx((values["fold1"] + values["fold2"]) / 2, abs=1e-5)
        assert values["mean"] > 0.5
        assert Path(f"out/confusion_{system}.png").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sead", "1"], "sead"),
        (["--systems", "[svm]"], "svm"),
        (["--events", "."], "both --events and --noise"),
        (["--events", "absent", "--noise", "."], "absent: no such folder"),
    ],
)
def test_mistakes_end_with_one_message(recipe, options, message):
    with pytest.raises(SystemExit, match=message):
        recipe("mixed_snr.py", *options)
    assert not Path("out").exists()


def test_soundscapes_runs_on_esc50_and_on_folders(recipe, esc50, class_folders, bank, monkeypatch):
    monkeypatch.setattr("ivtorch.experiments.soundscape_test._PAIRS", 2)
    monkeypatch.setattr("ivtorch.experiments.soundscape_test._SUSTAINED", 1)
    rows = recipe(
        "soundscapes.py",
        *("--esc50.folder", esc50, "--esc50.events", "[dog, bird]", "--esc50.noises", "[engine]"),
        *("--esc50.ambiences", "[rain]", "--esc50.ambience_folds", "[1]"),
    )
    summaries = {(row["condition"], row["metric"]) for row in rows if row["label"] == "all"}
    metrics = ["collar_f1", "overlap_f1", "psds", "false_events_an_hour", "sustained_seconds"]
    assert summaries >= set(product(["clips", "background"], metrics))
    assert Path("out/worst_multistream_clips.png").exists()

    for sound in bank.noises[::2]:
        Path("noise", sound.label).mkdir(parents=True, exist_ok=True)
        soundfile.write(f"noise/{sound.label}/{sound.source}.wav", sound.waveform, RATE, "FLOAT")
    test = SoundscapeTest(SoundscapesConfig(events=class_folders / "train", noise=Path("noise")))
    heard = test.conditions["background"].groups
    kinds = {recording.name for recording in test.recordings}
    assert len(kinds) == 2
    assert sum("synthetic" in source for source in heard) == 6
    assert not any(kind in source for kind in kinds for source in heard)


def test_coughs_reads_its_tables_and_the_published_layout_alike(recipe, bank):
    Path("tables").mkdir()
    Path("published/Data").mkdir(parents=True)
    (sheet := openpyxl.Workbook()).active.append(["File", "Cough", "Set"])
    tables = {side: ["filename\tonset\toffset\tevent_label"] for side in ("train", "test")}
    for n in range(12):
        side, samples = "test" if n >= 9 else "train", 0.01 * bank.noises[n].waveform[: 6 * RATE]
        if n % 3:
            samples[2 * RATE :][:RATE] += 0.1 * bank.events[24 + n].waveform[:RATE]
            Path(f"published/Data/id-{n}.txt").write_text("2.000000\t3.000000\t\n")
        soundfile.write(f"published/Data/id-{n}.wav", samples, RATE)
        sheet.active.append([f"id-{n}", int(n % 3 > 0), side.title()])
        tables[side].append(
            f"../published/Data/id-{n}.wav\t" + ("2\t3\tcough" if n % 3 else "\t\t")
        )
    sheet.save("published/Datasheet.xlsx")
    for side, rows in tables.items():
        Path(f"tables/{side}_events.tsv").write_text("\n".join(rows))

    rows = recipe("coughs.py", "--data", "published")
    assert {row["condition"] for row in rows if row["metric"] == "frame_f1"} == {"timed", "clips"}
    one, other = (
        CoughTest(CoughsConfig(data=Path(x)), Workspace()) for x in ("tables", "published")
    )
    assert [x.events for x in one.recordings] == [x.events for x in other.recordings]
    assert [len(x.events) for x in one.recordings] == [0, 1, 1]
    assert one.conditions["timed"].events == other.conditions["timed"].events
    assert other.conditions["clips"].events == [None] * 9


def test_a_recipe_compares_several_parts_on_one_extractor_and_tracker(recipe, monkeypatch):
    calls = []

    def counted(name, function):
        return lambda *arguments: calls.append(name) or function(*arguments)

    monkeypatch.setattr(TrackerTraining, "start", counted("tracker", TrackerTraining.start))
    monkeypatch.setattr(
        systems_module, "fit_extractor", counted("EM", systems_module.fit_extractor)
    )
    rows = recipe(
        *("mixed_snr.py", "--segments", 60, "--snrs", "[10]", "--systems", "[]"),
        *("--backend", "ivtorch.backends.Cosine", "--backend", "ivtorch.backends.MLP"),
        *("--losses", "[ivtorch.losses.DetectionCost]"),
        *("--variants", "{narrow: {head_args: {hidden: 4}}}"),
    )
    systems = [row["system"] for row in rows if row["metric"] == "macro_f1"]
    assert systems == ["narrow", "Cosine", "MLP", "DetectionCost"]
    # One extractor, and a tracker for the back-ends, for the loss and for the frame head.
    assert calls == ["EM", "tracker", "tracker", "tracker"]
