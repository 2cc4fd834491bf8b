"""Working from disk, in parts, and after a kill gives what one plain run gives."""

import errno
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import pytorch_lightning as pl
import soundfile
import torch
from forks import run_script
from helpers import RATE, relative_error, tiny_config
from torch.overrides import TorchFunctionMode

import ivtorch
from ivtorch.data.clips import Clips
from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import list_labelled
from ivtorch.data.segments import read_clips
from ivtorch.models import Extractor, fitting
from ivtorch.runtime.waveforms import Deferred, loaded
from ivtorch.training import fit_detector
from ivtorch.workspace import Workspace


@pytest.fixture(scope="module")
def clips(mixtures):
    return mixtures[0].clips(-9)


@pytest.fixture(scope="module")
def manifest(clips, tmp_path_factory):
    """Half of the clips are files, and half excerpts of one long recording."""
    folder, rows = tmp_path_factory.mktemp("corpus"), ["path,labels,start,end,group"]
    soundfile.write(folder / "long.wav", torch.cat(clips.waveforms[:60]), RATE)
    for n, (waveform, targets) in enumerate(zip(clips.waveforms, clips.targets, strict=True)):
        labels = ";".join(label for label, on in zip(clips.labels, targets, strict=True) if on)
        soundfile.write(folder / f"{n}.wav", waveform, RATE)
        place = f"long.wav,{labels},{5 * n},{5 * n + 5}" if n < 60 else f"{n}.wav,{labels},,"
        rows.append(f"{place},{clips.groups[n]}")
    (folder / "clips.csv").write_text("\n".join(rows))
    return folder / "clips.csv"


def test_audio_past_the_memory_limit_is_read_again_when_needed(manifest):
    small = Workspace(memory_gb=0)
    held, deferred = (
        read_clips(list_labelled(manifest), AudioHolder(RATE, workspace))[0].waveforms
        for workspace in (Workspace(), small)
    )
    assert all(isinstance(waveform, Deferred) for waveform in deferred)
    assert all(map(torch.equal, held, map(loaded, deferred)))
    assert len(list(small.path("any").parent.iterdir())) == 1


@pytest.fixture
def fit(clips, monkeypatch, tmp_path):
    """Fits an extractor with no room in memory. Returns it and how many batches it computed."""
    computed = []
    monkeypatch.setattr(fitting, "pad", lambda *x, pad=fitting.pad: computed.append(1) or pad(*x))

    def fit(*options, waveforms=clips.waveforms, workspace=Workspace(tmp_path, 0)):  # noqa: B008
        computed.clear()
        config = tiny_config(*options)
        extractor = Extractor(config.model)
        fitting.fit_extractor(extractor, waveforms, config.training.em, workspace=workspace)
        return extractor.state_dict(), len(computed) - 2

    return fit


def test_the_cache_is_used_until_the_audio_or_the_config_changes(fit, clips):
    in_memory, batches = fit(workspace=None)
    from_disk, computed = fit()
    torch.testing.assert_close(from_disk, in_memory, atol=0, rtol=0)
    assert computed == batches == 8
    # Another kind of CPU rounds differently.
    assert fit(waveforms=[x * (1 + 1e-6 * torch.randn_like(x)) for x in clips.waveforms])[1] == 0
    assert fit("--training.em.matrix_iterations=3")[1] == 0
    assert fit("--training.em.ubm_iterations=3")[1] == 4
    assert fit(waveforms=[clips.waveforms[0].flip(0), *clips.waveforms[1:]])[1] == 8
    assert fit("--model.streams=[{components: 4, rank: 4}]")[1] == 8


def test_a_full_disk_leaves_the_cache_usable(fit, monkeypatch, tmp_path):
    def sync(file):
        if len(list(tmp_path.iterdir())) > 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", sync)
        with pytest.raises(OSError, match=f"No space left.*{tmp_path.name}"):
            fit()
    assert [path.suffix for path in tmp_path.iterdir()] == [".ivtorch"] * 3
    state, computed = fit()
    assert computed == 6
    torch.testing.assert_close(state, fit(workspace=None)[0], atol=0, rtol=0)


