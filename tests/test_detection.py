"""The default model, trained on class folders, on recordings of any length."""

from itertools import pairwise

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, brief_config, tone

import ivtorch
from ivtorch.data.audio import read_audio, resample
from ivtorch.inference.scanning import scan_waveforms, tag_each

ONSETS = {"dog": 3.3, "bird": 14.0, "music": 27.6}


@pytest.fixture(scope="module")
def recording(class_folders):
    """A test clip of each class, two seconds long, in faint noise."""
    samples = 0.002 * torch.randn(36 * RATE, generator=torch.Generator().manual_seed(0))
    for label, onset in ONSETS.items():
        clip = read_audio(class_folders / "test" / label / f"{label}9.wav", RATE)
        samples[round(onset * RATE) :][: len(clip)] += clip
    return samples


def test_events_are_found_where_they_are(detector, recording):
    (scan,) = scan_waveforms(detector, [recording])
    assert [event.label for event in scan.events()] == list(ONSETS)
    for event in scan.events():
        assert event.onset == pytest.approx(ONSETS[event.label], abs=0.2)
        assert event.offset == pytest.approx(ONSETS[event.label] + 2, abs=0.2)


def test_sounds_that_overlap_or_follow_each_other_are_both_found(detector, class_folders):
    dog, bird = (
        read_audio(class_folders / "test" / x / f"{x}9.wav", RATE) for x in ("dog", "bird")
    )
    for onset in 6, 8:
        samples = 0.002 * torch.randn(14 * RATE)
        samples[5 * RATE :][: len(dog)] += dog
        samples[onset * RATE :][: len(bird)] += bird
        (scan,) = scan_waveforms(detector, [samples])
        assert [event.label for event in scan.events()] == ["dog", "bird"]
        np.testing.assert_allclose(
            [e[:2] for e in scan.events()], [(5, 7), (onset, onset + 2)], atol=0.5
        )


@pytest.mark.parametrize("lead", [0, 10])
def test_minutes_of_one_class_are_one_event(detector, class_folders, lead):
    music = torch.cat(
        [read_audio(path, RATE) for path in sorted(class_folders.glob("test/music/*"))]
    )
    samples = torch.cat([torch.zeros(lead * RATE), music.repeat(25)])
    (scan,) = scan_waveforms(detector, [samples + 0.01 * torch.randn(len(samples))])
    (event,) = scan.events()
    assert (event.label, event.offset) == ("music", pytest.approx(lead + 150, abs=0.3))
    # With nothing before it, a sound is its own reference until it is certain.
    assert event.onset == pytest.approx(lead, abs=0.3 if lead else 2.1)


def test_a_clip_is_tagged_by_forward_and_a_long_file_by_its_events(detector, recording):
    short, long, quiet = tag_each(
        detector,
        [
            [recording[40_000:90_000]],
            recording[: 20 * RATE].split(12_345),
            [recording[: 3 * RATE].repeat(5)],
        ],
    )
    torch.testing.assert_close(
        short.scores, detector(recording[None, 40_000:90_000])[0], atol=1e-3, rtol=0
    )
    (scan,) = scan_waveforms(detector, [recording[: 20 * RATE]])
    assert long.present.tolist() == [True, True, False]
    assert long.scores[:2].tolist() == pytest.approx(
        [e.score for e in scan.events()[::-1]], abs=1e-3
    )
    assert not quiet.present.any()


def test_a_higher_threshold_only_removes_events(detector, recording, tmp_path):
    soundfile.write(
        path := tmp_path / "farm.wav", recording + 0.05 * torch.randn(len(recording)), RATE
    )
    lists = [
        next(ivtorch.detect(detector, path, threshold=x)).events for x in np.arange(-3, 12, 1.5)
    ]
    assert lists[0]
    assert not lists[-1]
    for lower, higher in pairwise(lists):
        assert {event[:3] for event in higher} <= {event[:3] for event in lower}
        assert all(event.score > 0 for event in lower)


