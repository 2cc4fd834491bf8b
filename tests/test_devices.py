"""Every stage on another device: the meta device anywhere, and a real card where there is one."""

import copy
from contextlib import contextmanager

import pytest
import torch
from helpers import RATE, clustered_frames, relative_error, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ivtorch.config import ModelConfig
from ivtorch.detector import Detector
from ivtorch.em import em_step, fit_em
from ivtorch.functional.batches import pad
from ivtorch.inference.scanning import scan_waveforms
from ivtorch.losses import MFoM
from ivtorch.metrics import Ranking
from ivtorch.models import GMM, HMM, Statistics, TotalVariability
from ivtorch.training import fit_detector


class OneDevice(TorchDispatchMode):
    """CUDA's rule, which some meta kernels skip: only scalars and indices may be on the CPU."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor) and x.ndim]
        if function.overloadpacket.__name__ not in ("copy_", "index", "index_put", "index_put_"):
            assert len({x.device for x in tensors}) <= 1, f"{function} mixes devices"
        return function(*args, **(kwargs or {}))


def em_cases():
    frames = clustered_frames(2000)
    fit_em(gmm := GMM(5, 4), [frames], 2)
    with torch.no_grad():
        statistics = gmm.statistics(frames.view(40, 50, 4), torch.full((40,), 50), order=2)
    cases = [(gmm, frames), (HMM(2, 2, 4), pad(frames[:30].split([20, 10])))]
    cases += [(TotalVariability(5, 4, 3, residual), statistics) for residual in (False, True)]
    for model, batch in cases:
        fit_em(model, [batch], 2)
    return cases


def moved(batch, device):
    if isinstance(batch, Statistics):
        return Statistics(*(field.to(device) for field in batch))
    return batch.to(device) if isinstance(batch, torch.Tensor) else (batch[0].to(device), batch[1])


def test_the_rule_catches_a_stray_tensor():
    with OneDevice(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, 2, device="meta") @ torch.ones(2, 2)


def test_em_needs_no_cpu_tensor_and_no_value_on_the_host():
    for model, batch in em_cases():
        model, batch = model.to("meta"), moved(batch, "meta")
        with OneDevice():
            assert em_step(model, [batch]).is_meta


@pytest.mark.parametrize(
    ("backend", "pooling"),
    list(
        zip(
            ["MLP", "PLDA", "Cosine", "GaussianKernel", "Linear"],
            ["logsumexp", "attention", "mean"] * 9,
            strict=False,
        )
    ),
)
def test_a_training_step_needs_no_cpu_tensor_and_no_value_on_the_host(backend, pooling):
    streams = [*tiny_config().model.streams, ModelConfig().streams[-1]]
    config = ModelConfig(
        streams=streams, words=8, backend=f"ivtorch.backends.{backend}", pooling=pooling, eta=2
    )
    detector = Detector(config, ["a", "b"]).to("meta")
    waveforms, lengths = pad([torch.zeros(n) for n in (300, 7 * RATE)], torch.device("meta"))
    with OneDevice():
        scores = detector(waveforms.requires_grad_(), lengths)
        MFoM()(scores, torch.ones_like(scores)).backward()
    assert waveforms.grad.is_meta


@contextmanager
def precision(name):
    torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(name)
    try:
        with torch.autocast("cuda", half, enabled=half is not None):
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
@pytest.mark.parametrize("mode", ["float32", "tf32", "bf16", "fp16"])
class TestCudaAgainstCpu:
    def test_em(self, mode):
        for model, batch in em_cases():
            other = copy.deepcopy(model).cuda()
            em_step(model, [batch])
            with precision(mode):
                em_step(other, [moved(batch, "cuda")])
            torch.testing.assert_close(
                other.cpu().state_dict(), model.state_dict(), atol=1e-3, rtol=1e-3
            )

    def test_each_stage_and_the_gradient(self, mode, detector, bank):
        def stages(device):
            model = copy.deepcopy(detector).to(device)
            waveforms, lengths = pad([bank.events[20].waveform, bank.noises[0].waveform], device)
            ivectors = model.extractor(waveforms.requires_grad_(), lengths)
            aligned = model.extractor.align(waveforms, lengths, None)
            exact = [features[1] for features, _ in model.extractor.features(waveforms, lengths)]
            exact += [*(statistics.sums for statistics in aligned), ivectors]
            gradient = torch.autograd.grad(ivectors[:, ::7].sum(), waveforms)[0]
            return [x.cpu() for x in exact], [gradient.cpu(), model(waveforms, lengths).cpu()]

        exact, rough = stages(torch.device("cpu"))
        with precision(mode):
            found_exact, found_rough = stages(torch.device("cuda"))
        assert max(map(relative_error, found_exact, exact)) < 1e-3
        assert max(map(relative_error, found_rough, rough)) < 0.02

    def test_scanning(self, mode, detector, bank):
        recording = torch.cat([sound.waveform for sound in bank.events[12:48:4]])
        (expected,) = scan_waveforms(detector, [recording])
        with precision(mode):
            (found,) = scan_waveforms(copy.deepcopy(detector).cuda(), [recording])
        assert relative_error(found.tracks, expected.tracks) < 0.02

    def test_training(self, mode, mixtures, tiny):
        train, test = (side.clips(-6) for side in mixtures)

        def merit(**trainer):
            detector = fit_detector(train, tiny.model, tiny.training, trainer=trainer)
            return Ranking(6)(detector.score_each(test.waveforms), test.targets)[
                "mean_average_precision"
            ]

        expected = merit(accelerator="cpu")
        with precision("tf32" if mode == "tf32" else "float32"):
            mixed = {"bf16": "bf16-mixed", "fp16": "16-mixed"}.get(mode, "32-true")
            assert merit(accelerator="cuda", precision=mixed) == pytest.approx(expected, abs=0.05)
