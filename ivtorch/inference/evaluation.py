"""How well a detector does on labelled audio."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import Timing, list_labelled
from ivtorch.data.segments import read_clips
from ivtorch.data.tables import distinct_labels
from ivtorch.detector import Detector
from ivtorch.inference.scanning import scan_waveforms
from ivtorch.metrics import Curve
from ivtorch.metrics.bootstrap import bootstrap
from ivtorch.report.curves import plot_det, plot_precision_recall
from ivtorch.report.output import claim_folder
from ivtorch.report.results import SUMMARY
from ivtorch.report.text import Cell, print_table, write_csv
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note, track
from ivtorch.workspace import Workspace

OUTPUTS = ["metrics.csv", "mistakes.csv", "det.png", "precision_recall.png"]
_BY_CLASS = ["precision", "recall", "f1", "average_precision", "eer"]
_MISTAKES = 100


@dataclass(frozen=True)
class Evaluation:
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


def evaluate(
    detector: Detector,
    data: str | Path,
    out: str | Path | None = None,
    skip_bad: bool = False,
    root: Path | None = None,
    timing: Timing = "auto",
) -> Evaluation:
    """Score labelled audio as `tag` would, and write tables and plots to `out` if it is given."""
    manifest = list_labelled(Path(data), root, timing)
    listed = {label for entry in manifest.entries for label in entry.labels}
    distinct_labels([*listed, *detector.labels])
    unknown = sorted(listed - set(detector.labels))
    require(
        not listed or len(unknown) < len(listed),
        f"{data}: has none of the model's labels, {', '.join(map(repr, detector.labels))}",
    )
    if unknown:
        note(f"Counted as background, since the model lacks them: {', '.join(map(repr, unknown))}")
    folder = None if out is None else claim_folder(Path(out), OUTPUTS)

    holder = AudioHolder(detector.config.sample_rate, Workspace())
    clips, entries = read_clips(manifest, holder, skip_bad)
    scans = scan_waveforms(detector, track(clips.waveforms, "Scoring"))
    scores, decisions = map(torch.stack, zip(*((s.scores, s.present) for s in scans), strict=True))
    targets = torch.tensor([[label in e.labels for label in detector.labels] for e in entries])
    figures = bootstrap(scores, decisions, targets, [entry.group for entry in entries])
    paths = [entry.title for entry in entries]
    evaluation = Evaluation(paths, detector.labels, scores, decisions, targets, figures)
    if folder:
        evaluation.write(folder)
    return evaluation
