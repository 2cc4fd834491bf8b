"""Live input, a season of files, and audio in memory give the events of plain files."""

import io
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, run
from torch.utils.data import TensorDataset

import ivtorch
from ivtorch.data.audio import read_audio, resample
from ivtorch.data.manifest import list_labelled
from ivtorch.inference import season
from ivtorch.inference.events import EventStream, Reference, find_events, referenced


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def recording(class_folders):
    """26 s, with a dog, a bird, and music that lasts."""
    samples = 0.002 * torch.randn(26 * RATE, generator=torch.Generator().manual_seed(0))
    for label, onset, times in ("dog", 1, 1), ("bird", 7, 1), ("music", 13, 3):
        clip = read_audio(class_folders / "test" / label / f"{label}9.wav", RATE).repeat(times)
        samples[onset * RATE :][: len(clip)] += clip
    return samples.numpy()


def assert_same(found, expected):
    assert [event.label for event in found] == [event.label for event in expected]
    numbers = ([(e.onset, e.offset, e.score) for e in some] for some in (found, expected))
    np.testing.assert_allclose(*numbers, atol=2e-3)


@pytest.mark.parametrize("seed", range(20))
def test_tracks_in_any_parts_give_the_events_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(-0.5, 4, 1200)
    track = np.convolve(noise, np.ones(rng.integers(1, 9)) / 2, "same").astype(np.float32)[:, None]
    pause, cuts = rng.choice([0, 0.15, 0.3, 0.6]), np.sort(rng.integers(13, 1200, 300))
    expected = find_events(referenced(track, 0.08)[:, 0], "x", 0.08, 96.05, pause)
    reference, stream = Reference(0.08), EventStream("x", 0.08, pause)
    parts = [reference.subtracted(part)[:, 0] for part in np.split(track, cuts)]
    found = [event for part in parts[:-1] for event in stream.push(part)]
    assert len(found) > len(expected) - 5 > 0
    assert_same(found + stream.push(parts[-1], 96.05), expected)


def test_pushed_chunks_give_a_files_events_within_four_seconds(detector, recording):
    mono = resample(torch.from_numpy(recording), RATE, 22050).numpy()
    soundfile.write("a.wav", stereo := np.column_stack([mono, 0.5 * mono]), 22050, "FLOAT")
    listener, found, buffer = ivtorch.Listener(detector, 22050), [], np.zeros((2205, 2), "f")
    for start in range(0, len(stereo), len(buffer)):
        buffer[:] = stereo[start : start + len(buffer)]
        found += (new := listener.push(buffer))
        assert all((start + len(buffer)) / 22050 - event.offset <= 4 for event in new)
    assert {event.label for event in found} == {"dog", "bird", "music"}
    assert sum(map(len, listener._events.tracks.pending)) < 14 * RATE
    assert_same(found + listener.close(), next(ivtorch.detect(detector, "a.wav")).events)
    with pytest.raises(ivtorch.InputError, match="closed"):
        listener.push(buffer)


@pytest.mark.parametrize("seconds", [0.03, 2.5, 4.5])
def test_a_stream_that_ends_early_is_a_clip(detector, recording, seconds):
    samples = recording[RATE:][: round(seconds * RATE)]
    listener = ivtorch.Listener(detector)
    (expected,) = ivtorch.detect(detector, (samples, RATE))
    assert_same(
        listener.push(samples[:-9]) + listener.push(samples[-9:]) + listener.close(),
        expected.events,
    )


