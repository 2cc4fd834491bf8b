"""Trial lists, their figures, and speaker verification, on synthetic voices."""

import math
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, read_csv, run
from scipy.interpolate import interp1d
from scipy.optimize import brentq
from scipy.stats import multivariate_normal
from sklearn.metrics import roc_curve

import ivtorch
from ivtorch.backends import speakers as backend
from ivtorch.config import EMConfig, ModelConfig, StreamConfig
from ivtorch.data.trials import Trial, list_trials, trial_speakers
from ivtorch.experiments.speakers import SpeakersConfig, SpeakerTest
from ivtorch.functional.verification import verification_metrics
from ivtorch.inference.trial_scores import TrialScores
from ivtorch.inference.verification import verify
from ivtorch.models import Extractor
from ivtorch.models.fitting import fit_extractor
from ivtorch.report.vectors import write_vectors
from ivtorch.runtime.errors import InputError

EXPECTED = [Trial("a/1.wav", "a/2.wav", True), Trial("a/1.wav", "b/1.wav", False)]


def all_pairs(speakers):
    return [Trial(a, b, speakers[a] == speakers[b]) for a, b in combinations(speakers, 2)]


@pytest.mark.parametrize(
    "text",
    [
        "1 a/1.wav a/2.wav\n0 a/1.wav b/1.wav\n",
        "a/1.wav a/2.wav target\na/1.wav b/1.wav nontarget",
        "\ufeff# dev\r\n\r\n a/1.wav \t a/2.wav  Target \r\na/1.wav b/1.wav non-target\r\n\r\n",
        "a/1.wav\ta/2.wav\ttgt\na/1.wav\tb/1.wav\timp\n",
        "a/1.wav a/2.wav 1.00e+00\na/1.wav b/1.wav 0\n",
        '"1.0","a/1.wav","a/2.wav",\n"0.0","a/1.wav","b/1.wav",\n,,,\n',
        "My trials\nTest;Label;Enroll\na/2.wav;TRUE;a/1.wav\nb/1.wav;FALSE;a/1.wav\n",
        "modelid segmentid side targettype\na/1.wav a/2.wav a target\na/1.wav b/1.wav a nontarget",
    ],
)
def test_trial_lists_read_alike_however_they_are_saved(text, tmp_path):
    (tmp_path / "trials").write_bytes(text.encode())
    assert list_trials(tmp_path / "trials") == EXPECTED


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1\tmy a.wav\tb, c.wav\n", ("my a.wav", "b, c.wav", True)),
        ('0 "my a.wav" b,c.wav\n', ("my a.wav", "b,c.wav", False)),
        ("1 0 nontarget\n", ("1", "0", False)),
        ("a.wav b.wav\n", ("a.wav", "b.wav", None)),
    ],
)
def test_odd_names_and_lists_without_answers(text, expected, tmp_path):
    (tmp_path / "trials").write_text(text)
    assert list_trials(tmp_path / "trials") == [expected]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"\n# nothing\n", "has no trials"),
        (b"1 a b\n0 a c\n1 a\n", "line 3.*not a trial"),
        (b"1 a b\n0 my a c\n", "line 2.*quotes"),
        (b"a b target\na c maybe\n", "line 2: 'maybe'"),
        (b"#REF! a b\n0 a c\n", "line 1: '#REF!'"),
        (b"a b 0.73\n", "line 1: '0.73'"),
        (b"1 a b\n0 a b\n", "line 2.*line 1 the opposite"),
        (b"1 5 0\n0 7 1\n", "first cell or the last"),
        ("1 a b\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_faulty_trial_list_is_refused_with_its_line(contents, message, tmp_path):
    (tmp_path / "trials").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        list_trials(tmp_path / "trials")


@pytest.mark.parametrize("p_target", [0.01, 0.5, 0.9])
@pytest.mark.parametrize("decimals", [0, 6])
def test_eer_and_min_dcf_match_their_definitions(p_target, decimals):
    targets, weights = torch.rand(600) < 0.2, torch.rand(600).double()
    scores = (torch.randn(600).double() + 2 * targets).round(decimals=decimals)
    found = verification_metrics(scores, targets, p_target, weights)
    false_alarms, hits, _ = roc_curve(targets, scores, sample_weight=weights)
    eer = brentq(lambda x: 1 - x - interp1d(false_alarms, hits)(x), 0, 1)
    assert found["eer"] == pytest.approx(eer, abs=1e-9)
    costs = [
        p_target * np.average(scores[targets] < x, weights=weights[targets])
        + (1 - p_target) * np.average(scores[~targets] >= x, weights=weights[~targets])
        for x in [*scores, math.inf]
    ]
    assert found["min_dcf"] == pytest.approx(min(costs) / min(p_target, 1 - p_target))


def test_intervals_follow_the_speakers_and_not_the_number_of_trials():
    speakers = {f"{n}-{take}": n for n in range(12) for take in range(3)}
    trials = all_pairs(speakers)
    named = zip(trials, trial_speakers(trials), strict=True)
    found = {(speakers[trial[side]], names[side]) for trial, names in named for side in (0, 1)}
    assert len(found) == len({name for _, name in found}) == 12
    # All misses are those of two speakers.
    lifts = torch.tensor([8.0 * (t.target and speakers[t.enrol] > 1) for t in trials])
    scored = TrialScores(trials, torch.randn(len(trials)) + lifts)
    eer, low, high = scored.intervals()["eer"]
    assert low < eer / 2 < 1.5 * eer < high
    repeated = TrialScores(trials * 2, scored.scores.repeat(2)).intervals()["eer"]
    assert repeated == pytest.approx((eer, low, high))


@pytest.fixture
def vectors():
    """Of 30 training speakers and 6 others, who differ in 4 dimensions and vary most in 4 more."""
    centres = torch.randn(36, 8) * torch.tensor([1.0] * 4 + [0.1] * 4) + 3
    speakers = {f"s{n}-{take}": f"s{n}" for n in range(36) for take in range(5)}
    spread = torch.tensor([0.1] * 4 + [1.5] * 4)
    named = [(k, centres[int(x[1:])] + spread * torch.randn(8)) for k, x in speakers.items()]
    tried = dict(named[150:])
    return dict(named[:150]), tried, speakers, all_pairs({k: speakers[k] for k in tried})


def test_plda_scores_are_the_ratio_of_two_gaussians(vectors, monkeypatch):
    monkeypatch.setattr(backend, "_AT_ONCE", 50)
    train, tried, speakers, trials = vectors
    trials = trials[::-1]
    found = verify(None, trials, tried, train=train, speakers=speakers, shrinkage=1e-9)
    mean = np.mean([x.numpy() for x in train.values()], 0, np.float64)
    unit = {
        k: (x.numpy() - mean) / np.linalg.norm(x.numpy() - mean) for k, x in (train | tried).items()
    }
    rows = np.array([unit[k] for k in train]).reshape(30, 5, 8)
    between, total = (np.cov(x.T, bias=True) for x in (rows.mean(1), rows.reshape(-1, 8)))
    pairs = np.array([[unit[a], unit[b]] for a, b, _ in trials]) - rows.mean((0, 1))
    together = multivariate_normal(cov=np.block([[total, between], [between, total]]))
    expected = together.logpdf(pairs.reshape(-1, 16))
    expected -= multivariate_normal(cov=total).logpdf(pairs).sum(1)
    assert found.scores.numpy() == pytest.approx(expected, rel=1e-3, abs=1e-2)
    assert found.eer < verify(None, trials, tried, train=train, scoring="cosine").eer / 2


@pytest.mark.parametrize("top", [10, 1000])
def test_as_norm_matches_its_formula(vectors, top):
    cohort, tried, _, trials = vectors
    rows = np.array([x.numpy() for x in cohort.values()], np.float64)

    def unit(x):
        return (x - rows.mean(0)) / np.linalg.norm(x - rows.mean(0), axis=-1, keepdims=True)

    expected = []
    for trial in trials:
        sides = [unit(tried[name].numpy()) for name in trial[:2]]
        nearest = [np.sort(unit(rows) @ x)[-top:] for x in sides]
        expected.append(np.mean([(sides[0] @ sides[1] - x.mean()) / x.std() for x in nearest]))
    found = verify(None, trials, tried, cohort=cohort, top=top)
    assert found.scores.numpy() == pytest.approx(expected, abs=1e-3)


def test_files_of_vectors_and_of_scores(vectors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, tried, speakers, trials = vectors
    write_vectors({f"my audio/{k}.flac": x for k, x in tried.items()}, "test.ark")
    write_vectors(train, "train.npz")
    Path("utt2spk").write_text("".join(f"{k} {x}\n" for k, x in speakers.items()))
    found = verify(None, trials, "test.ark", "scores", train="train.npz", speakers="utt2spk")
    assert found.scores.equal(verify(None, trials, tried, train=train, speakers=speakers).scores)
    lines = [line.split() for line in Path("scores").read_text().splitlines()]
    assert [tuple(x[:2]) for x in lines] == [trial[:2] for trial in trials]
    assert torch.tensor([float(x[2]) for x in lines]).equal(found.scores)
    found.write("scores.csv")
    assert [row["target"] == "1" for row in read_csv(Path("scores.csv"))] == found.targets.tolist()
    with pytest.raises(InputError, match="already holds"):
        verify(None, trials, tried, "scores")


def test_a_speaker_is_enrolled_from_the_recordings_that_are_not_tested(vectors):
    _, tried, speakers, _ = vectors
    found = verify(None, [("s30", "s30-0"), ("s30", "s31-0")], tried, speakers=speakers)
    model = sum(tried[f"s30-{take}"] for take in range(1, 5))
    expected = [torch.cosine_similarity(model, tried[name], 0) for name in ("s30-0", "s31-0")]
    assert found.scores.tolist() == pytest.approx(list(map(float, expected)))
    assert math.isnan(found.eer)
    assert math.isnan(found.min_dcf)


def test_mistakes_are_named(vectors, capsys):
    train, tried, speakers, trials = vectors
    twins = {f"{folder}/{k}": x for k, x in tried.items() for folder in "ab"}
    for audio, options, message in [
        (train, {}, "30 of the 30 names"),
        (dict.fromkeys(tried, torch.zeros(8)), {}, "fitted first"),
        (twins, {}, "may mean"),
        ("folder", {}, "audio needs a model"),
        (tried | {"x": torch.ones(3)}, {}, "one length"),
        (tried | {"x": torch.full((8,), math.nan)}, {}, "NaN"),
        (tried, {"scoring": "plda"}, "needs training data"),
        (tried, {"scoring": "lda"}, "cosine or plda"),
        (tried, {"train": train}, "give speakers"),
        (tried, {"train": train, "speakers": {k: k for k in train}}, "more than one vector"),
        (tried, {"train": train, "speakers": dict.fromkeys(train, "a")}, "two speakers"),
        (tried, {"cohort": {"x": torch.ones(3), "y": torch.ones(3)}}, "vectors of 3 values"),
        (tried, {"cohort": {"x": torch.ones(8)}}, "at least 2"),
        (tried, {"p_target": 1}, "p_target"),
    ]:
        with pytest.raises(InputError, match=message):
            verify(None, trials, audio, **options)
    verify(None, trials, tried, train=train | tried, speakers=speakers)
    assert "30 recordings are both in train and in the trials" in capsys.readouterr().err


def voice(speaker, seconds, rng):
    """Noise with a colour of the speaker's own."""
    gains = np.exp(0.5 * np.random.default_rng(speaker).normal(size=12))
    spectrum = np.fft.rfft(rng.normal(size=seconds * RATE))
    places = 11 * np.linspace(0, 1, len(spectrum)) ** 0.5
    return np.fft.irfft(spectrum * np.interp(places, range(12), gains)) / 30


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """One recording each of 12 training speakers, and three each of 4 others."""
    folder, rng = tmp_path_factory.mktemp("voices"), np.random.default_rng(0)
    tried = {f"test/s{n}/{take}.wav": n for n in range(12, 16) for take in range(3)}
    for name, speaker in ({f"train/s{n:02}/0.wav": n for n in range(12)} | tried).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / name, voice(speaker, 3 if name in tried else 8, rng), RATE)
    (folder / "trials.txt").write_text("".join(f"{x:d} {a} {b}\n" for a, b, x in all_pairs(tried)))
    return folder


def test_audio_gives_the_same_scores_in_every_form(corpus, tmp_path, capsys):
    stream = StreamConfig(feature_args={"deltas": 0}, components=4, rank=8)
    extractor = Extractor(ModelConfig(streams=[stream], window=None))
    sounds = {
        str(x.relative_to(corpus)): torch.from_numpy(soundfile.read(x, dtype="float32")[0])
        for x in sorted(corpus.glob("*/*/*.wav"))
    }
    fit_extractor(extractor, [x for k, x in sounds.items() if "train" in k], EMConfig(4, 2))
    listed, train = corpus / "trials.txt", corpus / "train"
    found = verify(extractor, listed, train=train, cohort=train)
    assert found.eer < 0.1
    assert "cut into 3 s" in capsys.readouterr().err

    for part in "train", "test":
        (tmp_path / part).mkdir()
        own = {k.replace("/", "-"): k for k in sounds if k.startswith(part)}
        (tmp_path / part / "wav.scp").write_text(
            "".join(f"{k} {corpus / x}\n" for k, x in own.items())
        )
        (tmp_path / part / "utt2spk").write_text("".join(f"{k} {k.split('-')[1]}\n" for k in own))
    by_id = [(a.replace("/", "-"), b.replace("/", "-"), x) for a, b, x in found.trials]
    kaldi = verify(extractor, by_id, tmp_path / "test", train=tmp_path / "train", cohort=train)
    torch.testing.assert_close(kaldi.scores, found.scores, atol=1e-3, rtol=1e-3)
    assert verify(extractor, [("s12", "test-s12-0.wav")], tmp_path / "test").scores > 0.5

    vectors = ivtorch.embed(extractor, corpus / "test")
    expected = verify(None, listed, vectors).scores
    for audio in None, corpus / "test", sounds:
        scores = verify(extractor, listed, audio, sample_rate=RATE).scores
        torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="12 of the 12 names in the trials are not files"):
        verify(extractor, by_id, root=str(corpus))


