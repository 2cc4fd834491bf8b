"""Every sample that a file holds is read, at its true time, whatever its header claims."""

import io
import os
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, encode

from ivtorch.data.audio import read_audio, stream_file_object

HEADERS = ["WAV", "WAVEX", "RF64", "W64", "AIFF", "CAF", "AU"]


def beeps(seconds, *onsets, rate=RATE):
    """Faint noise, and from each onset half a second of a loud tone."""
    samples = np.random.default_rng(0).normal(0, 0.01, seconds * rate)
    for onset in onsets:
        samples[onset * rate :][: rate // 2] += 0.5 * np.sin(np.arange(rate // 2) * 6000 / rate)
    return samples.astype(np.float32)


def onsets(waveform):
    loud = np.flatnonzero(waveform.abs().numpy() > 0.25)
    return (loud[np.diff(loud, prepend=-RATE) > RATE // 4] / RATE).tolist()


def stored(samples, container, subtype=None, rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=container, **options)
    return file.getvalue()


def mp3(samples):
    return stored(samples, "MP3", bitrate_mode="CONSTANT", compression_level=0.7)


@pytest.fixture
def read(tmp_path):
    def read(data, **times):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.bin").write_bytes(data)
        return read_audio(path, RATE, **times)

    return read


@pytest.mark.parametrize("container", HEADERS)
@pytest.mark.parametrize("flushed", [0, 1])
def test_a_file_that_is_still_being_written_is_read_in_full(tmp_path, read, container, flushed):
    samples = np.tile(beeps(3, 2)[:, None], 2)
    with soundfile.SoundFile(tmp_path / "a", "w", RATE, 2, "PCM_24", format=container) as file:
        file.write(samples)
        file.flush()
        data = (tmp_path / "a").read_bytes()
    if flushed:
        header = len(data) - samples.size * 3
        data = stored(samples[:RATE], container, "PCM_24")[:header] + data[header:]
    whole = read_audio(tmp_path / "a", RATE)
    assert torch.equal(read(data), whole)
    assert torch.equal(read(data, start=2.5), whole[round(2.5 * RATE) :])


@pytest.mark.parametrize("subtype", ["PCM_16", "IMA_ADPCM"])
@pytest.mark.parametrize("size", [0, 2048, 2**32 - 1])
def test_a_wavs_stated_size_is_not_believed(read, capsys, subtype, size):
    data = bytearray(stored(beeps(3, 2), "WAV", subtype))
    place = data.index(b"data") + 4
    data[4:8] = data[place : place + 4] = struct.pack("<I", size)
    assert onsets(read(data)) == pytest.approx([2], abs=0.002)
    assert not capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="needs a sparse file")
def test_a_wav_past_4_gib_is_read_to_its_end(tmp_path):
    data = stored(beeps(1), "WAV")
    with (path := tmp_path / "long.wav").open("wb") as file:
        file.write(data)
        file.seek(44 + 2**32)
        file.write(stored(beeps(1, 0), "WAV")[44:] + b"guan\x10\0\0\0GUANO|Version: 1")
    last = read_audio(path, RATE, start=2**31 / RATE - 1)
    assert (len(last), onsets(last)) == (2 * RATE, pytest.approx([1], abs=0.001))


@pytest.mark.parametrize(
    "tail",
    [
        b"LIST\x0c\0\0\0INFOINAM\0\0\0\0",
        b"iXML\x09\0\0\0<a>bc</a>\0cue \0\0\0\0",
        b"TAG" + b"x" * 125,
    ],
    ids=["list", "two chunks", "id3"],
)
def test_metadata_after_the_samples_is_not_audio(read, tail):
    assert len(read(stored(beeps(1), "WAV") + tail)) == RATE


@pytest.mark.parametrize("stated", [0, 1, 6])
def test_a_flacs_stated_length_is_not_believed(read, stated):
    data = bytearray(stored(beeps(3, 2), "FLAC"))
    whole = read(data)
    data[22:26] = struct.pack(">I", stated * RATE)
    assert len(whole) == 3 * RATE
    assert torch.equal(read(data), whole)


@pytest.mark.parametrize("kind", [*HEADERS, "FLAC", "OGG", "MP3", "mp4", "webm"])
def test_a_cut_off_file_gives_what_is_there_and_one_line(tmp_path, capsys, kind):
    path, samples = tmp_path / f"half.{kind}", beeps(12, 1)
    if kind.islower():
        options = (
            {"codec": "aac", "movflags": "faststart"} if kind == "mp4" else {"codec": "libopus"}
        )
        encode(path, samples, RATE, **options)
    else:
        path.write_bytes(stored(samples, kind))
    read_audio(path, RATE)
    assert not capsys.readouterr().err
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 1])
    for _ in range(2):
        waveform = read_audio(path, RATE)
    assert 4 < len(waveform) / RATE < 6.5
    assert onsets(waveform) == pytest.approx([1], abs=0.02)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"{path}: is cut off")


