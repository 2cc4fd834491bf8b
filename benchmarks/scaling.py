"""Two one-thread ranks against one, and training on 100 hours against 10, on synthetic audio.

The 100 hours take 12 GB in the temporary folder.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import soundfile
import torch
from measuring import PYTHON, of_command
from workloads import RATE, WORKLOADS, Ours

from ivtorch.em import em_step
from ivtorch.experiments.synthetic import synthetic_bank
from ivtorch.runtime import ranks
from ivtorch.runtime.progress import track

CONFIG = Path(__file__).parents[1] / "configs" / "elizalde.yaml"


@torch.no_grad()
def as_rank() -> None:
    """Print the seconds of a UBM iteration and of the statistics, on the large workload."""
    torch.distributed.init_process_group("gloo")
    load = WORKLOADS["large"]
    ours = Ours(load, ranks.share(load.audio(synthetic_bank())), [], torch.device("cpu"))

    def seconds(work: Callable[[], object]) -> float:
        torch.distributed.barrier()
        start = time.perf_counter()
        work()
        torch.distributed.barrier()
        return time.perf_counter() - start

    stages = lambda: em_step(ours.stream.ubm, ours.frames), ours.compute_statistics
    best = [min(seconds(work) for _ in range(5)) for work in stages]
    if ranks.first():
        print(*best)
    torch.distributed.destroy_process_group()


def compare_ranks() -> None:
    def launch(count: int) -> list[float]:
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
        command = [sys.executable, *torchrun, __file__, "as-rank"]
        printed = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        return list(map(float, printed.split()))

    print("stage,one_rank_seconds,two_ranks_seconds,ratio")
    for stage, one, two in zip(["ubm", "statistics"], launch(1), launch(2), strict=True):
        print(f"{stage},{one:.3f},{two:.3f},{one / two:.2f}", flush=True)


def compare_hours() -> None:
    """Three-minute clips, all different, in 15 class folders that mean nothing."""
    sounds = WORKLOADS["large"].audio(synthetic_bank())
    print("hours,seconds,peak_gb")
    with TemporaryDirectory() as scratch:
        written = 0
        for hours in 10, 100:
            for number in track(range(written, written := 20 * hours), "Writing audio"):
                samples = sounds[number % len(sounds)].roll(7919 * number)
                (folder := Path(scratch, "clips", f"class{number % 15}")).mkdir(0o777, True, True)
                soundfile.write(folder / f"{number}.wav", samples / samples.abs().max() / 2, RATE)
            options = f"--config {shlex.quote(str(CONFIG))} --out model{hours}"
            cost = of_command(f"{PYTHON} -m ivtorch train clips {options}", Path(scratch))
            print(f"{hours},{cost.wall:.0f},{cost.peak_gb:.2f}", flush=True)


if __name__ == "__main__":
    parts = {"ranks": compare_ranks, "hours": compare_hours, "as-rank": as_rank}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, metavar="{ranks,hours}")
    parts[parser.parse_args().part]()
