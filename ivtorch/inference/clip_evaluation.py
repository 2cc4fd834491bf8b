"""How well `tag` does on labelled clips."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import Manifest
from ivtorch.data.segments import read_clips
from ivtorch.detector import Detector
from ivtorch.inference.scanning import tag_waveforms
from ivtorch.metrics import Curve
from ivtorch.metrics.bootstrap import bootstrap
from ivtorch.report.curves import plot_det, plot_precision_recall
from ivtorch.report.results import SUMMARY
from ivtorch.report.text import Cell, print_table, write_csv
from ivtorch.runtime.progress import track
from ivtorch.workspace import Workspace

OUTPUTS = ["metrics.csv", "mistakes.csv", "det.png", "precision_recall.png"]
_BY_CLASS = ["precision", "recall", "f1", "average_precision", "eer"]
_MISTAKES = 100


@dataclass(frozen=True)
class ClipEvaluation:
    """Scores, decisions and targets `(N, K)` of the clips at `paths`, and what follows."""

    paths: list[str]
    labels: list[str]
    scores: Tensor
    decisions: Tensor
    targets: Tensor
    figures: dict[str, Tensor]
    """A value and the ends of its 95% interval: `(3, K)` by class, or `(3,)`."""

    def mistakes(self) -> Iterator[list[Cell]]:
        """Path, label, kind and score of each wrong decision, the most confident first."""
        wrong = (self.decisions != self.targets).nonzero()
        confidence = self.scores.where(~self.targets, -self.scores)[wrong[:, 0], wrong[:, 1]]
        for clip, label in wrong[confidence.argsort(descending=True, stable=True)].tolist():
            kind = "miss" if self.targets[clip, label] else "false alarm"
            yield [self.paths[clip], self.labels[label], kind, float(self.scores[clip, label])]

    def print(self) -> None:
        def shown(figure: Tensor) -> str:
            return "" if figure[0].isnan() else "{:.3f} ({:.2f}–{:.2f})".format(*figure)

        rows: list[list[Cell]] = [
            [label, int(count), *(shown(self.figures[name][:, k]) for name in _BY_CLASS)]
            for k, (label, count) in enumerate(zip(self.labels, self.targets.sum(0), strict=True))
        ]
        title = f"{len(self.paths)} clips, with 95% intervals"
        print_table(title, ["label", "clips", *_BY_CLASS], rows)
        summaries = [[name, shown(x)] for name, x in self.figures.items() if x.ndim == 1]
        print_table("All labels", ["metric", "value"], summaries)

    def write(self, folder: Path) -> None:
        table, mistakes, det, precision_recall = (folder / name for name in OUTPUTS)
        rows: list[list[Cell]] = [["label", "metric", "value", "low", "high"]]
        for name, figure in self.figures.items():
            labels = self.labels if figure.ndim == 2 else [SUMMARY]
            values = figure.reshape(3, -1).T.tolist()
            rows += [[label, name, *row] for label, row in zip(labels, values, strict=True)]
        write_csv(table, rows)
        worst = list(self.mistakes())[:_MISTAKES]
        write_csv(mistakes, [["path", "label", "kind", "score"], *worst])
        curves = dict(zip(self.labels, map(Curve.of, self.scores.T, self.targets.T), strict=True))
        plot_det(curves, det, "Detection error trade-off")
        plot_precision_recall(curves, precision_recall, "Precision and recall")


def evaluate_clips(detector: Detector, manifest: Manifest, skip_bad: bool) -> ClipEvaluation:
    """Recordings with timed events count as their blind segments."""
    holder = AudioHolder(detector.config.sample_rate, Workspace())
    clips, entries = read_clips(manifest, holder, skip_bad)
    scores, decisions = tag_waveforms(detector, track(clips.waveforms, "Scoring"))
    targets = torch.tensor([[label in e.labels for label in detector.labels] for e in entries])
    figures = bootstrap(scores, decisions, targets, [entry.group for entry in entries])
    paths = [entry.title for entry in entries]
    return ClipEvaluation(paths, detector.labels, scores, decisions, targets, figures)