@pytest.mark.parametrize(("codec", "rate"), [("VORBIS", RATE), ("VORBIS", 22050), ("OPUS", 48000)])
def test_a_chained_ogg_is_read_in_full(read, codec, rate):
    links = [stored(beeps(4, 1, rate=x), "OGG", codec, x) for x in (RATE, rate, RATE)]
    whole = read(b"".join(links))
    assert len(whole) == pytest.approx(12 * RATE, abs=2)
    assert onsets(whole) == pytest.approx([1, 5, 9], abs=0.003)
    assert onsets(read(b"".join(links), start=8.5)) == pytest.approx([0.5], abs=0.003)


@pytest.mark.parametrize(
    "tail", [bytes(5000), b"LYRICSBEGININD0000210000021LYRICS200TAG" + bytes(125)], ids=["0", "tag"]
)
def test_what_follows_an_mp3_does_no_harm(read, capsys, tail):
    waveform = read(mp3(beeps(3, 2)) + tail)
    assert len(waveform) / RATE == pytest.approx(3, abs=0.08)
    assert onsets(waveform) == pytest.approx([2], abs=0.003)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("picture", [0, 30000])
def test_joined_mp3s_are_read_in_full(read, picture):
    size = bytes(picture >> shift & 127 for shift in (21, 14, 7, 0))
    tags = b"TAG" + bytes(125) + b"ID3\4\0\0" + size + np.random.default_rng(0).bytes(picture)
    one = mp3(beeps(3, 2))
    # The second file keeps its encoder's header and delay, as in any player.
    assert onsets(read(one + tags * bool(picture) + one)) == pytest.approx([2, 5.1], abs=0.1)


@pytest.mark.parametrize("kind", ["MP3", "OGG", "FLAC", "aac", "mp4", "mkv", "ts"])
@pytest.mark.parametrize("junk", [bytes(400), np.random.default_rng(1).bytes(1500)], ids=["0", "?"])
def test_times_stay_right_after_damage(tmp_path, capsys, kind, junk):
    path, samples = tmp_path / f"a.{kind}", beeps(14, 1, 12)
    if kind.islower():
        encode(path, samples, RATE, "aac")
    else:
        path.write_bytes(mp3(samples) if kind == "MP3" else stored(samples, kind))
    expected, data = onsets(read_audio(path, RATE)), bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + len(junk)] = junk
    path.write_bytes(data)
    # A bare AAC stream's frames vary in size, so the lost bytes tell the time only to a frame.
    slack = 0.07 if kind == "aac" else 0.003
    found = [x for x in onsets(read_audio(path, RATE)) if not 5 < x < 9]
    assert found == pytest.approx(expected, abs=slack)
    assert onsets(read_audio(path, RATE, start=11)) == pytest.approx([found[1] - 11], abs=0.003)
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts"])
@pytest.mark.parametrize(("delay", "dropout"), [(4, 0), (0, 5)])
def test_a_videos_audio_is_on_the_videos_clock(tmp_path, name, delay, dropout):
    with av.open(str(tmp_path / name), "w") as media:
        sound = media.add_stream("aac", 48000, layout="mono")
        pictures = media.add_stream("mpeg2video", 25, width=32, height=32, pix_fmt="yuv420p")
        frame = av.AudioFrame.from_ndarray(beeps(4, 1, 3, rate=48000)[None], "flt", "mono")
        frame.sample_rate, frame.pts, frame.time_base = 48000, 0, Fraction(1, 48000)
        packets = [*sound.encode(frame), *sound.encode()]
        for packet in packets:
            packet.pts = packet.dts = packet.pts + 48000 * (delay + dropout * (packet.pts > 96000))
        for _ in range(25 * 9):
            packets += pictures.encode(av.VideoFrame(32, 32, "yuv420p"))
        media.mux(sorted([*packets, *pictures.encode()], key=lambda p: p.dts * p.time_base))
    expected = [1 + delay, 3 + delay + dropout]
    assert onsets(read_audio(tmp_path / name, RATE)) == pytest.approx(expected, abs=0.03)
    late = read_audio(tmp_path / name, RATE, start=6)
    assert onsets(late) == pytest.approx([expected[1] - 6], abs=0.03)


@pytest.mark.parametrize("container", ["WAV", "OGG", "MP3"])
def test_a_pipe_is_decoded_as_it_arrives(read, container):
    class Pipe(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            return source.readinto(memoryview(buffer)[:1024])

    source = io.BytesIO(data := stored(beeps(40, 1, 38), container))
    pieces = stream_file_object(Pipe(), RATE, "-")
    first = next(pieces)
    assert source.tell() < len(data) / 2
    assert onsets(torch.cat([first, *pieces])) == pytest.approx([1, 38], abs=0.003)