def test_the_command_prints_an_event_while_its_input_is_still_open(model_folder, recording):
    soundfile.write(wav := io.BytesIO(), recording, RATE, "PCM_16", format="WAV")
    command = [sys.executable, "-m", "ivtorch", "detect", model_folder, "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        # The dog ends at 3 s.
        process.stdin.write(wav.getvalue()[: 44 + 2 * 7 * RATE])
        process.stdin.flush()
        with ThreadPoolExecutor() as pool:
            lines = pool.submit(lambda: [process.stdout.readline() for _ in range(2)])
            wait([lines], timeout=60)
            printed = lines.done()
            process.stdin.close()
    assert printed
    assert lines.result()[1].split(b"\t")[::3] == [b"stdin", b"dog"]


@pytest.fixture
def site(recording):
    for name, seconds in ("north/x", 5), ("south/x", 11), ("south/y", 5):
        Path("site", name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(f"site/{name}.wav", recording[: seconds * RATE], RATE)


@pytest.mark.usefixtures("site")
def test_a_season_does_only_what_is_missing(capsys, model_folder, recording, monkeypatch):
    read, stream = [], season.stream_entry
    monkeypatch.setattr(
        season, "stream_entry", lambda e, r: read.append(e.path.name) or stream(e, r)
    )

    def detect(*more):
        read.clear()
        done = run(capsys, "detect", model_folder, "site", "--out", "out", "--raven", "r", *more)
        return done.failure or sorted(read)

    torch.set_num_threads(2)
    try:
        assert detect() == ["x.wav", "x.wav", "y.wav"]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    printed = run(capsys, "detect", model_folder, Path("site").absolute()).out
    columns = [
        [x.split("\t")[:4] for x in text.splitlines()]
        for text in (printed, Path("out/detections.tsv").read_text())
    ]
    assert columns[0] == columns[1]
    assert [x.labels for x in list_labelled("r", Path("site")).entries] == [
        ("dog",),
        ("dog",),
        ("bird",),
        ("dog",),
    ]

    Path("out/south/y.tsv").unlink()
    Path("r/south/y.selections.txt").write_text("corrected")
    shutil.copy("site/south/x.wav", "site/south/z.wav")
    soundfile.write("site/north/x.wav", recording[5 * RATE : 11 * RATE], RATE)
    assert detect() == ["x.wav", "y.wav", "z.wav"]
    assert "bird" in Path("out/north/x.tsv").read_text()
    assert Path("r/south/y.selections.txt").read_text() == "corrected"
    assert len(Path("out/detections.tsv").read_text().splitlines()) == 1 + 1 + 2 + 1 + 2
    assert detect() == []
    assert "another model or threshold" in detect("--threshold", 9)
    Path("site/bad.wav").touch()
    assert "1 of the files" in detect()


def test_a_long_plot_has_pages(capsys, model_folder, recording):
    soundfile.write("long.wav", np.tile(recording, 6), RATE)
    Path("truth.csv").write_text("path,onset,offset,label\nlong.wav,1,3,dog\n")
    done = run(
        capsys, "detect", model_folder, "long.wav", "--plot", "plots", "--truth", "truth.csv"
    )
    assert done.failure is None
    assert sorted(os.listdir("plots")) == ["long.page002.png", "long.png"]  # noqa: PTH208


def test_audio_in_memory_gives_what_its_file_gives(detector, recording):
    soundfile.write("a.wav", recording[: 5 * RATE], 22050, "PCM_16")
    samples, rate = soundfile.read("a.wav", dtype="int16")
    floats = torch.from_numpy(samples / 2**15)
    forms = [
        ((samples, rate), None),
        (floats[None], rate),
        ([(floats, rate)], None),
        (TensorDataset(floats[None], torch.tensor([2])), rate),
        ([{"audio": {"array": samples, "sampling_rate": rate}}], None),
    ]
    (tags,), (found,) = ivtorch.tag(detector, "a.wav"), ivtorch.detect(detector, "a.wav")
    for audio, given in forms:
        assert list(ivtorch.tag(detector, audio, sample_rate=given)) == [
            tags._replace(path="audio[0]")
        ]
    assert next(ivtorch.detect(detector, floats, sample_rate=rate)).events == found.events
    vectors = ivtorch.embed(detector, (samples, rate)), ivtorch.embed(detector, "a.wav")
    assert torch.equal(vectors[0]["audio[0]"], vectors[1]["a.wav"])
    for audio, message in (floats, "rate is unknown"), ((floats.expand(4, -1), rate), "list"):
        with pytest.raises(ivtorch.InputError, match=message):
            list(ivtorch.tag(detector, audio))


def test_training_and_evaluation_take_a_dataset(class_folders, detector, recording, tiny):
    files = sorted((class_folders / "train").glob("*/*.wav"))
    names = ["music", "dog", "bird"]
    items = [(read_audio(file, RATE), names.index(file.parent.name)) for file in files]
    tiny.model.tracker, tiny.training.tuning.epochs, tiny.training.background = None, 0, False
    trained = ivtorch.train(items, config=tiny, sample_rate=RATE, labels=names)
    assert (trained.labels, trained.single_label) == (sorted(names), True)
    rows = [(waveform, RATE, torch.eye(3)[number]) for waveform, number in items]
    assert ivtorch.evaluate(trained, rows, labels=names).figures["macro_f1"][0] > 0.9
    with pytest.raises(ivtorch.InputError, match="none of the model's labels"):
        ivtorch.evaluate(trained, rows)
    timed = [(recording, RATE, [(1, 3, "dog"), (7, 9, "bird")])]
    assert ivtorch.evaluate(detector, timed).events.figures["recall"][0][:2].tolist() == [1, 1]


def test_the_table_of_a_search_becomes_a_review_page(capsys, class_folders, recording):
    soundfile.write("site.wav", recording, RATE)
    examples = sorted((class_folders / "train" / "bird").iterdir())[:3]
    done = run(capsys, "search", *examples, "--in", "site.wav", "--top", 2, "--label", "wren")
    best = done.rows("\t")[0]
    assert (best["event_label"], round(float(best["onset"]))) == ("wren", 7)
    Path("found.tsv").write_text(done.out)
    assert run(capsys, "review", "found.tsv", "--out", "page").failure is None
    assert Path("page/index.html").exists()
