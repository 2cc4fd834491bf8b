"""What a detector made of one recording, and what a way of scanning must provide."""

from dataclasses import dataclass

from torch import Tensor

from ivtorch.data.clips import Event


@dataclass(frozen=True)
class Scan:
    """The score tracks of one recording, and the events in them."""

    labels: list[str]
    duration: float
    tracks: Tensor
    """`(T, K)`: how strongly each class sounds at each of the `times`."""
    times: Tensor
    """`(T,)`, in seconds."""
    candidates: list[Event]
    """By onset, all events that a threshold may keep, with scores before any threshold."""
    thresholds: Tensor
    """`(K,)`."""
    scores: Tensor
    """`(K,)`: each class's best score anywhere, less its threshold."""
    present: Tensor
    """`(K,)`: whether the class was found."""

    def events(self, start: float = 0.0) -> list[Event]:
        """Those above their threshold, scored by how far; the recording begins at `start`."""
        thresholds = dict(zip(self.labels, self.thresholds.tolist(), strict=True))
        return [
            Event(start + onset, start + offset, label, score - thresholds[label])
            for onset, offset, label, score in self.candidates
            if score > thresholds[label]
        ]
