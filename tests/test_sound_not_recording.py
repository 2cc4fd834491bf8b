"""The sample rate follows the sounds, and a model learns neither padding nor a band limit."""

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, brief_config, tiny_config

import ivtorch
from ivtorch.data.audio import resample
from ivtorch.data.augmentation import background_clips
from ivtorch.data.band_limits import share_band_limits
from ivtorch.data.bands import Band
from ivtorch.data.clips import Clips
from ivtorch.data.entries import Entry
from ivtorch.data.manifest import Manifest, list_labelled
from ivtorch.data.sample_rate import choose_sample_rate
from ivtorch.data.silence import trim_padding, without_padding
from ivtorch.inference.scanning import tag_waveforms
from ivtorch.runtime.waveforms import Deferred, loaded
from ivtorch.training import fit_detector

BRIEF = ["--model.tracker=null", "--training.tuning.epochs=0"]


def sound(kind, rate, rng, seconds=1.0):
    """In faint noise: sweeps between two pitches, or a named sound."""
    time = np.arange(round(seconds * rate)) / rate
    phase, white = (time * rng.uniform(5, 7)) % 1, rng.normal(0, 0.1, len(time))
    pulses = np.sin(np.pi * np.minimum(3 * phase, 1)) ** 2
    if kind == "claps":
        samples = white * pulses
    elif kind == "hiss":
        samples = white
    elif kind == "barks":
        samples = pulses * sum(0.2 * np.sin(3000 * n * time) / n for n in range(1, 40))
    elif kind == "cricket":
        samples = 0.1 * np.sin(2 * np.pi * 12000 * time)
    else:
        pitch = np.interp(phase, [0, 1 / 3], kind) * rng.uniform(0.98, 1.02)
        samples = 0.1 * pulses * np.sin(2 * np.pi * pitch.cumsum() / rate)
    return torch.tensor(samples + rng.normal(0, 0.001, len(time)), dtype=torch.float32)


def write_classes(folder, classes, count=3, seed=0, change=lambda samples, rate: samples):
    rng = np.random.default_rng(seed)
    for label, (kind, rate) in enumerate(classes):
        (folder / str(label)).mkdir(parents=True)
        for n in range(count):
            samples = change(sound(kind, rate, rng), rate)
            soundfile.write(folder / str(label) / f"{label}-{n}.wav", samples, rate)
    return list_labelled(folder)


def narrowed(samples, rate=RATE):
    return resample(resample(samples, rate, 8000), 8000, rate)


@pytest.mark.parametrize(
    ("classes", "rate"),
    [
        ([("claps", 44100), ("barks", 44100), ("hiss", 96000), ((2000, 5000), 48000)], 16000),
        ([((6000, 7900), 16000), ((2000, 3500), 16000)], 16000),
        ([((7000, 11000), 44100), ("claps", 16000)], 32000),
        ([("cricket", 44100), ("claps", 44100)], 32000),
        ([((27000, 24000), 256000), ((52000, 44000), 256000)], 128000),
        ([("claps", 8000), ("hiss", 44100)], 8000),
        ([("claps", 8000), ((5000, 6000), 44100)], 16000),
        ([("claps", 8000), *[("hiss", 16000)] * 4], 16000),
    ],
    ids=["broadband", "16 kHz", "bird", "insect", "bats", "phone", "phone, bird", "one of five"],
)
def test_the_rate_follows_the_sounds(tmp_path, classes, rate):
    choice = choose_sample_rate(write_classes(tmp_path, classes))
    assert (choice.rate, bool(choice.reason)) == (rate, rate != RATE)


def test_a_band_limit_is_found_whatever_the_header_says(tmp_path):
    manifest = write_classes(tmp_path, [("claps", 44100)], change=narrowed)
    assert choose_sample_rate(manifest) == (8000, "the recordings of '0' end at 4 kHz")


def test_timed_bats_are_found_under_gusts_and_a_bad_file_is_left_to_the_reader(tmp_path):
    rng, rate = np.random.default_rng(0), 192000
    night = torch.cat([sound((200, 400), rate, rng) for _ in range(20)]) * 5
    night[18 * rate : 19 * rate] += sound((42000, 38000), rate, rng) / 5
    soundfile.write(tmp_path / "night.wav", night, rate)
    bat = Entry("night", tmp_path / "night.wav", ("bat",), 18, 19, event=True)
    missing = Entry("gone", tmp_path / "gone.wav", ("bat",))
    assert choose_sample_rate(Manifest([bat, missing])).rate == 96000


def test_real_everyday_sounds_stay_at_16_khz(shared_data):
    assert choose_sample_rate(list_labelled(shared_data / "events")).rate == RATE


