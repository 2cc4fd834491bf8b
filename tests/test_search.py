"""Search from a few examples."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, tiny_config, tone

from ivtorch.config import EMConfig
from ivtorch.data import examples as reading
from ivtorch.data.recordings import list_audio
from ivtorch.detector import Detector
from ivtorch.inference import searcher
from ivtorch.inference.search import prepare, search
from ivtorch.inference.similarity import Metric, diffused, relevance
from ivtorch.inference.stretches import cut_stretches
from ivtorch.models.fitting import fit_extractor
from ivtorch.runtime.errors import InputError


def noise(seconds, rate=RATE, seed=0):
    return 0.02 * np.random.default_rng(seed).standard_normal(round(seconds * rate), np.float32)


def siren(seconds=1.0, hz=1000, rate=RATE):
    time = np.arange(round(seconds * rate)) / rate
    return 0.1 * np.sin(2 * np.pi * hz * time + hz / 30 * np.sin(36 * time)).astype(np.float32)


def rattle(seconds=1.0):
    return 8 * noise(seconds, seed=1) * (tone(seconds, hz=12) > 0.2)


def recording(seconds, *placed, rate=RATE):
    samples = noise(seconds, rate, len(placed))
    for onset, sound in placed:
        samples[round(onset * rate) :][: len(sound)] += sound
    return samples


def times(rows):
    return np.array(sorted((row.onset, row.offset) for row in rows))


MIXED = recording(14, (1, siren()), (4, rattle()), (7, siren(2, 1100)), (11, rattle(0.5)))
SIRENS, RATTLES = np.array([(1, 2), (7, 9)]), np.array([(4, 5), (11, 11.5)])


@pytest.fixture(autouse=True)
def _few_scenes(monkeypatch):
    monkeypatch.setattr(searcher, "_EXAMPLE_SCENES", 6)
    monkeypatch.setattr(searcher, "_SOUNDS", 3)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    detector = Detector(tiny_config().model, ["unrelated"])
    fit_extractor(detector.extractor, [torch.from_numpy(MIXED)], EMConfig(windows_per_clip=30))
    return detector


def test_without_a_model_a_sound_above_the_usual_band_is_found(capsys):
    rate = 32000
    sounds = (1, siren(0.6, 12000, rate)), (6, siren(0.6, 1000, rate))
    example = np.pad(siren(0.6, 12300, rate), 2 * rate)
    (row,) = search(example, recording(10, *sounds, rate=rate), top=1, sample_rate=rate)
    assert (row.path, row.label) == ("audio[0]", "match")
    assert times([row])[0] == pytest.approx([1, 1.6], abs=0.2)
    assert "Searching at 32 kHz" in capsys.readouterr().err


def test_the_examples_decide_what_comes_first(model):
    before = {name: x.clone() for name, x in model.state_dict().items()}
    for example, expected in (siren(hz=950), SIRENS), (np.pad(rattle(), 3 * RATE), RATTLES):
        rows = search([example], [MIXED], model=model, label="it", sample_rate=RATE)
        assert times(rows[:2]) == pytest.approx(expected, abs=0.2)
        assert [row.score for row in rows] == sorted((row.score for row in rows), reverse=True)
        assert rows[2:]
        assert (np.diff(times(rows).ravel()) >= 0).all()
    assert rows == search([example], [MIXED], model=model, label="it", sample_rate=RATE)
    assert all(x.equal(before[name]) for name, x in model.state_dict().items())


def test_a_sound_has_one_row_however_long_and_across_spans(model):
    long = recording(130, (5, rattle()), (31.5, siren()), (45, rattle()), (60, siren(45)))
    rows = search(siren(), long, top=2, model=model.extractor, sample_rate=RATE)
    assert times(rows) == pytest.approx(np.array([(31.5, 32.5), (60, 105)]), abs=0.3)


def test_tables_give_examples_labels_and_excerpts(model, tmp_path):
    soundfile.write(tmp_path / "a.wav", MIXED, RATE)
    examples, excerpts = tmp_path / "examples.tsv", tmp_path / "excerpts.csv"
    examples.write_text(
        "filename\tonset\toffset\tevent_label\na.wav\t1\t2\tsiren\na.wav\t4\t5\trattle\n"
    )
    excerpts.write_text("path,start,end\na.wav,6,14\n")
    (row,) = search(examples, excerpts, top=1, model=model, label="rattle")
    assert (row.path, row.label) == ("a.wav", "rattle")
    assert times([row]) == pytest.approx(RATTLES[1:], abs=0.2)
    with pytest.raises(InputError, match="has the labels rattle, siren"):
        search(examples, excerpts, model=model)


def test_bad_files_are_named_once_and_give_no_rows(model, tmp_path):
    damaged = recording(70, (3, siren()))
    damaged[-1] = np.nan
    for name, samples in {"damaged": damaged, "good": MIXED, "silent": np.zeros(RATE)}.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE, "FLOAT")
    (tmp_path / "empty.wav").touch()
    faults = []
    rows = search((siren(), RATE), tmp_path, model=model, on_error=faults.append)
    assert [Path(str(fault).split(":")[0]).stem for fault in faults] == ["damaged", "empty"]
    assert {Path(row.path).stem for row in rows} == {"good"}
    assert times(rows[:2]) == pytest.approx(SIRENS, abs=0.2)
    with pytest.raises(InputError, match=r"empty\.wav: the file is empty"):
        search((siren(), RATE), tmp_path / "empty.wav", model=model)


def test_silence_has_no_rows_and_a_brief_clip_has_one(model):
    assert not search(siren(), np.zeros(RATE), model=model, sample_rate=RATE)
    (row,) = search(siren(0.02), siren(0.05), model=model, sample_rate=RATE)
    assert (row.onset, row.offset) == (0, 0.05)
    assert np.isfinite(row.score)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"examples": []}, "at least one example"),
        ({"examples": [siren()] * 101}, "101 examples are too many"),
        ({"examples": "missing.wav"}, "missing.wav: no such file"),
        ({"examples": [siren(), np.zeros(RATE)]}, r"examples\[1\]: is silent"),
        ({"examples": noise(61)}, "cut an example to its sound"),
        ({"audio": []}, "no audio to search"),
        ({"top": 0}, "top must be 1 to 4000"),
        ({"seed": -1}, "must not be negative"),
    ],
)
def test_bad_input_is_explained(model, arguments, message):
    with pytest.raises(InputError, match=message):
        search(**{"examples": siren(), "audio": MIXED, **arguments}, model=model, sample_rate=RATE)


def test_the_rate_falls_to_that_of_the_audio():
    wide, narrow = (list_audio((noise(1, rate), rate)) for rate in (44100, 8000))
    assert reading.rate_for(wide, wide).rate == 16000
    assert reading.rate_for(wide, narrow).rate == 8000


def test_the_sample_and_the_candidates_are_bounded(model, monkeypatch):
    monkeypatch.setattr(reading, "_PIECES", 2)
    monkeypatch.setattr(searcher, "CANDIDATES", 2)
    entries = list_audio([np.tile(recording(8, (2, rattle())), 18), MIXED], None, RATE)
    prepared = prepare([torch.from_numpy(siren())], entries, model.extractor, 0)
    assert [len(piece) <= 16 * RATE for piece in prepared.sample] == [True, True]
    rows = prepared.rank(prepared.scan(entries, None), prepared.examples, "")
    assert times(rows) == pytest.approx(SIRENS, abs=0.2)


def test_stretches_part_unlike_sounds_and_join_like_ones():
    vectors = torch.randn(300, 64) / 8
    vectors[50:80, 0] += 2
    vectors[80:100, 1] += 2
    vectors[200:210, 2] += 2
    vectors[215:225, 2] += 2
    found = [(first, end, gain > 0) for first, end, gain in cut_stretches(vectors, 1.0)]
    edges = [0, 50, 80, 100, 200, 225, 300]
    assert found == list(
        zip(edges, edges[1:], [False, True, True, False, True, False], strict=False)
    )


def test_the_metric_discounts_what_varies_within_a_sound():
    variants = torch.randn(50, 1, 256).repeat(1, 4, 1)
    variants[..., :8] += torch.randn(50, 4, 8)
    metric = Metric(variants, torch.zeros(0, 256), torch.randn(500, 256), torch.zeros(256), [256])
    (vector,) = metric(torch.ones(1, 256))
    assert vector[:8].max() < 0.7 * vector[8:].min()


def test_diffusion_is_the_mean_seed_where_a_walk_ends():
    links, seeds = torch.rand(6, 6, dtype=torch.float64), torch.rand(6, dtype=torch.float64)
    steps = links / links.sum(1, keepdim=True)
    found = diffused(links, seeds)
    assert torch.allclose(found, 0.015 * seeds + 0.985 * steps @ found)
    assert torch.allclose(diffused(0 * links, seeds), seeds)


def test_a_common_sound_is_followed_beyond_its_examples_and_a_rare_one_is_not_lost():
    axes, angles = torch.eye(32), torch.linspace(0, 2, 100)[:, None]
    chain, crowd = angles.cos() * axes[0] + angles.sin() * axes[1], 0.1 * axes[0] + axes[2]
    rows = torch.cat([chain, crowd.expand(200, -1), (crowd + 2 * axes[3]).expand(2, -1)])
    rows = torch.nn.functional.normalize(rows + 0.02 * torch.randn_like(rows))
    for example, expected in (axes[:1], range(100)), (axes[3:4], range(300, 302)):
        scores = relevance(rows, example, torch.ones(302), torch.arange(302))
        assert sorted(scores.topk(len(expected)).indices.tolist()) == list(expected)