def test_held_out_trials_use_other_training_speakers_and_no_test_audio(corpus, tmp_path):
    (tmp_path / "train").symlink_to(corpus / "train")
    test = SpeakerTest.read(SpeakersConfig(data=tmp_path, held_out=True))
    assert len(set(test.speakers)) == 8
    assert [trial.target for trial in test.trials].count(True) == 4 * 2
    heard = torch.cat(test.pieces).view(8, -1)[:, :100]
    assert not any((heard == x[:100]).all(1).any() for x in test.recordings.values())
    assert {len(x) for x in test.conditions["2s"]} == {2 * RATE}


def test_the_recipe_measures_every_system_in_both_conditions(recipe, corpus):
    small = "[{components: 4, rank: 8}]"
    options = [f"--{name}.model.streams={small}" for name in ("paper", "gmm", "multistream")]
    rows = recipe("speakers.py", "--data", corpus, "--gmm_top", 5, *options)
    figures = {(x["system"], x["condition"], x["metric"]): float(x["value"]) for x in rows}
    for system in "gmm-ubm", "ivector-cosine", "ivector-plda", "multistream":
        for condition in "whole", "2s":
            assert figures[system, condition, "eer"] < 0.15
            ends = [figures[system, condition, f"min_dcf{x}"] for x in ("_low", "_high")]
            assert 0 <= ends[0] <= ends[1] <= 1
    assert {x.name for x in Path("out").glob("*.png")} == {"det_whole.png", "det_2s.png"}
    with pytest.raises(SystemExit, match="no system 'hmm'"):
        recipe("speakers.py", "--data", corpus, "--systems", "[hmm]")


@pytest.mark.usefixtures("few_steps")
def test_the_guides_examples_run(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "train", "test", "trials.txt":
        Path(name).symlink_to(corpus / name)
    guide = (Path(__file__).parents[1] / "docs" / "speakers.md").read_text(encoding="utf-8")
    for code in re.findall(r"^```python\n(.*?)^```", guide, re.DOTALL | re.MULTILINE):
        exec(code, {})
    for command in re.findall("^ivtorch (.*)", guide, re.MULTILINE):
        assert not (outcome := run(capsys, *command.split())).failure
    assert "66 trials" in outcome.out
    scores = Path("scores.txt").read_text()
    assert len(scores.splitlines()) == 66
    assert Path("trials.scores").read_text() == scores
    Path("open.txt").write_text(scores.splitlines()[0].rpartition(" ")[0])
    printed = run(capsys, "verify", "open.txt", "--model", "voices", "--train", "train").out
    assert float(printed.split()[2]) == pytest.approx(float(scores.split()[2]), abs=1e-2)
