"""Draw the CSV of peers.py: each stage's ratio to its fastest peer."""

import argparse
import csv
from pathlib import Path

from ivtorch.report.canvas import canvas

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    rows = list(csv.DictReader(options.table.read_text().splitlines()))
    stages = list(dict.fromkeys(row["stage"] for row in rows))
    rows.sort(key=lambda row: -float(row["ratio"]))
    fastest = {(row["workload"], row["stage"]): row for row in rows}
    with canvas(options.out, "Times as fast as the fastest peer measured", 7.5, 4) as figure:
        axes = figure.add_subplot(xscale="log", xlim=(1, 4 * float(rows[0]["ratio"])))
        for workload, shift in ("small", -0.2), ("large", 0.2):
            own = [row for key, row in fastest.items() if key[0] == workload]
            places = [stages.index(row["stage"]) + shift for row in own]
            bars = axes.barh(places, [float(row["ratio"]) for row in own], 0.38, label=workload)
            names = [f"{float(row['ratio']):.1f}× {row['peer']}" for row in own]
            axes.bar_label(bars, names, padding=3, fontsize=8)
        axes.set_yticks(range(len(stages)), stages)
        axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}×" for tick in ticks])
        axes.invert_yaxis()
        axes.legend(title="workload", loc="upper right")