def test_a_batch_in_parts_has_the_gradient_of_the_whole_and_keeps_less(clips):
    class Watch(pl.Callback):
        def on_train_batch_start(self, *_):
            self.kept = 0
            self.hooks = torch.autograd.graph.saved_tensors_hooks(self.count, lambda x: x)
            self.hooks.__enter__()

        def count(self, tensor):
            self.kept += tensor.numel()
            return tensor

        def on_before_backward(self, *_):
            self.hooks.__exit__()

        def on_before_optimizer_step(self, trainer, module, optimizer):
            if not module.phase:
                self.gradient = torch.cat([p.grad.flatten() for p in module.parameters()])

    whole, parts = Watch(), Watch()
    for watch, seconds in (whole, 1000), (parts, 100):
        tuning = f"--training.tuning={{batch_size: 64, pass_seconds: {seconds}}}"
        config = tiny_config(
            tuning, "--model.tracker=null", "--training={refit: false, background: false}"
        )
        options = {"max_epochs": 1, "callbacks": [watch], "accelerator": "cpu"}
        fit_detector(clips, config.model, config.training, trainer=options)
    assert relative_error(parts.gradient, whole.gradient) < 1e-4
    assert parts.kept < whole.kept / 100


def test_a_bounded_sample_serves_rare_classes_first():
    targets = torch.zeros(1000, 2)
    targets[:900, 0] = targets[900:905, 1] = 1
    sample = Clips([torch.empty(RATE)] * 1000, targets, ["common", "rare"], RATE).at_most(45, 0)
    assert (len(sample), sample.targets.sum(0).tolist()) == (45, [20, 5])


KILLED = """
import os, sys
import {module} as module
from ivtorch.cli import main

def counted(*arguments, function=module.{function}, calls=[]):
    calls.append(print("call", flush=True))
    if len(calls) == {fatal}:
        os.kill(os.getpid(), 9)
    return function(*arguments)

module.{function} = counted
main()
"""


def test_a_run_that_is_killed_again_and_again_reaches_the_same_model(manifest, tiny_yaml, tmp_path):
    arguments = ["train", manifest, "--config", tiny_yaml, "--training.tuning.epochs", 3]
    arguments += ["--trainer.max_epochs", 3, "--training.background", "false"]
    arguments = [*map(str, arguments), "--trainer.accelerator", "cpu", "--out"]

    def attempt(module, function, fatal, out="model"):
        script = tmp_path / "killed.py"
        script.write_text(KILLED.format(module=module, function=function, fatal=fatal))
        (done,) = run_script(script, *arguments, out, folder=tmp_path)
        assert done.returncode == (-9 if fatal else 0), done.stderr
        return done.stdout.splitlines().count("call"), re.findall(
            "Validation average.*", done.stderr
        )

    steps = "ivtorch.training.module", "clip_loss"
    uninterrupted = attempt(*steps, 0, "plain")
    # Of the twelve EM iterations, five are done at the first kill. An epoch has three steps.
    attempt("ivtorch.em", "em_step", 6)
    attempt("ivtorch.em", "em_step", 7)
    attempt(*steps, 5)
    resumed = attempt(*steps, 0)
    assert (uninterrupted[0], resumed[0]) == (9, 6)
    assert resumed[1][0] == uninterrupted[1][0]
    states = (ivtorch.load(tmp_path / name).state_dict() for name in ("model", "plain"))
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert not Path(tmp_path, "model.unfinished").exists()


def test_loading_copies_nothing_with_torch(tmp_path):
    """See `Deferred`: that would slow the main thread several times over."""
    soundfile.write(path := tmp_path / "long.wav", recording := torch.rand(40 * RATE), RATE)
    holder = AudioHolder(RATE, Workspace(memory_gb=0))
    (clip,) = holder.hold(path, recording, [(0, len(recording))])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert len(clip.load()) == len(recording)
    used = {event.key for event in profile.key_averages()}
    assert "aten::slice" in used
    assert not used & {"aten::cat", "aten::copy_"}


def test_one_long_clip_does_not_make_the_others_as_long(clips):
    class Largest(TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch._C._nn.pad_sequence:
                self.size = max(
                    self.size, result.shape[0] * result.shape[1] / sum(map(len, args[0]))
                )
            return result

    short = [x[: RATE // 2 + 9 * n] for n, x in enumerate(clips.waveforms[:29])]
    mixed = replace(clips.subset(range(30)), waveforms=[*short, torch.cat(clips.waveforms[:8])])
    config = tiny_config("--training.background=false", "--training.scenes.steps=2")
    with Largest() as padding:
        fit_detector(mixed, config.model, config.training, trainer={"max_epochs": 1})
    assert 1 < padding.size < 4
