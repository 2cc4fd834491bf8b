"""NIST's tables, the simulations, and both MED recipes."""

import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from helpers import RATE, encode, read_csv, run, tone

from ivtorch.config import EMConfig, ModelConfig, StreamConfig
from ivtorch.experiments import standin
from ivtorch.experiments.baselines import PLDAConfig, PLDASystem
from ivtorch.experiments.baselines.calibration import Calibration
from ivtorch.experiments.med import list_corpus
from ivtorch.experiments.nist import Trial
from ivtorch.med_scoring import ScoredTrials, score_med
from ivtorch.metrics import Curve
from ivtorch.models import Extractor
from ivtorch.models.fitting import fit_extractor
from ivtorch.runtime.errors import InputError

CONFIGS = Path(__file__).parents[1] / "configs"
TABLES = {
    "ref": "TrialID,Targ\n01,y\n1,y\n02,n\n03,n\n",
    "trials": '"EventID","TrialID","ClipID"\n"NA","01","a"\nNA,1,b\nNA,02,c\nNA,03,d\n',
    "detections": "TrialID,Score\n03,1e-200\n02,0.7\n1,0.5\n01,0.9\n",
    "thresholds": "EventID,DetectionThreshold\nNA,0.5\n",
}


def score(capsys, folder, **changed):
    for name, text in (TABLES | changed).items():
        (folder / name).write_text(text)
    return run(capsys, "score-med", *(f"--{name}={folder / name}" for name in TABLES))


def test_score_med_prints_four_decimals(capsys, tmp_path):
    row = score(capsys, tmp_path).out.split()[-9:]
    assert row[:7] + row[8:] == ["NA", "2", "2", "1", "1", "0.5000", "0.5000", "0.5000"]
    assert float(row[7]) == pytest.approx(0.5 + 12.4875 / 2, abs=1e-4)


@pytest.mark.parametrize(
    ("table", "old", "new", "message"),
    [
        ("detections", "02,0.7\n", "", "no row for 1 trialids, such as ['02']"),
        ("detections", "02,0.7", "02,7", "line 3: score '7' is not 0 to 1"),
        ("detections", "02,0.7", "02,nan", "line 3: score 'nan'"),
        ("detections", "02,", "03,", "line 3: '03' is listed twice"),
        ("ref", "02,n", "02,maybe", "line 4: Targ 'maybe'"),
        ("thresholds", "NA", "E1", "such as ['NA']"),
    ],
)
def test_score_med_names_a_faulty_row(capsys, tmp_path, table, old, new, message):
    assert message in score(capsys, tmp_path, **{table: TABLES[table].replace(old, new)}).failure


def test_nists_own_example_gives_nists_answers(shared_data):
    names = "ref", "sys.index", "sys.detect", "sys.thresh"
    figures = score_med(*(shared_data / "med-scoring" / f"MTest.derivSys.{x}.csv" for x in names))
    assert {k: f"{x['ndc']:.4f} {x['min_ndc']:.4f}" for k, x in figures.items()} == {
        "Blue": "10.8187 0.9512",
        "Green": "10.8934 0.8679",
        "Purple": "11.9584 1.2548",
        "Red": "10.9780 0.9020",
    }


def test_evidence_points_at_the_stretch_that_scores():
    audio = {"a": torch.zeros(12 * RATE), "b": torch.zeros(RATE)}
    audio["a"][7 * RATE] = 1
    trials = [Trial("a.x", "a", "x"), Trial("a.y", "a", "y"), Trial("b.y", "b", "y")]
    scored = ScoredTrials(trials, torch.tensor([0.1, 0.9, 0.2]), {"x": 0.5, "y": 0.5})
    rows = list(scored.evidence(lambda xs: torch.tensor([[0, x.max()] for x in xs]), audio, RATE))
    assert [row[0] for row in rows[1:]] == ["a.y"] * 3
    assert rows[1][4:] == [6, 9, 1]


def test_a_corpus_is_read_as_it_was_shipped(tmp_path):
    tables = {
        "doc/EVENTS_20110615_JudgementMD.csv": '"ClipID","EventID","INSTANCE_TYPE","SYNOPSIS"\n'
        '"000069","E001","positive","a man, ""Al"", jumps"\n"000070","E001","near_miss",""\n',
        "doc/DEVT_20110615_JudgementMD.csv": "ClipID,EventID,INSTANCE_TYPE\n"
        "69,NULL,NULL\n7,E001,positive",
        "doc/DEVT_20110615_TrialIndex.csv": "TrialID,ClipID,EventID\n"
        "69.E001,69,E001\n7.E001,7,E001",
        "doc/DEVT_20110615_ClipMD.csv": "ClipID,MEDIA_FILE\n7,other.mp4",
        "disk1/video/HVC000069.mp4": "",
        "disk2/OTHER.MP4": "",
    }
    for name, text in tables.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    corpus = list_corpus(tmp_path)
    assert (corpus.training, corpus.targets) == (
        {"000069": {"E001"}, "000070": set()},
        [False, True],
    )
    assert [corpus.media[clip].parent.name for clip in ("000069", "7")] == ["video", "disk2"]
    shutil.copy(tmp_path / "doc/DEVT_20110615_TrialIndex.csv", tmp_path / "TEST_TrialIndex.csv")
    with pytest.raises(InputError, match="choose one with --trials"):
        list_corpus(tmp_path)


