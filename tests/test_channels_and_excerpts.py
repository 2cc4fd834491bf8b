"""Channels never cancel, an offset changes nothing, and an excerpt costs what the excerpt costs."""

import csv
import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, encode, tone

import ivtorch
from ivtorch import cli
from ivtorch.data import audio
from ivtorch.data.audio import InMemory, read_audio
from ivtorch.data.entries import Entry
from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import Manifest
from ivtorch.data.mono import to_mono
from ivtorch.data.pieces import stream_each
from ivtorch.data.segments import read_clips
from ivtorch.runtime.errors import InputError
from ivtorch.runtime.waveforms import loaded
from ivtorch.workspace import Workspace

MODEL = Path(__file__).parent / "models" / "format-1"


def noise(seconds, level=0.003, rate=RATE, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * rate)).astype(np.float32)


def song(rate=RATE):
    """Two seconds of a rising, pulsing tone, from 1 s on in four seconds of noise."""
    time = np.arange(2 * rate) / rate
    call = 0.3 * np.sin(6000 * time * (1 + time)) * np.sin(20 * time) ** 4
    return (np.pad(call, rate) + noise(4, rate=rate)).astype(np.float32)


def convert_audio(samples, rate, new_rate):
    return read_audio(InMemory("the audio", lambda: (samples, rate)), new_rate)


@pytest.fixture(scope="module")
def model():
    return ivtorch.load(MODEL)


@pytest.fixture
def decoded(monkeypatch):
    """The seconds of each block that any file gives."""
    seconds, decode = [], audio.decode

    def counting(*arguments):
        for block in decode(*arguments):
            seconds.append(block.seconds)
            yield block

    monkeypatch.setattr(audio, "decode", counting)
    return seconds


@pytest.mark.parametrize("signs", [[1], [1, 1], [1, -1], [1, -1, -1, 1, -1, 1]])
def test_inverted_channels_give_the_mono_recording(tmp_path, signs):
    soundfile.write(tmp_path / "a.wav", song()[:, None] * signs, RATE, "FLOAT")
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav", RATE), song(), atol=1e-7)


def test_an_opposed_sound_survives_in_noise_that_is_not():
    call, hiss = np.pad(tone(1), 2 * RATE), noise(5)
    mono = convert_audio(np.column_stack([hiss + call, hiss - call]), RATE, RATE)
    np.testing.assert_allclose(mono[2 * RATE : 3 * RATE], tone(1), atol=1e-3)
    np.testing.assert_allclose(mono[-RATE:], hiss[-RATE:], atol=1e-4)


def test_unrelated_channels_are_averaged():
    channels = np.column_stack([song(), noise(4, 0.1, seed=1)])
    np.testing.assert_allclose(convert_audio(channels, RATE, RATE), channels.mean(1), atol=1e-7)


@pytest.mark.parametrize("rate", [RATE, 44100])
def test_a_dc_offset_changes_no_score(model, tmp_path, rate):
    for name, offset in ("a.wav", 0), ("b.wav", 0.02):
        soundfile.write(tmp_path / name, song(rate) / 10 + offset, rate, "PCM_24")
    plain, shifted = ivtorch.tag(model, tmp_path)
    assert shifted.scores == pytest.approx(plain.scores, abs=0.02)


def test_padding_stays_silent_beside_an_offset():
    padded = np.pad(noise(2) + 0.02, 12345)
    expected = np.pad(noise(2), 12345)
    mono = convert_audio(padded, RATE, RATE).numpy()
    np.testing.assert_allclose(mono, expected, atol=2e-4)
    assert not mono[expected == 0].any()


def test_the_mix_does_not_depend_on_the_blocks_and_keeps_up_with_them():
    drift = np.linspace(0.01, 0.03, 4 * RATE, dtype=np.float32)
    channels = np.column_stack([song() + drift, noise(4, seed=1) - song()])[:-77]
    whole, given, pieces = np.concatenate(list(to_mono([channels], RATE))), [0], []

    def blocks():
        for block in np.array_split(channels, 99):
            assert given[0] - sum(map(len, pieces)) < RATE / 2
            given[0] += len(block)
            yield block

    for piece in to_mono(blocks(), RATE):
        pieces.append(piece)
    np.testing.assert_allclose(np.concatenate(pieces), whole, atol=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "int32"])
def test_samples_in_memory_come_out_as_their_file_does(tmp_path, dtype):
    soundfile.write(path := tmp_path / "a.wav", song(44100)[:, None] * [1, -1] + 0.02, 44100)
    samples, rate = soundfile.read(path, dtype=dtype)
    assert torch.equal(convert_audio(samples, rate, RATE), read_audio(path, RATE))
    assert torch.equal(convert_audio(torch.from_numpy(samples), rate, RATE), read_audio(path, RATE))


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.zeros((2, RATE)), RATE, "16000 channels"),
        (np.zeros(0), RATE, "not empty"),
        (np.zeros(9, complex), RATE, "real numbers"),
        (np.array([0, np.nan]), RATE, "NaN"),
        (np.zeros(9), 16, "sample rate of 16 Hz"),
    ],
)
def test_unusable_samples_are_named(samples, rate, message):
    with pytest.raises(InputError, match=message):
        convert_audio(samples, rate, RATE)


