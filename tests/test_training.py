from functools import partial

import pytest
import torch
from helpers import tiny_config

from ivtorch.experiments.baselines import HMMConfig, HMMSystem, SVMConfig, SVMSystem
from ivtorch.metrics import Ranking
from ivtorch.models.extraction import clip_ivectors
from ivtorch.runtime.errors import InputError
from ivtorch.training import fit_detector

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def sides(mixtures):
    return [side.clips(snr=-9) for side in mixtures]


def fit(clips, *options, **arguments):
    config = tiny_config(*options)
    return fit_detector(clips, config.model, config.training, **arguments)


@pytest.fixture(scope="module")
def frozen(sides):
    return fit(sides[0], "--training.tuning.epochs=0")


def average_precision(system, clips):
    """Chance is 0.2."""
    return Ranking(6)(system.score_each(clips.waveforms), clips.targets)["mean_average_precision"]


def same(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def test_tuning_moves_every_stream(sides, frozen):
    longer = [
        "--training.tuning.epochs=8",
        "--training.tuning.patience=8",
        "--training.tuning.epoch_clips=96",
    ]
    tuned = fit(sides[0], *longer)
    assert tuned.validation["average_precision"] > frozen.validation["average_precision"]
    assert average_precision(tuned, sides[1]) > average_precision(frozen, sides[1]) > 0.4
    streams = ([*model.extractor, *model.tracker.extractor] for model in (frozen, tuned))
    for before, after in zip(*streams, strict=True):
        assert not same(before.ubm, after.ubm)
        assert not same(before.variability, after.variability)


def test_tuning_that_does_harm_is_undone(sides, frozen):
    harmed = fit(sides[0], "--training.tuning.ubm_rate=5")
    assert same(harmed.extractor, frozen.extractor)
    assert same(harmed.heads, frozen.heads)


@pytest.mark.parametrize(
    "options",
    [
        ["--model.backend=ivtorch.backends.Cosine", "--model.pooling=attention"],
        ["--model.backend=ivtorch.backends.MLP", "--model.eta=2", "--model.window=null"],
        ["--model.backend=ivtorch.backends.GaussianKernel", "--model.pooling=mean"],
    ],
    ids=lambda options: options[0].rpartition(".")[2],
)
def test_backends_learn_on_a_reused_extractor(sides, frozen, options):
    detector = fit(sides[0], "--training.tuning.epochs=0", *options, extractor=frozen.extractor)
    assert same(detector.extractor, frozen.extractor)
    assert average_precision(detector, sides[1]) > 0.4


def test_a_trainer_with_no_epochs_still_trains_the_frame_head(sides, frozen):
    assert same(fit(sides[0], trainer={"max_epochs": 0}), frozen)
    assert (frozen.tracker.head.last.bias != -3).all()


def test_baselines_learn(mixtures, frozen):
    sides = [side.clips(snr=10) for side in mixtures]
    systems = [
        HMMSystem(frozen.extractor.streams[0], HMMConfig(2, 6, shared_iterations=4, folds=2)),
        *(
            SVMSystem(partial(clip_ivectors, frozen.extractor), kernel, SVMConfig())
            for kernel in ("linear", "gaussian")
        ),
    ]
    assert min(average_precision(system.fit(sides[0]), sides[1]) for system in systems) > 0.4


def test_two_examples_of_a_class_and_a_class_without_any_do_not_stop_training(sides):
    clips = sides[0].subset(range(30))
    clips.targets[:, :2] = 0
    clips.targets[:2, 0] = 1
    assert fit(clips).score_each(clips.waveforms).isfinite().all()
    with pytest.raises(InputError, match="cannot be single-label"):
        fit(clips, "--model.task=single-label")
