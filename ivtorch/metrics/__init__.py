"""Evaluation, as torchmetrics `Metric`s that add up over batches and ranks."""

from ivtorch.functional.curve import Curve
from ivtorch.metrics.detection import Detection
from ivtorch.metrics.events import EventF1, SegmentF1
from ivtorch.metrics.f1 import F1
from ivtorch.metrics.ranking import Ranking
from ivtorch.metrics.timeline import Timeline

__all__ = ["F1", "Curve", "Detection", "EventF1", "Ranking", "SegmentF1", "Timeline"]
