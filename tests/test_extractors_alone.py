"""Extractors without labels, and scikit-learn's estimators."""

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, run, tiny_config
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import ivtorch
from ivtorch.data.audio import read_audio


@pytest.fixture(scope="module")
def files(class_folders):
    return sorted(class_folders.glob("train/*/*.wav"))


@pytest.fixture(scope="module")
def saved(class_folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extractor") / "model"
    ivtorch.fit_extractor(class_folders / "train", folder, tiny_config())
    return folder


def test_the_command_saves_what_the_function_fits(saved, files, tiny_yaml, tmp_path, capsys):
    model, out = tmp_path / "model", tmp_path / "vectors.npz"
    assert not run(capsys, "fit-extractor", *files, "--out", model, "--config", tiny_yaml).failure
    assert not run(capsys, "embed", model, files[0], "--out", out).failure
    (expected,) = ivtorch.embed(ivtorch.load_extractor(saved), files[0]).values()
    np.testing.assert_allclose(np.load(out)["ivectors"][0], expected, atol=1e-5)
    assert "holds an extractor" in run(capsys, "tag", model, files[0]).failure


def test_train_starts_from_it(saved, class_folders, tiny_yaml, tmp_path, capsys):
    options = "--config", tiny_yaml, "--model.tracker", "null", "--training.tuning.epochs", 0
    command = "train", class_folders / "train", "--out", tmp_path / "model", "--extractor", saved
    assert not run(capsys, *command, *options).failure
    ours, theirs = (ivtorch.load_extractor(x).state_dict() for x in (saved, tmp_path / "model"))
    torch.testing.assert_close(ours, theirs)


def test_a_window_is_embedded_as_a_clip(saved):
    extractor, sound = ivtorch.load_extractor(saved), torch.randn(round(4.3 * RATE)) / 10
    vectors = ivtorch.embed(extractor, (sound, RATE), window=2, hop=1)
    assert list(vectors) == [f"audio[0]#t={times}" for times in ("0,2", "1,3", "2,4.3")]
    cut = ivtorch.embed(extractor, (sound[RATE : 3 * RATE], RATE))["audio[0]"]
    torch.testing.assert_close(vectors["audio[0]#t=1,3"], cut, atol=0.02, rtol=0)
    assert list(ivtorch.embed(extractor, (sound[:RATE], RATE), window=2)) == ["audio[0]#t=0,1"]
    for wrong in {"window": 0}, {"window": 1, "hop": 2}, {"hop": 1}, {"window": float("nan")}:
        with pytest.raises(ivtorch.InputError):
            ivtorch.embed(extractor, (sound, RATE), **wrong)


def test_one_long_recording_is_sampled(tmp_path, capsys):
    soundfile.write(
        tmp_path / "long.wav", np.random.default_rng(0).normal(size=60 * RATE) / 9, RATE
    )
    ivtorch.fit_extractor(tmp_path, config=tiny_config("--training.em.clips=3"))
    assert "Fitting to 3 clips, of 5.0 s" in capsys.readouterr().err


def test_the_transformer_works_in_a_pipeline(files):
    transformer = ivtorch.IVectorTransformer(tiny_config(), rank=6)
    pipeline = make_pipeline(transformer, LogisticRegression(alpha=0.01))
    labels = [file.parent.name for file in files]
    assert cross_val_score(pipeline, files, labels, cv=2, error_score="raise").mean() > 0.8
    assert not hasattr(transformer, "extractor_")


def test_rows_may_be_files_or_waveforms_and_may_repeat(saved, files):
    transformer = clone(ivtorch.IVectorTransformer(extractor=saved, sample_rate=RATE)).fit(files)
    named = transformer.transform(np.array([str(files[n]) for n in (0, 9, 0)]))
    assert named.shape == (3, len(transformer.get_feature_names_out())) == (3, 20)
    arrays = transformer.transform([read_audio(files[n], RATE).numpy() for n in (0, 9, 0)])
    np.testing.assert_allclose(named, arrays, atol=0.02)
    assert transformer.transform(np.random.default_rng(0).normal(size=(2, RATE))).shape == (2, 20)


def test_the_classifier_keeps_the_callers_classes():
    rng, config = np.random.default_rng(0), tiny_config("--training.tuning.epochs=0")
    labels = np.tile([10, 2, -1], 8)
    frames = rng.normal(size=(24, 120, 3)) + 2 * (labels[:, None] == [10, 2, -1])[:, None]
    classifier = ivtorch.IVectorClassifier(config, frame_rate=100)
    assert cross_val_score(classifier, frames, labels, cv=2, error_score="raise").mean() > 0.9
    rows = np.column_stack([labels > 0, labels < 5]).astype(int)
    assert (classifier.fit(frames, rows).predict(frames) == rows).mean() > 0.9
    margins = classifier.fit(frames, labels > 5).decision_function(frames)
    assert ((margins > 0) == (labels > 5)).mean() > 0.9
