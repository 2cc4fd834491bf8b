import numpy as np
import pytest
import scipy.fft
import torch
import torchaudio
from helpers import RATE, tone

from ivtorch.config import ModelConfig
from ivtorch.data.audio import resample
from ivtorch.features import MFCC, LogMel, Patches
from ivtorch.functional.batches import pad
from ivtorch.functional.sequences import sliding_mean
from ivtorch.runtime.errors import InputError
from ivtorch.runtime.plugins import construct


def one(module, waveform):
    values, lengths = module(*pad([waveform]))
    return values[0, : lengths[0]]


def textbook_log_mel(samples, bands):
    frames = np.lib.stride_tricks.sliding_window_view(samples.double().numpy(), 400)[::160]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:400], 512)) ** 2
    mel = power @ torchaudio.functional.melscale_fbanks(257, 20, 8000, bands, RATE).double().numpy()
    return np.log(mel / mel.mean() + 1e-4)


def test_mfcc_matches_the_textbook_form():
    waveform = torch.randn(RATE) * torch.linspace(0, 1, RATE)
    cepstra = torch.from_numpy(scipy.fft.dct(textbook_log_mel(waveform, 40), norm="ortho")[:, :13])
    slope = torchaudio.functional.compute_deltas(cepstra.T)
    expected = torch.cat([cepstra.T, slope, torchaudio.functional.compute_deltas(slope)]).T
    torch.testing.assert_close(one(MFCC(), waveform).double(), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("bands", [64, 77, 100])
def test_many_bands_match_the_textbook_form_and_have_a_gradient(bands):
    waveform = torch.randn(RATE, requires_grad=True)
    found = one(LogMel(bands=bands), waveform)
    np.testing.assert_allclose(
        found.detach(), textbook_log_mel(waveform.detach(), bands), atol=1e-4
    )
    assert torch.autograd.grad(found.sum(), waveform)[0].any()


def test_patches_are_two_dimensional_dcts_with_their_position():
    waveform = torch.randn(RATE)
    patches = one(Patches(bands=32), waveform).unflatten(0, (-1, 8))
    block = textbook_log_mel(waveform, 32)[12:28, 20:24]
    expected = scipy.fft.dctn(block, norm="ortho")[:9, :2].flatten()
    expected[0] = 5
    np.testing.assert_allclose(patches[3, 5], expected, atol=1e-4)


@pytest.mark.parametrize("stream", ModelConfig().streams, ids=range(10))
def test_a_clip_ignores_its_padding_its_neighbours_and_its_gain(stream):
    module = construct(stream.features, **stream.feature_args)
    clips = [torch.randn(size) for size in (342, 9000, 6 * RATE, 7 * RATE)]
    values, lengths = pad(clips)
    values[:3, 6 * RATE :] = values[:2, 9000:] = values[0, 342:] = 100
    together, counts = module(values, lengths)
    for clip, found, count in zip(clips, together, counts, strict=True):
        torch.testing.assert_close(found[:count], one(module, 0.01 * clip), atol=2e-3, rtol=0)


def test_sliding_mean_keeps_its_span_inside_the_clip():
    values = torch.arange(10.0)[None, :, None]
    found = sliding_mean(values, torch.tensor([8]), 3)[0, :8, 0]
    assert found.tolist() == [1, 1, 2, 3, 4, 5, 6, 6]


@pytest.mark.parametrize("rate", [8000, 32000])
def test_settings_in_seconds_and_hertz_mean_the_same_at_any_rate(rate):
    waveform = torch.from_numpy(tone(hz=1000))
    usual = one(LogMel(RATE, max_hz=3500), waveform)
    other = one(LogMel(rate, max_hz=3500), resample(waveform, RATE, rate))
    torch.testing.assert_close(other[5:-5], usual[5:-5], atol=0.05, rtol=0)


def test_digital_silence_has_finite_values_and_gradients():
    waveform = torch.zeros(RATE, requires_grad=True)
    features = one(MFCC(), waveform)
    features.square().sum().backward()
    assert features.isfinite().all()
    assert waveform.grad.isfinite().all()


def test_impossible_settings_are_named():
    with pytest.raises(InputError, match="cepstra"):
        MFCC(cepstra=41)
