"""Several threads give what one does, and leave the caller's settings alone."""

import threading

import pytest
import torch
from helpers import RATE, tiny_config
from torch import nn

import ivtorch
from ivtorch.runtime.threads import side_by_side, stop_if_abandoned, workers_for
from ivtorch.training.branches import in_branches


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def on_one_and_two_threads(compute):
    try:
        return [(torch.set_num_threads(threads), compute())[1] for threads in (1, 2)]
    finally:
        torch.set_num_threads(1)


@pytest.fixture(scope="module")
def sounds(bank):
    return [(sound.waveform, RATE) for sound in bank.events[::2]]


@pytest.fixture(scope="module")
def extractor(sounds):
    return ivtorch.fit_extractor(sounds, config=tiny_config())


@pytest.mark.usefixtures("two_threads")
def test_work_runs_at_once_in_order_and_in_the_callers_mode():
    both = threading.Barrier(2, timeout=20)

    def work(number):
        both.wait()
        return number, torch.get_num_threads(), torch.is_grad_enabled()

    with torch.no_grad():
        assert list(side_by_side(work, range(6), nn.Identity())) == [
            (n, 1, False) for n in range(6)
        ]
    seen = []
    (later := threading.Thread(target=lambda: seen.append(torch.get_num_threads()))).start()
    later.join()
    assert seen == [torch.get_num_threads()] == [2]


@pytest.mark.usefixtures("two_threads")
def test_an_error_stops_the_other_work():
    begun, stopped = threading.Event(), threading.Event()

    def work(fails):
        if fails:
            begun.wait(20)
            raise KeyError
        begun.set()
        try:
            while not stopped.wait(0.01):
                stop_if_abandoned()
        finally:
            stopped.set()

    with pytest.raises(KeyError):
        list(side_by_side(work, [True, False], nn.Identity()))
    ended = stopped.wait(20)
    stopped.set()
    assert ended


@pytest.mark.usefixtures("two_threads")
def test_what_may_have_state_stays_on_one_thread(extractor):
    class Own(nn.Module):
        pass

    hooked = nn.Linear(1, 1)
    hooked.register_forward_hook(lambda *_: None)
    assert workers_for(extractor) == workers_for(nn.Dropout().eval()) == 2
    assert {workers_for(nn.Sequential(x)) for x in (Own(), nn.Dropout(), hooked)} == {1}
    with torch.autocast("cpu"):
        assert workers_for(extractor) == 1


def test_em_gives_the_same_extractor(sounds, extractor, two_threads):
    ours = ivtorch.embed(ivtorch.fit_extractor(sounds, config=tiny_config()), sounds[:3])
    torch.testing.assert_close(ours, ivtorch.embed(extractor, sounds[:3]), atol=1e-3, rtol=0)


def test_branches_give_the_same_gradient(extractor):
    clips = list(torch.randn(9, RATE))

    def gradient():
        rows = in_branches(lambda some: extractor(torch.stack(some)), clips, extractor)
        loss = (rows.cumsum(0) * torch.arange(rows.shape[1])).sin().sum()
        return rows.grad_fn.name(), torch.autograd.grad(loss, list(extractor.parameters()))

    (plain, expected), (branched, found) = on_one_and_two_threads(gradient)
    assert "Branches" in branched
    assert "Branches" not in plain
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 1e-2 * theirs.norm()


def test_a_long_recording_has_the_same_events(detector, sounds, monkeypatch):
    monkeypatch.setattr("ivtorch.inference.tracks._KEPT", 16.0)
    monkeypatch.setattr("ivtorch.models.streaming._BATCH_SECONDS", 16)
    long = torch.cat([x for x, _ in sounds] * 2)[: 70 * RATE]
    audio = [(long, RATE), sounds[0], (long[:0], RATE), sounds[9]]
    faults = []
    one, two = on_one_and_two_threads(lambda: list(ivtorch.detect(detector, audio, faults.append)))
    assert [x.path for x in two] == ["audio[0]", "audio[1]", "audio[3]"]
    assert len(faults) == 2
    assert one[0].scan.duration == 70
    for ours, theirs in zip(two, one, strict=True):
        torch.testing.assert_close(ours.scan.tracks, theirs.scan.tracks, atol=1e-3, rtol=0)
