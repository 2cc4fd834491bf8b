"""Pretrained encoders as streams. The encoders here are tiny and random, and lie in folders."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import RATE
from pytorch_lightning import Trainer

import ivtorch
from ivtorch.config import (
    PRETRAINED,
    DetectorConfig,
    EMConfig,
    ModelConfig,
    Resources,
    StreamConfig,
    TrainingConfig,
    TuningConfig,
)
from ivtorch.data.clips import Clips
from ivtorch.features import Pretrained
from ivtorch.features.encoders import Whisper
from ivtorch.functional.batches import pad
from ivtorch.runtime.errors import InputError
from ivtorch.runtime.parsing import parse_config
from ivtorch.training import ClipDataModule, DetectorModule
from ivtorch.workspace import Workspace

transformers = pytest.importorskip("transformers")

WHISPER = {"d_model": 8, "num_mel_bins": 20, "max_source_positions": 500, "vocab_size": 4}
WHISPER |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
WHISPER |= {"decoder_start_token_id": 0, "dropout": 0.5, "init_std": 0.3}
for side in "encoder", "decoder":
    WHISPER |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
WAVE = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
WAVE |= {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WAVE |= {"initializer_range": 0.3}
KINDS = {
    "whisper": WHISPER,
    "wav2vec2": WAVE,
    "wav2vec2 large": WAVE | {"do_stable_layer_norm": True, "feat_extract_norm": "layer"},
    "hubert": WAVE,
    "wavlm": WAVE,
    "data2vec-audio": WAVE,
}
TRAINING = TrainingConfig(
    warm_steps=4, loss_steps=1, l2=[1e-3], background=False, em=EMConfig(1, 1)
)
TRAINING.tuning = TuningConfig(epochs=1, batch_size=6)


def write_encoder(kind, folder):
    config = transformers.AutoConfig.for_model(kind.split()[0], **KINDS[kind])
    model = transformers.AutoModel.from_config(config).eval()
    if kind == "whisper":
        front_end = transformers.WhisperFeatureExtractor(20, chunk_length=10)
    else:
        front_end = transformers.Wav2Vec2FeatureExtractor()
    model.save_pretrained(folder)
    front_end.save_pretrained(folder)
    return model, front_end


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_encoder("whisper", folder := tmp_path_factory.mktemp("encoder"))
    return folder


@pytest.fixture
def heard(monkeypatch):
    """How often the encoder ran on each clip, but for the probes of one second."""
    counts, forward = Counter(), Whisper.forward

    def counting(self, waveforms):
        counts.update(x.numpy(force=True).tobytes() for x in waveforms if len(x) != RATE)
        return forward(self, waveforms)

    monkeypatch.setattr(Whisper, "forward", counting)
    return counts


def model_of(folder, **options):
    stream = StreamConfig(PRETRAINED, {"encoder": folder, **options}, components=2, rank=4)
    return ModelConfig(RATE, [stream], tracker=None)


def clips(count=12):
    waveforms = [torch.randn(4000 + 200 * n).cumsum(0).diff(n=n % 2) / 500 for n in range(count)]
    return Clips(waveforms, torch.eye(2)[torch.arange(count) % 2], ["low", "high"], RATE)


def fit(model, tmp_path):
    module = DetectorModule(model, TRAINING, 0, Workspace(tmp_path / "work"), labels=clips().labels)
    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(module, ClipDataModule(clips(), TRAINING))
    return trainer, module.detector


@pytest.mark.parametrize("kind", KINDS)
def test_the_frames_are_the_librarys_whatever_the_padding(kind, tmp_path):
    model, front_end = write_encoder(kind, tmp_path)
    whisper = kind == "whisper"
    sound = torch.randn(10 * RATE if whisper else RATE // 2)
    sound = (sound - sound.mean()) / sound.std(correction=0) * 0.05
    (given,) = front_end(sound.numpy(), sampling_rate=RATE, return_tensors="pt").values()
    expected = (model.encoder if whisper else model)(given, output_hidden_states=True)
    for layer, frames in {1: expected.hidden_states[1], None: expected.last_hidden_state}.items():
        features = Pretrained(RATE, tmp_path, layer).train()
        found, counts = features(*pad([sound * 7, sound[:3000], sound[:1]]))
        torch.testing.assert_close(found[:1], frames, atol=1e-3, rtol=0)
    alone, _ = features(*pad([sound[:3000]]))
    torch.testing.assert_close(found[1, : counts[1]], alone[0])
    assert counts[1] == 9
    assert counts[2] > 0
    assert found.isfinite().all()


def test_a_long_recording_is_heard_in_pieces_and_at_any_rate(folder):
    sound, features = torch.randn(24 * RATE), Pretrained(RATE, folder)
    whole, counts = features(*pad([sound]))
    pieces, _ = features(*pad(sound.chunk(3)))
    assert counts.tolist() == [24 * 50]
    torch.testing.assert_close(whole[0], pieces.flatten(0, 1), atol=1e-4, rtol=0)
    assert Pretrained(44100, folder)(*pad([torch.zeros(44100)]))[1].tolist() == [50]


def test_a_frozen_encoder_follows_its_module_and_passes_gradients(folder):
    features = Pretrained(RATE, folder).double().requires_grad_(True)
    sound = torch.randn(1, 2000, requires_grad=True)
    frames, _ = features(sound, torch.tensor([2000]))
    frames.square().mul(torch.rand_like(frames)).sum().backward()
    assert frames.dtype == torch.float64
    assert sound.grad.any()
    assert not any(x.requires_grad for x in features.encoder.parameters())


def test_train_runs_it_once_a_clip_and_refers_to_it(folder, heard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, "encoder")
    model, data = model_of("encoder"), clips()
    model.streams.append(StreamConfig(components=2, rank=4))
    # With a limit of its own, the Trainer tunes although there are few validation clips.
    resources = Resources(trainer={"max_epochs": 2})
    trained = ivtorch.train(data, "model", DetectorConfig(model, TRAINING), resources=resources)
    assert list(heard.values()) == [1] * len(data)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["encoder", "model"]
    saved = safetensors.torch.load_file("model/model.safetensors")
    assert [x for x in saved if ".features." in x] == ["extractor.streams.0.features.fingerprint"]

    monkeypatch.chdir("model")
    assert ivtorch.load(".").score_each(data.waveforms).equal(trained.score_each(data.waveforms))
    write_encoder("whisper", tmp_path / "encoder")
    with pytest.raises(InputError, match="other weights than it had in training"):
        ivtorch.load(".")


def test_fitting_an_extractor_runs_it_once_a_clip(folder, heard):
    config = DetectorConfig(model_of(folder), TRAINING)
    ivtorch.fit_extractor(clips().waveforms, config=config, sample_rate=RATE)
    assert list(heard.values()) == [1] * 12


def test_variations_are_heard_if_asked_but_never_kept(folder, heard, tmp_path):
    trainer, _ = fit(model_of(folder, augment=True), tmp_path)
    kept = [torch.load(x) for x in (tmp_path / "work").iterdir() if "-" not in x.name]
    assert sum(len(x) != 50 for x in kept) == 12 < len(heard)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert not any(".encoder." in name for name in torch.load(path)["state_dict"])
    assert DetectorModule.load_from_checkpoint(path).detector.labels == ["low", "high"]


def test_a_tuned_encoder_learns_and_is_saved(folder, tmp_path):
    _, detector = fit(model_of(folder, tune=True), tmp_path)
    ivtorch.save(detector, tmp_path / "model")
    sound = pad([torch.randn(4000)])
    tuned = detector.extractor.streams[0].features(*sound)[0]
    assert ivtorch.load(tmp_path / "model").extractor.streams[0].features(*sound)[0].equal(tuned)
    assert not tuned.allclose(Pretrained(RATE, folder)(*sound)[0], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 3}, "layers are 0 to 2"),
        ({"layer": -1}, "whole number from 0 up"),
        ({"span": 11}, "span must be 0.5 to 10 seconds"),
        ({"encoder": "./nowhere"}, "holds no config.json"),
    ],
)
def test_wrong_settings_are_named(options, message, folder):
    with pytest.raises(InputError, match=message):
        Pretrained(RATE, **{"encoder": folder} | options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "is a bert model, and not one of whisper"),
        ({"encoder_layers": 3}, r"lacks \d+ weights"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "custom code"),
    ],
)
def test_an_unfit_folder_is_refused_and_its_code_never_runs(changes, message, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match=message):
        Pretrained(RATE, tmp_path)


def test_the_config_in_the_docs_adds_a_stream(folder, tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "pretrained.md").read_text(encoding="utf-8")
    (path := tmp_path / "joined.yaml").write_text(page.split("```yaml")[1].split("```")[0])
    model = parse_config(DetectorConfig, [f"--config={path}"])[0].model
    *usual, added = model.streams
    assert (usual, model.settled_tracker()) == (
        ModelConfig().streams,
        ModelConfig().settled_tracker(),
    )
    assert Pretrained(RATE, **added.feature_args | {"encoder": folder}).encoder.depth == 2


def test_the_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'ivtorch\[pretrained\]'"):
        Pretrained(RATE, folder)
