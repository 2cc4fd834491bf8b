"""Kaldi's models, against a textbook form and, where it is installed, against Kaldi."""

import gzip
import shutil
import struct
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import relative_error, run
from scipy.special import softmax
from scipy.stats import multivariate_normal

import ivtorch
from ivtorch.data.archives import list_archive, read_array
from ivtorch.functional.batches import pad
from ivtorch.inference.kaldi import import_kaldi
from ivtorch.models.fitting import fit_extractor
from ivtorch.runtime.errors import InputError

C, D, R, OFFSET = 3, 4, 5, 30.0


class Triangle(np.ndarray):
    """A symmetric matrix, of which Kaldi keeps the lower half."""


def encoded(value, binary):
    if isinstance(value, str) or (not binary and isinstance(value, int | float)):
        return f"{value} ".encode()
    if isinstance(value, int | float):
        return (
            struct.pack("<bi", 4, value) if isinstance(value, int) else struct.pack("<bd", 8, value)
        )
    packed = isinstance(value, Triangle)
    rows = [row[: n + 1] if packed else row for n, row in enumerate(np.atleast_2d(value))]
    if binary:
        kind = "FD"[value.itemsize == 8] + ("P" if packed else " VM"[value.ndim])
        head = [kind, *value.shape[packed:]]
        return b"".join([*(encoded(x, True) for x in head), *(row.tobytes() for row in rows)])
    lines = "\n".join(" ".join(map(str, row.tolist())) for row in rows)
    return ("[" + ("\n" if value.ndim == 2 and rows else " ") + lines + " ]\n").encode()


def kaldi_file(path, binary, *values):
    path.write_bytes(b"\0B" * binary + b"".join(encoded(x, binary) for x in values))
    return path


@pytest.fixture
def model(tmp_path):
    """A random model, its writers, and utterances of it."""
    random = np.random.default_rng(0)
    factors = random.normal(size=(2, C, D, 2 * D))
    precisions, residual = factors @ factors.swapaxes(2, 3) / D
    weights, means = softmax(random.normal(size=C)), 10 + random.normal(size=(C, D))
    loadings = 0.3 * random.normal(size=(C, D, R))
    loadings[..., 0] = (means + 0.2 * random.normal(size=(C, D))) / OFFSET
    utterances = {
        f"u{size}": np.float32(means[random.choice(C, size)] + random.normal(size=(size, D)))
        + np.float32(random.normal(size=D) / 2)
        for size in (1, 40, 300, 2500)
    }

    def used(full):
        return precisions if full else precisions * np.eye(D)

    def ubm(full=True, binary=True):
        scaled = np.float32(np.einsum("cde,ce->cd", used(full), means))
        kind, single = "FullGMM" if full else "DiagGMM", np.float32(precisions)
        rest = ["<MEANS_INVCOVARS>", scaled, "<INV_COVARS>", *single.view(Triangle)]
        rest = rest if full else ["<MEANS_INVVARS>", scaled, "<INV_VARS>", single.diagonal(0, 1, 2)]
        values = [f"<{kind}>", "<WEIGHTS>", np.float32(weights), *rest, f"</{kind}>"]
        return kaldi_file(tmp_path / "final.ubm", binary, *values)

    def extractor(binary=True, w=np.zeros((0, 0)), components=C, signs=1):  # noqa: B008
        values = ["<IvectorExtractor>", "<w>", w, "<w_vec>", weights, "<M>", components]
        values += [*loadings[:components], "<SigmaInv>"]
        values += [*(signs * residual[:components]).view(Triangle), "<IvectorOffset>", OFFSET]
        return kaldi_file(tmp_path / "final.ie", binary, *values, "</IvectorExtractor>")

    def posteriors(frames, full):
        pairs = zip(means, np.linalg.inv(used(full)), strict=True)
        densities = np.stack([multivariate_normal(*x).logpdf(frames) for x in pairs], -1)
        return softmax(np.log(weights) + densities.reshape(-1, C), 1)

    def ivector(frames, full):
        """In Kaldi's own terms, with statistics that are not centred."""
        shares, prior = posteriors(frames, full), OFFSET * np.eye(R)[0]
        linear = np.einsum("cdr,cde,ce->r", loadings, residual, shares.T @ frames)
        quadratic = np.einsum("c,cdr,cde,ces->rs", shares.sum(0), loadings, residual, loadings)
        return np.linalg.solve(np.eye(R) + quadratic, prior + linear) - prior

    features = tmp_path / "feats.ark"
    features.write_bytes(
        b"".join(f"{key} \0B".encode() + encoded(x, True) for key, x in utterances.items())
    )
    parts = {"ubm": ubm, "extractor": extractor, "posteriors": posteriors, "ivector": ivector}
    return SimpleNamespace(**parts, utterances=utterances, features=features)


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "text"])
@pytest.mark.parametrize("full", [True, False], ids=["full", "diagonal"])
def test_an_imported_model_gives_the_textbook_ivectors(model, full, binary, tmp_path, capsys):
    import_kaldi(model.ubm(full, binary), model.extractor(binary), tmp_path / "model")
    expected = np.array([model.ivector(x, full) for x in model.utterances.values()])
    extractor = ivtorch.load_extractor(tmp_path / "model")
    clips = [torch.from_numpy(x).flatten() for x in model.utterances.values()]
    fit_extractor(extractor, clips)
    assert max(map(relative_error, extractor.streams[0](*pad(clips)), expected)) < 1e-3

    out = tmp_path / "vectors.npz"
    assert not run(capsys, "embed", tmp_path / "model", model.features, "--out", out).failure
    cosines = (np.load(out)["ivectors"] * expected).sum(1) / np.linalg.norm(expected, axis=1)
    assert cosines.min() > 0.99999


