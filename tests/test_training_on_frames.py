"""A model of precomputed frames is trained on those frames, and on nothing made from them."""

import pytest
import torch
from pytorch_lightning import Trainer

from ivtorch.config import (
    PRECOMPUTED,
    EMConfig,
    ModelConfig,
    StreamConfig,
    TrainingConfig,
    TuningConfig,
)
from ivtorch.data.clips import Clips
from ivtorch.features import Precomputed
from ivtorch.training import ClipDataModule, DetectorModule, fit_detector
from ivtorch.training.batches import Batch

DIM, RATE = 6, 600
MODEL = ModelConfig(RATE, [StreamConfig(PRECOMPUTED, {"dim": DIM}, 2, 4)])
TRAINING = TrainingConfig(
    warm_steps=20, loss_steps=2, l2=[1e-3], em=EMConfig(2, 2), tuning=TuningConfig(epochs=1)
)


def made_up(count):
    """Two classes. Zeros lie at both ends of a clip, and end within a frame."""
    targets = torch.eye(2)[torch.arange(count) % 2]
    frames = [torch.randn(120 + n, DIM) + row[0] for n, row in enumerate(targets)]
    values = [x.flatten() for x in frames]
    for x in values:
        x[:40], x[-40:] = 0, 0
    return Clips(values, targets, ["a", "b"], RATE)


@pytest.fixture
def heard(monkeypatch):
    """Every clip that reaches the features, but for the probes of one second."""
    clips, forward = [], Precomputed.forward

    def noting(self, values, lengths):
        clips.extend(x[:n].numpy().tobytes() for x, n in zip(values, lengths, strict=True))
        clips[:] = [x for x in clips if len(x) != 4 * RATE]
        return forward(self, values, lengths)

    monkeypatch.setattr(Precomputed, "forward", noting)
    return clips


def test_frames_are_learnt_as_they_are(heard):
    clips, unseen = made_up(40), made_up(10)
    detector = fit_detector(clips, MODEL, TRAINING, trainer={"max_epochs": 1}, merge_alike=True)
    assert set(heard) == {x.numpy().tobytes() for x in clips.waveforms}
    assert detector.score_each(unseen.waveforms).argmax(1).equal(unseen.targets.argmax(1))


def test_no_audio_is_made_up_for_a_label_on_every_clip(heard, capsys):
    clips = Clips(made_up(8).waveforms, torch.ones(8, 1), ["a"], RATE)
    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(DetectorModule(MODEL, TRAINING, labels=["a"]), ClipDataModule(clips, TRAINING))
    assert set(heard) == {x.numpy().tobytes() for x in clips.waveforms}
    assert "add clips without it" in capsys.readouterr().err
    assert trainer.model.detector.score_each(clips.waveforms).shape == (8, 1)


def test_a_padded_batch_keeps_whole_frames():
    padded = torch.tensor([[1.0, 2, 3, 4, 0, 0, 0, 0, 0]])
    assert len(Batch.of(padded, 1, frame_dim=3).waveforms[0]) == 6
