"""Run by test_ranks.py, alone and on several ranks: each rank saves what it computed."""

import os
import sys
from dataclasses import replace
from functools import partial

import pytorch_lightning as pl
import soundfile
import torch
from helpers import tiny_config
from preloaded import BANK

import ivtorch
from ivtorch.detector import Detector
from ivtorch.em import fit_em
from ivtorch.experiments.baselines import HMMConfig, HMMSystem, SVMConfig, SVMSystem
from ivtorch.experiments.mixing import plan_mixtures
from ivtorch.losses import MFoM
from ivtorch.metrics import F1, Ranking
from ivtorch.models import GMM
from ivtorch.models.extraction import clip_ivectors
from ivtorch.runtime import ranks
from ivtorch.runtime.waveforms import Deferred
from ivtorch.training import ClipDataModule, DetectorModule
from ivtorch.training.tracking import TrackerTraining


def start(*arguments, start=TrackerTraining.start):
    # From here on every rank needs all sounds for its scenes, and threads load ahead.
    found["loads"] = len(loads)
    start(*arguments)


class FirstTuningStep(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        if not module.phase:
            found["gradient"] = torch.cat([p.grad.flatten() for p in module.detector.parameters()])
            state = module.detector.extractor.state_dict()
            found["extractor"] = {k: x.clone() for k, x in state.items()}
            trainer.should_stop = True

    def on_train_end(self, trainer, module):
        """That is not collective, so the other ranks need not take part."""
        if trainer.is_global_zero:
            soundfile.write("quiet.wav", clips.waveforms[0], clips.sample_rate)
            assert ivtorch.evaluate(module.detector, background="quiet.wav").events


def counted(waveform):
    def load():
        loads.append(1)
        return waveform

    return Deferred(len(waveform), load)


found, loads = {}, []
torch.set_num_threads(1)
TrackerTraining.start = start
clips = plan_mixtures(BANK, 220, seed=0)[0].clips(-6)
config = tiny_config(
    "--training.background=false",
    "--training.tuning.batch_size=2",
    "--training.tuning.epoch_clips=12",
)
torch.manual_seed(0)
detector = Detector(config.model, clips.labels)
trainer = pl.Trainer(
    accelerator="cpu",
    devices=int(os.environ.get("WORLD_SIZE", 1)),
    strategy="ddp",
    max_epochs=2,
    num_sanity_val_steps=0,
    logger=False,
    enable_checkpointing=False,
    callbacks=[FirstTuningStep()],
)
module = DetectorModule(detector, config.training)
counting = replace(clips, waveforms=list(map(counted, clips.waveforms)))
trainer.fit(module, data := ClipDataModule(counting, config.training))
found["validation"], found["thresholds"] = detector.validation, detector.thresholds
found["validated"] = trainer.validate(module, data)[0]
found["tracks"] = detector.tracker.track_each(clips.waveforms[:1])[0]

# 499 rows, unevenly: with several ranks, the last has none.
generator = torch.Generator().manual_seed(1)
values, targets = (torch.randn(499, 4, generator=generator) for _ in range(2))
mine = torch.arange(499).tensor_split([499] if ranks.count() < 3 else [100, 499])[ranks.rank()]
values, targets = values[mine], targets[mine] > 1
for metric in F1(4), Ranking(4):
    if len(mine):
        metric.update(values, targets)
    found |= metric.compute()
fit_em(gmm := GMM(3, 4), list(values.split(64)) if len(mine) else [], 3)
found["gmm"] = gmm.state_dict()
layer = torch.nn.Linear(4, 4)
network = torch.nn.parallel.DistributedDataParallel(layer)
MFoM()(network(values), targets).backward()
found["soft_f1_gradient"] = layer.weight.grad

few = clips.subset(range(40))
hmm = HMMSystem(detector.extractor.streams[0], HMMConfig(2, 2, shared_iterations=2, folds=2))
for system in (
    hmm,
    SVMSystem(partial(clip_ivectors, detector.extractor), "gaussian", SVMConfig(folds=2)),
):
    found[type(system).__name__] = ranks.shared_rows(
        system.fit(few).score_each, clips.waveforms[-2:]
    )
torch.save(found, f"{sys.argv[1]}/{ranks.rank()}.pt")
