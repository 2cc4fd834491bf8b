"""An experiment's figures, one a row."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from ivtorch.report.text import Cell, print_table, write_csv

SUMMARY = "all"


class Result(NamedTuple):
    system: str
    condition: str
    label: str
    metric: str
    value: float


class Results(list[Result]):
    def add(
        self, system: str, condition: str, labels: Sequence[str], figures: Mapping[str, Tensor]
    ) -> None:
        """A figure `(K,)` gives a row for each label; a scalar, one with the label `all`."""
        for metric, values in figures.items():
            names = labels if values.ndim else [SUMMARY]
            for label, value in zip(names, values.reshape(-1).tolist(), strict=True):
                self.append(Result(system, condition, label, metric, value))

    def distinct(self, column: str, **where: str) -> list[str]:
        """A column's values in order of appearance, among the rows that match."""
        return list(dict.fromkeys(getattr(row, column) for row in self._matching(where)))

    def mean(self, **where: str) -> float:
        return fmean(row.value for row in self._matching(where))

    def averaged(self) -> "Results":
        """The means over the conditions, under the condition `mean`."""
        values: dict[Result, list[float]] = {}
        for row in self:
            values.setdefault(row._replace(condition="mean", value=0), []).append(row.value)
        return Results(row._replace(value=fmean(some)) for row, some in values.items())

    def _matching(self, where: Mapping[str, str]) -> list[Result]:
        return [row for row in self if all(getattr(row, k) == v for k, v in where.items())]

    def print(self, metric: str, title: str) -> None:
        """Systems against conditions, for one summary figure."""
        conditions = [name for name in self.distinct("condition") if name != "mean"]
        rows: list[list[Cell]] = []
        for system in self.distinct("system", metric=metric):
            where = {"system": system, "metric": metric, "label": SUMMARY}
            values = [self.mean(condition=condition, **where) for condition in conditions]
            rows.append([system, *values, fmean(values)])
        if rows:
            print_table(title, [metric, *conditions, "mean"], rows)

    def print_by_condition(self, metric: str, title: str) -> None:
        """Conditions against systems, for when the conditions are many."""
        systems = self.distinct("system")
        rows: list[list[Cell]] = [
            [name, *(self.mean(system=s, condition=name, metric=metric) for s in systems)]
            for name in self.distinct("condition")
        ]
        print_table(title, [metric, *systems], rows)

    def print_summaries(self, metrics: Sequence[str], title: str) -> None:
        """Metrics against each system in each condition."""
        columns = list(dict.fromkeys((row.system, row.condition) for row in self))
        rows: list[list[Cell]] = [
            [
                metric,
                *(
                    self.mean(system=s, condition=c, metric=metric, label=SUMMARY)
                    for s, c in columns
                ),
            ]
            for metric in metrics
        ]
        print_table(title, ["metric", *(f"{system}, {name}" for system, name in columns)], rows)

    def write(self, path: Path) -> None:
        write_csv(path, [Result._fields, *self])