@pytest.mark.parametrize("rate", [RATE, 44100])
def test_a_faint_24_bit_sound_is_tagged_and_rounding_noise_is_not(model, tmp_path, rate):
    soundfile.write(tmp_path / "a.wav", song(rate), rate, "PCM_24")
    soundfile.write(tmp_path / "b.wav", song(rate) * 10 ** (-90 / 20) / 0.3, rate, "PCM_24")
    for name, chance in ("c.wav", 0.001), ("d.wav", 0.5):
        steps = np.random.default_rng(0).random(4 * rate) < chance
        soundfile.write(tmp_path / name, steps.astype(np.int16) + 300, rate)
    loud, faint, *silent = ivtorch.tag(model, tmp_path)
    assert faint.labels == loud.labels == ["bird"]
    assert all(max(tags.scores.values()) <= -10 for tags in silent)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize(("command", "delimiter"), [("tag", ","), ("detect", "\t")])
def test_any_file_name_gives_one_row(capfdbinary, tmp_path, command, delimiter):
    names = [os.fsdecode(x) for x in (b"a\rb.wav", b"c\nd.wav", b"caf\xe9.flac", b"caf\xe9.wav")]
    for name in names:
        soundfile.write(os.fsencode(tmp_path / name), song(), RATE, format=name.split(".")[1])
    cli.main([command, str(MODEL), str(tmp_path)])
    text = io.StringIO(os.fsdecode(capfdbinary.readouterr().out), newline="")
    _, *rows = csv.reader(text, delimiter=delimiter)
    assert [row[0] for row in rows] == [str(tmp_path / name) for name in names]


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "m4a", "webm", "aac"])
def test_an_excerpt_is_its_part_of_the_file_and_little_else_is_decoded(tmp_path, decoded, suffix):
    path, rate = tmp_path / f"a.{suffix}", 24000
    time = np.arange(25 * rate) / rate
    samples = (0.3 * np.sin(300 * time + 5 * time**2)).astype(np.float32)
    if suffix in ("m4a", "webm", "aac"):
        encode(path, samples, rate, "libopus" if suffix == "webm" else "aac")
    else:
        soundfile.write(path, samples, rate)
    whole = read_audio(path, RATE)
    for start in 20.25, 9.5, 21.0:
        decoded.clear()
        (pieces,) = map(list, stream_each([Entry("a", path, start=start, end=start + 2)], RATE))
        expected = whole[round(start * RATE) :][: 2 * RATE]
        # WebM rounds its timestamps to a millisecond.
        slack = 0.1 if suffix == "webm" else 0.01
        torch.testing.assert_close(torch.cat(pieces), expected, atol=slack, rtol=0)
        assert sum(decoded) < 12


@pytest.fixture
def five_hours(tmp_path):
    """Sparse, and silent but for a tone in its last hour."""
    soundfile.write(path := tmp_path / "night.wav", tone(2), RATE)
    data = path.read_bytes()
    with path.open("wb") as file:
        file.write(data[:40] + (5 * 3600 * RATE * 2).to_bytes(4, "little"))
        file.seek(44 + 16000 * RATE * 2)
        file.write(data[44:])
        file.truncate(44 + 5 * 3600 * RATE * 2)
    return path


@pytest.mark.parametrize("memory", [0, 1])
def test_training_reads_only_the_excerpts(five_hours, decoded, memory):
    entries = [Entry("a", five_hours, ("x",), start, start + 2) for start in (16000, 9, 16001)]
    holder = AudioHolder(RATE, Workspace(memory_gb=memory))
    clips, _ = read_clips(Manifest(entries), holder)
    expected = [np.zeros(2 * RATE), tone(2), np.pad(tone(1), (0, RATE))]
    np.testing.assert_allclose([loaded(x) for x in clips.waveforms], expected, atol=1e-3)
    assert sum(decoded) < 60


def test_an_overlong_clip_is_refused_at_once(five_hours, decoded):
    with pytest.raises(InputError, match="longer than the 1200 s"):
        read_clips(Manifest([Entry("a", five_hours, ("x",))]), AudioHolder(RATE, Workspace()))
    assert sum(decoded) < 30


@pytest.mark.parametrize("times", [(5, 6), (1, 60)])
def test_an_excerpt_past_the_end_is_named(tmp_path, times):
    soundfile.write(path := tmp_path / "a.wav", tone(2), RATE)
    with pytest.raises(InputError, match=r"past the file's end, 2\.00 s"):
        list(next(stream_each([Entry("a", path, (), *times)], RATE)))


def test_excerpts_are_clips_beside_the_segments_of_a_file_with_events(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(10), RATE)
    listed = [Entry("a", path, ("dog",), 1, 2, event=True), Entry("a", path, ("rain",), 6, 9)]
    clips, entries = read_clips(Manifest(listed), AudioHolder(RATE, Workspace()))
    assert [entry[2:5] for entry in entries] == [(("dog",), 0, 5), ((), 5, 10), (("rain",), 6, 9)]
    assert (clips.seconds.tolist(), clips.events) == ([5, 5, 3], [[(1, 2, "dog", 1)], [], None])