def test_the_simulations_keep_sources_apart(bank, tmp_path, monkeypatch):
    videos = {}
    monkeypatch.setattr(
        standin, "_write_videos", lambda some, _: videos.update(some) or [""] * len(some)
    )

    def sources(paths):
        return {part.sound.source for p in paths for part in (videos[p].noise, *videos[p].events)}

    design = standin.VideoDesign(test_background=300, setting_db=0)
    standin.write_video_corpus(tmp_path, standin.plan_videos(bank, design, seed=0))
    corpus = list_corpus(tmp_path)
    files = {clip: tmp_path / "video" / path.name for clip, path in corpus.media.items()}
    tested = sources({files[trial.clip] for trial in corpus.trials})
    assert len(tested) > 30
    assert not tested & sources(files[clip] for clip in corpus.training)

    rows = read_csv(standin.write_segment_corpus(tmp_path, bank, bank.labels, 1021, seed=0))
    assert len(rows) == 1021
    assert [sum(x in row["labels"] for row in rows) for x in bank.labels] == [
        474,
        264,
        278,
        114,
        209,
        38,
    ]
    folds = [
        sources({tmp_path / r["path"] for r in rows if r["group"] == f"sources {n}"})
        for n in range(5)
    ]
    assert sum(map(len, folds)) == len(set().union(*folds))


def test_a_setting_lies_under_a_whole_video_and_changes_nothing_else(bank):
    design = standin.VideoDesign(training_positives=5, training_background=0, test_background=100)
    plain, amid = (
        standin.plan_videos(bank, replace(design, setting_db=x), seed=0) for x in (None, 3)
    )
    heard = defaultdict(set)
    for before, after in zip(plain.training + plain.test, amid.training + amid.test, strict=True):
        count = len(before.audio.events)
        sounds, ambience = after.audio.events[:count], after.audio.events[count:]
        assert (after.clip, after.event) == (before.clip, before.event)
        assert after.audio.noise == before.audio.noise
        power = sum(x.length * 10 ** (x.gain_db / 10) for x in ambience) / after.audio.noise.length
        assert power == pytest.approx(10**0.3)
        for old, new in zip(before.audio.events, sounds, strict=True):
            assert replace(new, gain_db=old.gain_db) == old
            assert 10 ** (new.gain_db / 10) / (1 + power) == pytest.approx(10 ** (old.gain_db / 10))
        heard[after.event].add(frozenset(x.sound.label for x in ambience))
    background = heard.pop("NULL")
    assert [len(settings) for settings in heard.values()] == [1] * len(amid.events)
    own = set().union(*heard.values())
    assert len(own) == len(amid.events)
    assert own < background


def test_settings_tell_a_working_system_from_a_broken_one(bank):
    def miss_rates(setting_db):
        """Of ivector-plda, and of one that is trained on shuffled labels. Chance is 0.96."""
        design = standin.VideoDesign(7, 15, 0, 10, 30, 5, 6, setting_db)
        plan = standin.plan_videos(bank, design, seed=1)
        training, test = plan.clips(plan.training), plan.clips(plan.test)
        streams = [StreamConfig(components=16, rank=24)]
        extractor = Extractor(ModelConfig(RATE, streams, occupancy=False, window=None)).eval()
        fit_extractor(extractor, training.waveforms, EMConfig(4, 2, 20_000))
        for targets in (training.targets, training.targets[torch.randperm(len(training))]):
            system = PLDASystem(extractor, PLDAConfig([0.3]))
            scores = system.fit(replace(training, targets=targets)).score_each(test.waveforms)
            scores = Calibration().fit(scores[..., None], test.targets)(scores[..., None])
            yield float(Curve.of(scores.flatten(), test.targets.flatten()).miss_rate_at(0.04))

    # A tiny model on videos of five seconds needs a louder setting than the recipe's.
    working, broken = miss_rates(10)
    assert working < 0.65
    assert broken > 0.8
    assert next(miss_rates(None)) > working + 0.2


