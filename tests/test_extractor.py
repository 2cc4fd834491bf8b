import copy
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from helpers import RATE, relative_error, tiny_config
from torch import nn

from ivtorch.detector import Detector
from ivtorch.functional.batches import batch_indices, pad
from ivtorch.models import Extractor
from ivtorch.models.extraction import recording_ivectors
from ivtorch.models.fitting import fit_extractor


@pytest.fixture(scope="module")
def extractor(bank):
    config = tiny_config()
    extractor = Extractor(config.model)
    fit_extractor(extractor, [sound.waveform for sound in bank.events], config.training.em)
    return extractor


def test_a_clip_gives_the_same_vectors_alone_and_beside_a_loud_long_one(extractor, bank):
    clip, loud = 0.001 * bank.events[20].waveform, 100 * torch.randn(9 * RATE)
    alone = extractor.embed(clip[None])
    beside = extractor.embed(*pad([loud, clip])).select(torch.tensor([1]))
    torch.testing.assert_close(beside, alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        extractor(*pad([loud, clip]))[1], alone.clips[0, :20], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("clip", [torch.randn(342), torch.randn(1), torch.zeros(RATE)], ids=len)
def test_tiny_and_silent_clips_get_finite_scores_and_gradients(detector, clip):
    waveform = clip[None].clone().requires_grad_()
    scores = detector(waveform)
    assert scores.isfinite().all()
    assert torch.autograd.grad(scores.sum(), waveform)[0].isfinite().all()


@pytest.mark.parametrize("pooling", ["logsumexp", "attention", "mean"])
def test_gradient_from_the_scores_to_the_waveform(extractor, pooling):
    model = replace(extractor.config, pooling=pooling, window=0.1, window_hop=0.05)
    detector = Detector(model, ["a", "b"]).eval()
    detector.extractor.load_state_dict(extractor.state_dict())
    for head in detector.each_head():
        nn.init.normal_(head.backend.weight)
    waveforms = torch.randn(2, 4000, dtype=torch.float64, requires_grad=True)
    lengths = torch.tensor([4000, 3000])
    assert torch.autograd.gradcheck(
        lambda x: detector.double()(x, lengths), waveforms, fast_mode=True
    )
    detector(waveforms, lengths).sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in detector.extractor.parameters())


def test_reduced_precision_settings_change_neither_ivectors_nor_gradients(extractor, bank):
    def ivectors_and_gradient():
        waveforms = bank.events[0].waveform[None].clone().requires_grad_()
        ivectors = extractor(waveforms)
        return ivectors, torch.autograd.grad(ivectors[0, 0], waveforms)[0]

    expected = ivectors_and_gradient()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            found = ivectors_and_gradient()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert max(map(relative_error, found, expected)) < 1e-5


def test_batches_cover_every_clip_and_waste_little():
    clips = [torch.empty(size) for size in torch.randint(1, 500_000, (200,))]
    batches = batch_indices(clips)
    assert sorted(index for batch in batches for index in batch) == list(range(200))
    padded = sum(len(batch) * max(len(clips[i]) for i in batch) for batch in batches)
    assert padded < 1.25 * sum(map(len, clips))


def test_a_long_recording_is_extracted_in_parts_and_keeps_its_place(extractor, bank):
    long = torch.cat([sound.waveform for sound in bank.events]).repeat(3)
    recordings = [long[:RATE], long, long[RATE : 3 * RATE]]
    found = list(recording_ivectors(extractor, [x.split(100_000) for x in recordings]))
    errors = [
        relative_error(a, extractor(x[None])[0]) for a, x in zip(found, recordings, strict=True)
    ]
    assert max(errors[0], errors[2]) < 1e-4
    assert 0 < errors[1] < 0.05


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_is_an_ordinary_layer_under_someone_elses_trainer(extractor, bank, tmp_path):
    class Network(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(copy.deepcopy(extractor), nn.Linear(20, 6))

        def training_step(self, batch):
            self.log("loss", loss := nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    pairs = [(sound.waveform, bank.labels.index(sound.label)) for sound in bank.events]
    trainer = pl.Trainer(
        max_epochs=4, default_root_dir=tmp_path, precision="bf16-mixed", accelerator="cpu"
    )
    trainer.fit(Network(), torch.utils.data.DataLoader(pairs, 24, shuffle=True))
    restored = Network.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert trainer.callback_metrics["loss"] < 1.7
    before, after = (x.streams[0].variability.matrix for x in (extractor, restored.layers[0]))
    assert not before.allclose(after)
