import math

import numpy as np
import pytest
import torch
from sklearn.metrics import fbeta_score
from torch import nn

import ivtorch
from ivtorch import backends
from ivtorch.backends.pooling import Attention, LogSumExp, Mean
from ivtorch.backends.words import Words
from ivtorch.functional.decisions import competing_margins, fit_thresholds
from ivtorch.losses import MFoM


@pytest.mark.parametrize("average", ["macro", "micro"])
@pytest.mark.parametrize("beta", [0.5, 1, 2])
@pytest.mark.parametrize("eta", [None, 2.0])
def test_a_steep_mfom_is_the_f_score_of_its_own_decisions(average, beta, eta):
    scores, targets = torch.randn(200, 4), (torch.rand(200, 4) < 0.3).float()
    loss = MFoM(average, beta, eta, alpha=1e5)
    expected = fbeta_score(targets, loss.margins(scores) > 0, beta=beta, average=average)
    assert 1 - float(loss(scores, targets)) == pytest.approx(expected, abs=1e-3)
    inputs = scores[:8].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: MFoM(average, beta, eta)(x, targets[:8]), inputs)


def test_the_competing_measure_has_an_anchor_so_that_no_event_can_win():
    rivals = math.log((1 + math.exp(2 * 0.5) + math.exp(2 * -1)) / 3) / 2
    assert competing_margins(torch.tensor([2, 0.5, -1]), 2)[0] == pytest.approx(2 - rivals)
    assert (competing_margins(torch.tensor([-5.0, -6, -7]), 2) < 0).all()


def test_a_class_without_positives_is_not_pushed_to_silence():
    scores = torch.randn(32, 2, requires_grad=True)
    targets = torch.stack([torch.arange(32) % 2, torch.zeros(32)], 1)
    MFoM()(scores, targets).backward()
    assert scores.grad[:, 0].abs().min() > 0
    assert scores.grad[:, 1].abs().max() < 1e-9
    assert MFoM()(scores, 0 * targets).isfinite()


def test_thresholds_land_in_the_gap_and_a_class_without_positives_shares_one():
    targets = torch.stack([torch.arange(400) % 2, torch.zeros(400)], 1)
    thresholds = fit_thresholds(3 + 4 * targets + 0.3 * torch.randn(400, 2), targets)
    assert ((thresholds > 4) & (thresholds < 6)).all()


@pytest.mark.parametrize("pooling", [Mean(), LogSumExp(), Attention(3, 2)], ids=str)
def test_pooling_is_by_clip_and_does_not_grow_with_length(pooling):
    scores, vectors = torch.randn(4, 2) * 50, torch.randn(4, 3)
    owners = torch.tensor([0] * 4 + [1] * 8 + [2])
    pooled = pooling(scores.repeat(4, 1)[:13], vectors.repeat(4, 1)[:13], owners, 3)
    torch.testing.assert_close(pooled[0], pooled[1])
    torch.testing.assert_close(pooled[2], scores[0])
    if isinstance(pooling, LogSumExp):
        torch.testing.assert_close(pooled[0], scores.logsumexp(0) - np.log(4))


@pytest.mark.parametrize("name", sorted(set(backends.__all__) - {"TemporalConvolutions"}))
def test_built_in_backends_keep_the_rules(name):
    assert ivtorch.check_backend(getattr(backends, name)) is None


class Plain(nn.Linear):
    def __init__(self, in_features, num_classes, fault):
        super().__init__(in_features, num_classes)
        self.fault, self.unsaved = fault, torch.randn(())

    def forward(self, x):
        return self.fault(self, x, super().forward(x))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda self, x, g: g[..., :1], "shape"),
        (lambda self, x, g: g.squeeze(), "shape"),
        (lambda self, x, g: g - g.mean(0), "that vector alone"),
        (lambda self, x, g: g.log(), "NaN"),
        (lambda self, x, g: g + self.unsaved, "state_dict"),
        (lambda self, x, g: x.detach() @ self.weight.T + self.bias, "reaches its input"),
        (lambda self, x, g: x @ self.weight.T, "reaches bias"),
        (lambda self, x, g: g + g.detach(), "finite differences"),
    ],
)
def test_the_check_names_a_backends_fault(fault, message):
    with pytest.raises(ivtorch.InputError, match=message):
        ivtorch.check_backend(Plain, fault=fault)


def test_words_tell_which_sounds_a_clip_holds_whatever_their_order_and_length():
    sounds = torch.randn(6, 20)

    def windows(*held, each=8):
        return sounds[list(held)].repeat_interleave(each, 0) + 0.2 * torch.randn(
            len(held) * each, 20
        )

    words = Words(20, 24)
    training = torch.cat([windows(*torch.randperm(6)[:2].tolist()) for _ in range(40)])
    words.initialise(training, torch.arange(40).repeat_interleave(16), 40)
    clips = [windows(0, 1), windows(1, 0, each=3), windows(0, 2), windows(3, 4)]
    owners = torch.repeat_interleave(torch.tensor([len(clip) for clip in clips]))
    bags = words(joined := torch.cat(clips).requires_grad_(), owners, 4)
    _, same, half, other = (bags @ bags[0]).tolist()
    assert same > 0.9 > 0.7 > half > other
    (gradient,) = torch.autograd.grad(bags[0, 0], joined)
    assert gradient[:16].any()
    assert not gradient[16:].any()


def test_words_start_from_a_single_window():
    words, window, owner = Words(20, 24), torch.randn(1, 20), torch.zeros(1, dtype=torch.long)
    words.initialise(window, owner, 1)
    assert words(window + 1, owner, 1).isfinite().all()


def test_competing_classes_cost_memory_in_proportion_to_their_number():
    scores = (30 * torch.randn(4, 500, dtype=torch.float64)).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.numel()) or x, lambda x: x
    ):
        margins = competing_margins(scores, 2.0)
    assert max(saved) <= 4 * 501
    rivals = torch.where(torch.eye(500, dtype=torch.bool), 0, 2 * scores[:, None])
    expected = scores - (rivals.logsumexp(-1) - math.log(500)) / 2
    torch.testing.assert_close(margins, expected)
    gradients = (torch.autograd.grad(x.sin().sum(), scores)[0] for x in (margins, expected))
    torch.testing.assert_close(*gradients)
