"""Mixing, splits, augmentation and ESC-50."""

import hashlib
import zipfile

import numpy as np
import pytest
import torch
from helpers import RATE, tone

from ivtorch.config import AugmentationConfig
from ivtorch.data.augmentation import augment
from ivtorch.data.clips import Clips
from ivtorch.experiments.bank import Bank, Sound
from ivtorch.experiments.esc50 import COMMIT, download_esc50, list_esc50
from ivtorch.experiments.mixing import plan_mixtures
from ivtorch.runtime.errors import InputError


def sources(segments):
    return {part.sound.source for s in segments for part in (s.noise, *s.events)}


def test_no_source_is_on_both_sides_or_in_two_folds(bank):
    noises = [
        Sound(s.waveform, s.label, e.source)
        for s, e in zip(bank.noises, bank.events[::3], strict=False)
    ]
    train, test = plan_mixtures(Bank(bank.events, noises, RATE), 1374, seed=1)
    assert (len(train.segments), len(test.segments)) == (687, 687)
    assert not sources(train.segments) & sources(test.segments)
    groups = {segment.group for segment in train.segments}
    folds = [sources(s for s in train.segments if s.group == group) for group in groups]
    assert len(folds) > 1
    assert sum(map(len, folds)) == len(sources(train.segments))
    counts = np.bincount([len(s.events) for s in (*train.segments, *test.segments)]) / 1374
    np.testing.assert_allclose(counts, [0.2, 0.4, 0.4], atol=0.04)


@pytest.mark.parametrize("snr", [10, 0])
@pytest.mark.parametrize(
    "event", [tone(0.3), np.pad(tone(0.2), (3 * RATE, RATE))], ids=["brief", "mostly silent"]
)
def test_the_snr_is_the_one_asked_for(bank, event, snr):
    events = [Sound(torch.from_numpy(event), "beep", source) for source in "ab"]
    mixtures, _ = plan_mixtures(Bank(events, bank.noises, RATE), 20, seed=0)
    segment = next(segment for segment in mixtures.segments if segment.events)
    mixture, noise, (placed,) = segment.render(snr), segment.noise.unit_power(), segment.events
    inside = torch.zeros(len(noise), dtype=torch.bool)
    inside[placed.onset : placed.onset + placed.length] = True
    noise *= mixture[~inside].norm() / noise[~inside].norm()
    ratio = (mixture - noise)[inside].square().mean() / noise.square().mean()
    assert 10 * ratio.log10() == pytest.approx(snr, abs=0.1)
    assert mixture.abs().max() < 1


def test_a_class_with_one_source_is_named(bank):
    with pytest.raises(InputError, match=r"class 'applause'.*two sources"):
        plan_mixtures(Bank(bank.events[11:], bank.noises, RATE), 100, seed=0)


@pytest.mark.parametrize("seed", range(5))
def test_validation_keeps_groups_whole_and_every_class_in_training(seed):
    targets = (torch.rand(120, 12) < torch.logspace(-2, -0.5, 12)).float()
    groups = np.random.default_rng(seed).integers(40, size=120).astype(str)
    held = Clips([None] * 120, targets, list("abcdefghijkl"), RATE, groups).held_out(5, seed)
    assert 12 <= held.sum() <= 36
    assert not set(groups[held]) & set(groups[~held])
    assert torch.equal(targets[~held].any(0), targets.any(0))


def test_augmentation_moves_pitch_and_joins_the_labels_of_what_it_sums():
    tones = [torch.from_numpy(tone(2, hz=hz)) for hz in (500, 3000)]
    clips, pitches, sums = Clips(tones, torch.eye(2), ["low", "high"], RATE), set(), 0
    for seed in range(20):
        waveform, targets = augment(clips, 0, AugmentationConfig(), [seed])
        waveform = waveform.load()
        power = torch.fft.rfft(waveform).abs().square()
        low, high = power.chunk(4)[:2]
        assert targets.tolist() == [1, float(high.sum() > 0.01 * low.sum())]
        pitches.add(round(int(low.argmax()) * RATE / len(waveform)))
        sums += targets[1]
    assert 0 < sums < 20
    assert 430 < min(pitches) < 480 < 520 < max(pitches) < 580


def test_esc50_is_downloaded_once_and_checked(tmp_path, server):
    table = "filename,fold,target,category,esc10,src_file,take\n1-7-A-0.wav,1,0,dog,True,7,A\n"
    with zipfile.ZipFile(tmp_path / "esc.zip", "w") as archive:
        archive.writestr(f"ESC-50-{COMMIT}/meta/esc50.csv", table)
        archive.writestr(f"ESC-50-{COMMIT}/audio/1-7-A-0.wav", "")
    cache, url = tmp_path / "cache", f"{server.url}/esc.zip"
    with pytest.raises(InputError, match="MD5"):
        download_esc50(cache, url)
    assert list(cache.iterdir()) == []
    for _ in range(2):
        folder = download_esc50(cache, url, hashlib.md5(table.encode()).hexdigest())
    assert server.requests == ["/esc.zip"] * 2
    assert list_esc50(folder).files[0][1:] == ("dog", "fs7")