def test_text_from_a_windows_editor_gives_the_same_model(model):
    files = model.ubm(binary=False), model.extractor(binary=False)
    expected = import_kaldi(*files).state_dict()
    for path in files:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    torch.testing.assert_close(import_kaldi(*files).state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "text"])
def test_a_file_that_is_cut_off_anywhere_is_named(model, binary):
    files = model.ubm(binary=binary), model.extractor(binary)
    for path in files:
        whole = path.read_bytes()
        for size in range(0, len(whole) - 1, 23):
            path.write_bytes(whole[:size])
            with pytest.raises(InputError, match=f"{path.name}: is (cut off|not a Kaldi)"):
                import_kaldi(*files)
        path.write_bytes(whole)


def test_wrong_files_are_named_with_their_cause(model, tmp_path):
    def refused(cause, ubm=None, extractor=None):
        with pytest.raises(InputError, match=cause):
            import_kaldi(ubm or model.ubm(), extractor or model.extractor(), tmp_path / "model")

    def changed(old, new):
        path = model.extractor()
        path.write_bytes(path.read_bytes().replace(old, new, 1))
        return path

    refused("not a Kaldi UBM: it holds an extractor", model.extractor(), model.ubm())
    refused("feats.ark: is not a Kaldi i-vector extractor", None, model.features)
    refused("missing: is not a file", tmp_path / "missing")
    (tmp_path / "ubm.gz").write_bytes(gzip.compress(model.ubm().read_bytes()))
    refused("gunzip", tmp_path / "ubm.gz")
    refused("--use-weights=false", None, model.extractor(w=np.ones((C, R))))
    refused("3 Gaussians of 4 values, and .* has 2 of 4", None, model.extractor(components=2))
    refused("not positive definite", None, model.extractor(signs=-1))
    refused("NaN", None, model.extractor(signs=np.nan))
    huge = encoded(2**31 - 1, True)
    refused("2147483647 Gaussians", None, changed(b"<M> " + encoded(C, True), b"<M> " + huge))
    for kind in b"DM ", b"DP ":
        refused("damaged", None, changed(kind + encoded(D, True), kind + huge))
    assert not (tmp_path / "model").exists()


@pytest.mark.skipif(not shutil.which("ivector-extract"), reason="Kaldi is not installed")
@pytest.mark.parametrize("full", [True, False], ids=["full", "diagonal"])
def test_the_vectors_are_those_of_kaldi(model, full, tmp_path):
    """Kaldi trains the extractor. Some builds cannot align with a full UBM, so SciPy does that."""
    model.ubm(full)
    script = f"gmm-global-get-post --n={C} final.ubm ark:feats.ark ark:post"
    script += "; gmm-global-to-fgmm final.ubm full.ubm"
    if full:
        script = "cp final.ubm full.ubm"
        with (tmp_path / "post").open("w") as file:
            for key, frames in model.utterances.items():
                rows = (enumerate(row) for row in model.posteriors(frames, full))
                print(
                    key, *(f"[ {' '.join(f'{c} {x:.9f}' for c, x in r)} ]" for r in rows), file=file
                )
    script += f"""
        ivector-extractor-init --ivector-dim={R} --use-weights=false full.ubm 0.ie
        ivector-extractor-acc-stats 0.ie ark:feats.ark ark:post sums
        ivector-extractor-est --gaussian-min-count=1 0.ie sums final.ie
        ivector-extractor-copy --binary=false final.ie text.ie
        ivector-extract final.ie ark:feats.ark ark:post ark:vectors.ark"""
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True, capture_output=True)
    for name in "final.ie", "text.ie":
        found = ivtorch.embed(import_kaldi(tmp_path / "final.ubm", tmp_path / name), model.features)
        with (tmp_path / "vectors.ark").open("rb") as file:
            offsets = dict(list_archive(tmp_path / "vectors.ark"))
            assert list(offsets) == list(found)
            for key, offset in offsets.items():
                file.seek(offset)
                expected = read_array(file)
                assert (
                    relative_error(torch.as_tensor(found[key]), expected / np.linalg.norm(expected))
                    < 1e-3
                )
