"""The default model, trained on class folders, on recordings of any length."""

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE

import ivtorch
from ivtorch.data.audio import read_audio, resample
from ivtorch.inference.scanning import scan_each, scan_waveforms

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
        assert event.onset == pytest.approx(ONSETS[event.label], abs=0.75)
        assert event.offset == pytest.approx(ONSETS[event.label] + 2, abs=0.75)


def test_streaming_gives_the_scores_of_the_whole_recording(detector, recording):
    (whole,) = scan_waveforms(detector, [recording])
    short, streamed = scan_each(detector, [[recording[:70_000]], recording.split(12_345)])
    torch.testing.assert_close(streamed.tracks, whole.tracks, atol=1e-3, rtol=0)
    torch.testing.assert_close(streamed.scores, whole.scores, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        short.scores, detector(recording[None, :70_000])[0], atol=1e-3, rtol=0
    )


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
    np.testing.assert_allclose(found.events[0][:2], [14, 16], atol=0.75)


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