def test_one_brief_class_is_learnt_from_timed_labels_and_a_background_with_a_stray(tmp_path, tiny):
    rng = np.random.default_rng(0)

    def write(name, onsets):
        """Pips of 0.1 s, and knocks that are not labelled."""
        samples = 0.02 * rng.standard_normal(30 * RATE)
        for onset in onsets:
            samples[round(onset * RATE) :][:1600] += tone(0.1, hz=rng.uniform(2000, 2400))
        for onset in rng.uniform(0, 29, 5):
            samples[round(onset * RATE) :][:1600] += 0.2 * rng.standard_normal(1600)
        soundfile.write(tmp_path / name, samples, RATE)
        return [f"{name},{onset},{onset + 0.1},pip" for onset in onsets]

    for side, count in ("train", 5), ("test", 2):
        times = np.arange(1, 29, 3) + rng.random((count, 10))
        rows = [row for n, onsets in enumerate(times) for row in write(f"{side}{n}.wav", onsets)]
        (tmp_path / f"{side}.csv").write_text("\n".join(["path,onset,offset,label", *rows]))
    write("site.wav", [12.0])
    config = brief_config(100)
    config.training.background, config.training.tuning.epoch_clips = False, 4
    config.training.scenes.seconds = 3.2
    config.model.tracker, config.model.streams = config.model.settled_tracker(), tiny.model.streams
    detector = ivtorch.train(tmp_path / "train.csv", None, config, background=tmp_path / "site.wav")
    figures = ivtorch.evaluate(detector, tmp_path / "test.csv").events.figures
    assert figures["collar_f1"][1] > 0.9
    assert figures["onset_error"][1] < 0.05


@pytest.mark.parametrize("seconds", [2, 20])
def test_silence_and_steady_noise_hold_no_events(detector, seconds):
    spectrum = torch.fft.rfft(torch.randn(seconds * RATE))
    slopes = [(torch.arange(len(spectrum)) + 20) ** -slope for slope in (0.0, 0.5, 1.0)]
    sounds = [torch.zeros(seconds * RATE), *(torch.fft.irfft(spectrum * s) for s in slopes)]
    assert not detector.decide(detector.score_each(sounds)).any()
    sounds.append(0.01 + (torch.rand(seconds * RATE) < 0.001) / 2**15)
    for scan in scan_waveforms(detector, sounds):
        assert scan.events() == []
        assert not scan.present.any()


@pytest.mark.parametrize(("gain", "rate"), [(1, RATE), (0.1, RATE), (1, 44100), (1, 8000)])
def test_level_and_sample_rate_do_not_change_the_labels(
    detector, class_folders, tmp_path, gain, rate
):
    originals = sorted(class_folders.glob("test/*/*.wav"))
    for path in originals:
        soundfile.write(
            tmp_path / path.name, resample(gain * read_audio(path, RATE), RATE, rate), rate
        )
    assert [tags.labels for tags in ivtorch.tag(detector, tmp_path)] == [
        [path.parent.name] for path in originals
    ]


def test_an_excerpts_events_are_timed_from_the_start_of_its_file(detector, recording, tmp_path):
    soundfile.write(tmp_path / "farm.wav", recording, RATE)
    (tmp_path / "list.csv").write_text("path,start,end\nfarm.wav,12,18\n")
    (found,) = ivtorch.detect(detector, tmp_path / "list.csv")
    assert (found.path, [event.label for event in found.events]) == ("farm.wav", ["bird"])
    np.testing.assert_allclose(found.events[0][:2], [14, 16], atol=0.2)


@pytest.mark.usefixtures("few_steps")
def test_real_sounds_are_learnt_from_a_few_clips(shared_data, tmp_path):
    for side, part in ("train", slice(12)), ("test", slice(-10, None)):
        rows = [
            f"{path},{folder}"
            for folder in ("applause", "dog", "music", "speech")
            for path in sorted((shared_data / "events" / folder).iterdir())[part]
        ]
        (tmp_path / f"{side}.csv").write_text("\n".join(["path,labels", *rows]))
    evaluation = ivtorch.evaluate(ivtorch.train(tmp_path / "train.csv"), tmp_path / "test.csv")
    assert evaluation.figures["accuracy"][0] > 0.8