def test_the_second_config_takes_the_settings_away(recipe, capsys):
    def level(*options):
        with pytest.raises(SystemExit):
            recipe("med_videos.py", *options, "--print_config")
        return yaml.safe_load(capsys.readouterr().out)["simulation"]["setting_db"]

    assert level() is not None
    assert level("--config", CONFIGS / "med_videos_paper_size.yaml") == level()
    assert level("--config", CONFIGS / "med_videos_no_settings.yaml") is None


@pytest.mark.parametrize("level", ["61", "-.inf", ".nan"])
def test_med_videos_refuses_an_impossible_setting(recipe, capsys, level):
    with pytest.raises(SystemExit) as refusal:
        recipe("med_videos.py", f"--simulation.setting_db={level}")
    assert "setting_db must be -60 to 60" in f"{refusal.value}{capsys.readouterr().err}"
    assert not Path("out").exists()


def test_med_videos_simulates_a_corpus_and_then_reads_it_with_a_mute_video(recipe, monkeypatch):
    # Tiny models need an easier corpus than the real simulation.
    for name, value in {"_ON_THEME": 1, "_SECONDS_A_SOUND": 1, "_SNR_DB": (10, 15)}.items():
        monkeypatch.setattr(standin, name, value)
    sizes = "{events: 2, training_positives: 20, training_background: 10, test_background: 30,"
    sizes += " shortest: 6, longest: 9}"
    options = ["--paper.model.streams", "[{components: 16, rank: 12, feature_args: {warp: 3}}]"]
    rows = recipe("med_videos.py", "--simulation", sizes, "--forest.frames", 8000, *options)
    errors = {
        r["system"]: float(r["value"])
        for r in rows
        if (r["condition"], r["metric"]) == ("pooled", "eer")
    }
    assert list(errors) == ["gmm-ubm", "forest", "ivector-plda", "fusion", "multistream"]
    assert max(errors.values()) < 0.42
    assert {row["condition"] for row in rows} == {"E001", "E002", "pooled"}
    assert "SIMULATION" in Path("out/config.yaml").read_text()
    assert len(list(Path("out").glob("*.png"))) == 8
    evidence = read_csv(Path("out/multistream.evidence.csv"))
    assert evidence
    assert all(0 <= float(row["start"]) < float(row["end"]) < 9.2 for row in evidence)

    mute = read_csv(Path("out/corpus/SIMULATION_TrialIndex.csv"))[0]["ClipID"]
    encode(Path(f"out/corpus/video/HVC{mute}.mp4"), tone(), RATE, video="mpeg4")
    rows = recipe("med_videos.py", "--corpus", "out/corpus", "--systems", "[gmm-ubm]", out="again")
    assert "SIMULATION" in Path("again/config.yaml").read_text()
    (unusable,) = read_csv(Path("again/unusable.csv"))
    assert (unusable["ClipID"], unusable["cause"][-18:]) == (mute, "has no audio track")
    detections = read_csv(Path("again/gmm-ubm.detection.csv"))
    assert [r["TrialID"] for r in detections if float(r["Score"]) == 0] == [
        f"{mute}.E001",
        f"{mute}.E002",
    ]
    tables = [f"out/corpus/SIMULATION_{x}.csv" for x in ("Ref", "TrialIndex")]
    figures = score_med(*tables, "again/gmm-ubm.detection.csv", "again/gmm-ubm.threshold.csv")
    (cost,) = (r["value"] for r in rows if (r["condition"], r["metric"]) == ("E001", "ndc"))
    assert figures["E001"]["ndc"] == pytest.approx(float(cost), abs=1e-5)


def test_med_segments_simulates_then_cuts_a_sheet_and_reads_it_back(recipe):
    rows = recipe("med_segments.py", "--segments", 62, "--systems", "[svm-linear]")
    assert {row["condition"] for row in rows} == {*(f"fold{n}" for n in range(1, 6)), "mean"}
    table = read_csv(Path("out/table1.csv"))
    assert list(table[0]) == [
        "label",
        "recall svm-linear",
        "precision svm-linear",
        "f1 svm-linear",
        "positive",
    ]
    assert len(table) == 6

    recipe("med_segments.py", "--cut", "out/corpus/video", out="sheet", results=False)
    sheet = Path("sheet/segments.csv")
    header, *lines = sheet.read_text().splitlines()
    assert (header, len(lines)) == ("path,start,end,labels", 62)
    with pytest.raises(SystemExit, match="no segment has a label yet"):
        recipe("med_segments.py", "--manifest", sheet, out="filled")
    truth = [row["labels"] for row in read_csv(Path("out/corpus/segments.csv"))]
    sheet.write_text("\n".join([header, *map(str.__add__, lines, truth)]))
    recipe("med_segments.py", "--manifest", sheet, "--systems", "[svm-linear]", out="filled")
    assert [r["positive"] for r in read_csv(Path("filled/table1.csv"))] == [
        r["positive"] for r in table
    ]
