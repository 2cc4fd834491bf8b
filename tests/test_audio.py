import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, encode, tone

from ivtorch.data.audio import RawFormat, read_audio, stream_audio
from ivtorch.data.folders import class_files
from ivtorch.runtime.errors import InputError


def assert_is_the_tone(path, seconds=2.0, slack=0.07, **options):
    waveform = read_audio(path, RATE, **options)
    assert len(waveform) / RATE == pytest.approx(seconds, abs=slack)
    middle = waveform[RATE // 2 :][:RATE]
    assert middle.std() == pytest.approx(0.25, rel=0.06)
    assert torch.fft.rfft(middle).abs().argmax() == 440


@pytest.mark.parametrize(
    ("container", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_U8", 8000, 1),
        ("WAV", "PCM_16", 11127, 2),
        ("WAV", "PCM_24", 96000, 2),
        ("WAV", "PCM_32", 48000, 1),
        ("WAV", "FLOAT", 44100, 3),
        ("WAV", "ULAW", 8000, 1),
        ("WAV", "IMA_ADPCM", 22050, 1),
        ("WAV", "MS_ADPCM", 22050, 2),
        ("WAVEX", "PCM_24", 48000, 6),
        ("RF64", "PCM_16", 32000, 1),
        ("AIFF", "PCM_16", 44100, 2),
        ("AU", "ULAW", 8000, 1),
        ("NIST", "PCM_16", 16000, 1),
        ("FLAC", "PCM_24", 88200, 2),
        ("OGG", "VORBIS", 44100, 2),
        ("OGG", "OPUS", 48000, 1),
        ("MP3", "MPEG_LAYER_III", 44100, 2),
    ],
)
def test_audio_files_are_read_whatever_their_extension(
    tmp_path, container, subtype, rate, channels
):
    path = tmp_path / "čáp 1.WAV"
    samples = np.tile(tone(2, rate)[:, None], channels)
    soundfile.write(path, samples, rate, subtype, format=container)
    assert_is_the_tone(path)


@pytest.mark.parametrize(
    ("name", "codec", "video"),
    [("a.m4a", "aac", None), ("a.mp4", "aac", "mpeg4"), ("a.webm", "libopus", "libvpx")],
)
def test_video_and_other_containers_are_read(tmp_path, name, codec, video):
    path = encode(tmp_path / name, tone(2, 48000), 48000, codec, video)
    assert_is_the_tone(path.rename(tmp_path / "wrong.wav"))


def test_a_title_that_is_not_utf8_does_no_harm(tmp_path):
    path = encode(tmp_path / "a.mkv", tone(), RATE, "flac")
    clean = read_audio(path, RATE)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    assert torch.equal(read_audio(path, RATE), clean)


def test_raw_files_need_the_right_byte_order(tmp_path):
    (tone(2, 8000) * 2**15).astype(">i2").tofile(path := tmp_path / "car.raw")
    assert_is_the_tone(path, raw=RawFormat(8000, "big"))
    with pytest.raises(InputError, match="is not little-endian"):
        read_audio(path, RATE, RawFormat(8000, "little"))
    with pytest.raises(InputError, match="has no header"):
        read_audio(path, RATE)


def test_pieces_join_without_a_seam(tmp_path):
    soundfile.write(path := tmp_path / "long.wav", tone(20, 44100), 44100, "FLOAT")
    pieces = list(stream_audio(path, RATE))
    assert len(pieces) > 2
    np.testing.assert_allclose(torch.cat(pieces)[99:-99], tone(20)[99:-99], atol=1e-3)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.touch(), "the file is empty"),
        (lambda path: path.write_text("Dear diary\n" * 99), "not an audio or video file"),
        (lambda path: soundfile.write(path, [], RATE, format="WAV"), "holds no samples"),
        (lambda path: soundfile.write(path, [0, np.nan], RATE, "FLOAT", format="WAV"), "NaN"),
        (lambda path: soundfile.write(path, [0, 1e20], RATE, "FLOAT", format="WAV"), r"1e\+20"),
        (lambda path: encode(path, tone(), RATE, video="mpeg4"), "has no audio track"),
    ],
)
def test_an_unusable_file_is_named_with_its_cause(tmp_path, make, cause):
    make(path := tmp_path / "bad.mp4")
    with pytest.raises(InputError, match=rf"bad\.mp4: .*{cause}"):
        read_audio(path, RATE)


def test_playlists_and_urls_are_refused_and_nothing_is_fetched(tmp_path, server):
    encode(tmp_path / "a.ts", tone(), RATE, "aac")
    url = f"{server.url}/a.ts"
    playlists = {
        "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
        "concat.wav": "ffconcat version 1.0\nfile a.ts\n",
    }
    for name, text in playlists.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(InputError, match="not an audio or video file"):
            read_audio(tmp_path / name, RATE)
    with pytest.raises(InputError, match="is a URL"):
        read_audio(url, RATE)
    assert server.requests == []


def test_class_folders_pass_over_clutter_and_know_their_sources(tmp_path):
    names = ["dog/fs1__0.wav", "dog/x/fs2__1.WAV", "cat/b.wav", "dog/.DS_Store", "dog/._a.wav"]
    for name in [*names, "dog/README", "cat/README.md", "cat/Thumbs.db", "__MACOSX/a.wav"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [f[1:] for f in class_files(tmp_path)] == [("cat", "b"), ("dog", "fs1"), ("dog", "fs2")]
    (tmp_path / "manifest.csv").write_text("path,source\ncat/b.wav,007\n")
    assert class_files(tmp_path)[0].source == "007"


@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s24le", "pcm_f64le", "alac"])
def test_ffmpegs_sample_formats_are_read_at_their_level(tmp_path, codec):
    assert_is_the_tone(encode(tmp_path / "a.mka", tone(2), RATE, codec))
