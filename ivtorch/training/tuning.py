"""The loss of a batch of clips, through the whole extractor."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ivtorch.detector import Detector
from ivtorch.functional.batches import batch_indices, map_batches
from ivtorch.functional.transfer import sent
from ivtorch.runtime import ranks
from ivtorch.runtime.waveforms import Waveform
from ivtorch.training.batches import Batch
from ivtorch.training.branches import in_branches
from ivtorch.training.heads import HeadTraining


def clip_loss(heads: HeadTraining, batch: Batch) -> Tensor:
    """Every rank scores its own clips, and takes the loss of the whole batch."""
    detector, clips = heads.detector, batch.waveforms
    # A rank without clips scores a stand-in, so that it too has gradients to average.
    mine = clips or [torch.zeros(detector.config.sample_rate)]
    opinions = _opinions(detector, mine, heads.config.tuning.pass_seconds)[: len(clips)]
    targets = sent(batch.labelled(), opinions.device).to(opinions)
    opinions, targets = ranks.gather_with_gradient(opinions, targets)
    return heads.loss(opinions, targets)


def _opinions(detector: Detector, waveforms: Sequence[Waveform], pass_seconds: float) -> Tensor:
    """`(B, heads, K)`. Past `pass_seconds`, activation checkpointing bounds the memory."""

    def score(clips: Sequence[Waveform], here: Tensor) -> Tensor:
        rows = map_batches(
            lambda x, n: detector.opinions(x, n, tracked=False)[0], clips, here.device
        )
        return torch.stack(rows)

    # The tensor also tells `checkpoint` which device's random state to restore.
    here = detector.fusion
    if sum(map(len, waveforms)) <= pass_seconds * detector.config.sample_rate:
        return in_branches(lambda clips: score(clips, here), waveforms, detector)
    parts = batch_indices(waveforms)
    scores = [
        checkpoint(score, [waveforms[index] for index in part], here, use_reentrant=False)
        for part in parts
    ]
    return torch.cat(scores)[torch.tensor([i for part in parts for i in part]).argsort()]