def test_ultrasonic_calls_are_learnt_at_the_chosen_rate(tmp_path):
    bats = [((27000, 24000), 256000), ((52000, 44000), 256000)]
    rate = choose_sample_rate(write_classes(tmp_path / "train", bats, 5)).rate
    write_classes(tmp_path / "test", bats, 4, seed=1)
    config = tiny_config(*BRIEF, f"--model.sample_rate={rate}")
    found = ivtorch.tag(ivtorch.train(tmp_path / "train", None, config), tmp_path / "test")
    assert [tags.labels for tags in found] == [["0"]] * 4 + [["1"]] * 4


def test_no_labelled_copy_loses_an_ultrasonic_call():
    call = sound((52000, 44000), 128000, np.random.default_rng(0), 0.2)
    copies = background_clips(Clips([call] * 3, torch.ones(3, 1), ["bat"], 128000), 0.2, 0)
    for copy in copies.subset(copies.targets[:, 0].nonzero()).waveforms:
        assert Band.of(loaded(copy).numpy(), 128000).sound > 44000


@pytest.mark.parametrize("size", [700, RATE, 10 * RATE])
def test_padding_goes_and_pauses_stay_in_training_and_in_a_stream(size):
    clip = torch.cat([torch.rand(999) + 1, torch.zeros(RATE), torch.rand(999) + 1])
    brief, silent = torch.nn.functional.pad(clip, (5, 5)), torch.zeros(RATE)
    padded = torch.nn.functional.pad(clip, (3000, 2 * RATE))
    given, expected = [padded, brief, silent], [clip, brief, silent]
    streamed = [torch.cat(list(without_padding(x.split(size), RATE))) for x in given]
    assert all(map(torch.equal, streamed, expected))

    given += [Deferred(len(padded), lambda: padded), padded]
    clips = Clips(given, torch.ones(5, 1), ["a"], RATE, events=[None] * 4 + [[]])
    trimmed = trim_padding(clips).waveforms
    assert all(map(torch.equal, map(loaded, trimmed), [*expected, clip, padded]))
    assert len(trimmed[3]) == len(clip)


def test_a_label_is_not_known_by_its_band_limit(monkeypatch):
    rng = np.random.default_rng(0)

    def side(count, narrow):
        """Two hisses that differ a little, in how deeply they pulse."""
        kinds = [n % 2 for n in range(count)]
        hisses = [sound("hiss", RATE, rng) + (0.5 + x) * sound("claps", RATE, rng) for x in kinds]
        waveforms = [narrowed(x) if k == narrow else x for x, k in zip(hisses, kinds, strict=True)]
        return Clips(waveforms, torch.eye(2)[kinds], ["a", "b"], RATE)

    def accuracy(clips):
        config = tiny_config(*BRIEF)
        heard = [resample(x, RATE, clips.sample_rate) for x in test.waveforms]
        scores, _ = tag_waveforms(fit_detector(clips, config.model, config.training), heard)
        return (scores.argmax(1) == test.targets.argmax(1)).float().mean()

    train, test = side(32, 0), side(20, 1)
    assert accuracy(train) > 0.75
    with monkeypatch.context() as unshared:
        unshared.setattr("ivtorch.training.data.share_band_limits", lambda clips, seed: clips)
        assert accuracy(train) < 0.6
    at_8_khz = [resample(x, RATE, 8000) for x in train.waveforms]
    assert accuracy(Clips(at_8_khz, train.targets, train.labels, 8000)) > 0.9


def test_sharing_limits_spares_equal_labels_and_high_sounds():
    rng = np.random.default_rng(0)
    birds, claps = ([sound(x, RATE, rng) for _ in range(8)] for x in ((5000, 6000), "claps"))
    targets = torch.eye(2).repeat_interleave(8, 0)
    equal = Clips(birds + claps, targets, ["bird", "claps"], RATE)
    assert share_band_limits(equal, 0) is equal
    deferred = [Deferred(RATE, lambda x=x: narrowed(x)) for x in claps]
    shared = share_band_limits(Clips(birds + deferred, targets, equal.labels, RATE), 0).waveforms
    assert all(map(torch.equal, shared[:8], birds))
    assert {Band.of(loaded(x).numpy(), RATE).limit for x in shared[8:]} == {4000, 8000}


def test_one_class_alone_rejects_other_sounds_and_claims_no_clip_metrics(bank):
    dogs = [(x.waveform, "dog") for x in bank.events if x.label == "dog"]
    others = [x.waveform for x in bank.events if x.label != "dog"]
    config = brief_config()
    config.model.tracker, config.training.background, config.training.folds = None, False, 3
    detector = ivtorch.train(dogs[:9], config=config, sample_rate=RATE)
    assert detector.validation == {}
    assert tag_waveforms(detector, [x for x, _ in dogs[9:]]).present.all()
    assert tag_waveforms(detector, others).present.float().mean() < 0.2
