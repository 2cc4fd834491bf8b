"""Kaldi's lists and archives, and NumPy's files, as input."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, run, tiny_config

import ivtorch
from ivtorch.data.recordings import list_audio, list_data

DIM = 6


def write_archive(folder, matrices):
    lines = []
    with (folder / "feats.ark").open("wb") as archive:
        for key, matrix in matrices.items():
            archive.write(f"{key} ".encode())
            lines.append(f"{key} {folder / 'feats.ark'}:{archive.tell()}\n")
            archive.write(b"\0BFM " + struct.pack("<bibi", 4, len(matrix), 4, matrix.shape[1]))
            archive.write(matrix.astype("<f4").tobytes())
    (folder / "feats.scp").write_text("".join(lines))
    return folder / "feats.scp"


def matrices_in(path):
    return {entry.title: entry.audio.matrix() for entry in list_audio(path)}


@pytest.fixture(scope="module")
def matrices():
    rng = np.random.default_rng(0)
    voices = rng.normal(size=(3, DIM))
    return {
        f"s{n % 3}-{n}": (rng.normal(size=(150 + 7 * n, DIM)) + voices[n % 3]).astype("f4")
        for n in range(24)
    }


@pytest.fixture(scope="module")
def of_frames(matrices, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    write_archive(folder, matrices)
    (folder / "utt2spk").write_text("".join(f"{key} {key[:2]}\n" for key in matrices))
    return folder


@pytest.fixture(scope="module")
def frame_extractor(of_frames):
    return ivtorch.fit_extractor(of_frames / "feats.scp", config=tiny_config())


@pytest.fixture
def of_audio(tmp_path):
    noise = np.random.default_rng(0).normal(size=(2, 3 * RATE)) / 10
    (folder := tmp_path / "data" / "dev").mkdir(parents=True)
    for name, samples in zip(["a b.wav", "c.flac"], noise, strict=True):
        soundfile.write(tmp_path / name, samples, RATE)
    (folder / "wav.scp").write_text("\ufeffone\ta b.wav \r\n\r\ntwo c.flac")
    return folder


def test_utterances_have_their_ids_stretches_and_labels(of_audio, tmp_path):
    listed = [(entry.title, entry.path) for entry in list_audio(of_audio / "wav.scp")]
    assert listed == [("one", tmp_path / "a b.wav"), ("two", tmp_path / "c.flac")]
    (of_audio / "segments").write_text("u1 one 0 1.5\nu2 one 1.5 -1\nu3 two 0.5 2\n")
    (of_audio / "utt2spk").write_text("u1 ann\nu2 bo\nu3 ann\n")
    (of_audio / "utt2lang").write_text("u1 fi\nu2 fi\nu3 sv\n")
    for name in "", "wav.scp", "segments", "utt2spk":
        found = [(e.title, e.start, e.end, e.labels) for e in list_data(of_audio / name).entries]
        assert found == [
            ("u1", 0, 1.5, ("ann",)),
            ("u2", 1.5, None, ("bo",)),
            ("u3", 0.5, 2, ("ann",)),
        ]
    languages = [(e.labels, e.group) for e in list_data(of_audio / "utt2lang").entries]
    assert languages == [(("fi",), "ann"), (("fi",), "bo"), (("sv",), "ann")]


@pytest.mark.parametrize("command", ["touch {} |", "touch {}|  ", "| touch {}"])
@pytest.mark.parametrize("name", ["wav.scp", "feats.scp"])
def test_a_command_is_refused(command, name, tmp_path):
    (tmp_path / name).write_text(f"one {command.format(tmp_path / 'ran')}\n")
    with pytest.raises(ivtorch.InputError, match="line 1: is a command"):
        list_audio(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wav.scp", "one a.wav\none b.wav", "line 2: the id 'one' is also on"),
        ("wav.scp", "a.wav", "nothing follows"),
        ("segments", "u three 0 1", "no recording 'three'"),
        ("segments", "u one 2 1", "a later end"),
        ("segments", "u one 0,5 1", "utterance recording start end"),
        ("utt2spk", "one ann", "lacks 1 of the utterances"),
    ],
)
def test_a_faulty_list_is_explained(name, text, message, of_audio):
    (of_audio / name).write_text(text)
    with pytest.raises(ivtorch.InputError, match=message):
        list_data(of_audio)


def test_two_lists_cannot_share_an_id(of_audio):
    (of_audio / "more.scp").write_text("one c.flac")
    with pytest.raises(ivtorch.InputError, match="'one' is already"):
        list_audio([of_audio / "wav.scp", of_audio / "more.scp"])


def test_every_source_of_frames_gives_the_same_vectors(
    frame_extractor, of_frames, matrices, tmp_path
):
    expected = torch.cat([frame_extractor(torch.tensor(x).view(1, -1)) for x in matrices.values()])
    with (tmp_path / "text.ark").open("w") as text:
        for n, (key, matrix) in enumerate(matrices.items()):
            np.save(tmp_path / f"{n:02}.npy", np.asfortranarray(matrix.astype(">f8")))
            rows = "\n".join(" ".join(map(str, row)) for row in matrix)
            text.write(f"{key}  [\n{rows} ]\n")
    (folder := tmp_path / "arrays").mkdir()
    for file in tmp_path.glob("*.npy"):
        file.rename(folder / file.name)
    kaldis = [of_frames, of_frames / "feats.ark", tmp_path / "text.ark"]
    for source in *kaldis, folder, list(matrices.values()):
        vectors = ivtorch.embed(frame_extractor, source)
        torch.testing.assert_close(torch.stack([*vectors.values()]), expected, atol=1e-3, rtol=0)
        assert (list(vectors) == list(matrices)) == any(source is x for x in kaldis)


def test_a_range_includes_its_ends(of_frames, matrices, tmp_path):
    line = (of_frames / "feats.scp").read_text().splitlines()[1]
    (tmp_path / "part.scp").write_text(f"{line}[2:9,1:3]")
    assert np.array_equal(matrices_in(tmp_path / "part.scp")["s1-1"], matrices["s1-1"][2:10, 1:4])


def test_a_compressed_matrix_follows_its_quantiles(tmp_path):
    header = struct.pack("<ffii4H", -1, 65535, 5, 1, 1, 65, 321, 384)
    (tmp_path / "x.ark").write_bytes(b"x \0BCM " + header + bytes([0, 32, 64, 128, 255]))
    assert matrices_in(tmp_path / "x.ark")["x"][:, 0] == pytest.approx([0, 32, 64, 192, 383])


@pytest.mark.skipif(not shutil.which("copy-feats"), reason="Kaldi is not installed")
@pytest.mark.parametrize("method", [2, 3, 5])
def test_compressed_archives_are_read_as_kaldi_reads_them(method, of_frames, tmp_path):
    small, plain = tmp_path / "small.ark", tmp_path / "plain.ark"
    options = ["--compress", f"--compression-method={method}"]
    subprocess.run(
        ["copy-feats", *options, f"scp:{of_frames}/feats.scp", f"ark:{small}"], check=True
    )
    subprocess.run(["copy-feats", f"ark:{small}", f"ark,t:{plain}"], check=True)
    ours, theirs = matrices_in(small), matrices_in(plain)
    assert len(theirs) == 24
    assert all(np.allclose(ours[key], matrix, atol=1e-5) for key, matrix in theirs.items())


def test_wrong_frames_are_named_and_the_rest_go_on(frame_extractor, matrices, tmp_path):
    good = matrices["s0-0"]
    wrong = {"transpose": good.T, "NaN": good * np.nan, "not empty": good[:0], "NumPy": [None]}
    for name, array in (wrong | {"good": good}).items():
        np.save(tmp_path / f"{len(name)}.npy", array)
    faults = []
    assert list(ivtorch.embed(frame_extractor, tmp_path, faults.append)) == [f"{tmp_path}/4.npy"]
    for message in "NaN", "NumPy":
        assert any(message in str(fault) for fault in faults)
    for message in "transpose", "not empty":
        with pytest.raises(ivtorch.InputError, match=message):
            ivtorch.embed(frame_extractor, [wrong[message]])
    scp = write_archive(tmp_path, {"a": good, "b": good})
    (tmp_path / "feats.ark").write_bytes((tmp_path / "feats.ark").read_bytes()[:-8])
    assert list(ivtorch.embed(frame_extractor, scp, faults.append)) == ["a"]
    assert "line 2: b: is cut off" in str(faults[-1])


def test_audio_and_frames_are_not_mistaken(frame_extractor, of_frames, of_audio):
    with pytest.raises(ivtorch.InputError, match="takes precomputed frames, not audio"):
        ivtorch.embed(frame_extractor, of_audio)
    with pytest.raises(ivtorch.InputError, match="the model takes audio"):
        ivtorch.embed(ivtorch.fit_extractor(of_audio, config=tiny_config()), of_frames)


def test_the_commands_train_on_frames(of_frames, matrices, tiny_yaml, tmp_path, capsys):
    model, long = tmp_path / "model", tmp_path / "long.npy"
    np.save(long, np.concatenate([x for key, x in matrices.items() if key < "s1"] * 3)[:-1])
    options = "--config", tiny_yaml, "--frame-rate", 25, "--unlabelled", long
    assert not run(capsys, "train", of_frames, "--out", model, *options).failure
    rows = run(capsys, "tag", model, of_frames / "feats.scp").rows()
    assert [(row["path"], row["labels"]) for row in rows] == [(x, x[:2]) for x in matrices]
    events = run(capsys, "detect", model, long).rows("\t")
    assert {event["event_label"] for event in events} == {"s0"}
    assert float(events[-1]["offset"]) == pytest.approx(len(np.load(long)) / 25, abs=1)
    assert not run(capsys, "evaluate", model, of_frames, "--out", tmp_path / "report").failure
    assert not run(capsys, "detect", model, of_frames, "--out", tmp_path / "found").failure
    assert len(list(Path(tmp_path / "found").glob("*.tsv"))) == len(matrices) + 1
    os.utime(of_frames / "feats.ark", (0, 0))
    again = run(capsys, "detect", model, of_frames, "--out", tmp_path / "found")
    assert f"{len(matrices)} recordings to do" in again.err
