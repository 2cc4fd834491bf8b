"""Every stage of ivtorch beside its peers, in turn, on the same audio.

On a CPU, `ours` and `theirs` are CPU seconds on one thread. On a GPU they are wall seconds, at
ten times the size, and the peer is plain batched PyTorch.
"""

import argparse
import csv
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import others
import torch
from measuring import Cost, of_call
from plain import Plain, ivector_error
from workloads import WORKLOADS, Ours, Stages, Workload, write_wavs

from ivtorch.data.folders import class_files
from ivtorch.experiments.bank import Bank, read_bank
from ivtorch.experiments.synthetic import synthetic_bank
from ivtorch.functional.product import product
from ivtorch.runtime.errors import clean_exit, require
from ivtorch.runtime.progress import note

COLUMNS = "stage workload peer ours theirs ratio share_of_peak ours_two_core_wall"
COLUMNS += " theirs_two_core_wall ours_peak_gb theirs_peak_gb ratio_without_onednn"
TOLERANCE = 1e-4
_UNMEASURED = Cost(math.nan, math.nan, math.nan)
Timers = dict[str, Callable[[int], Cost]]


def timed(work: Callable[[], object], device: torch.device, cores: int) -> Cost:
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        wall = time.perf_counter() - start
        return Cost(wall, wall, torch.cuda.max_memory_allocated() / 1e9)
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(cores)
    with threadpool_limits(cores):
        return of_call(work)


def timers(stages: Stages, device: torch.device) -> Timers:
    return {name: partial(timed, work, device) for name, work in stages.items()}


def without_onednn(timer: Callable[[int], Cost], cores: int) -> Cost:
    """As on a processor for which ivtorch takes torch's own product."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return timer(cores)


def measure_limits(device: torch.device) -> float:
    """Note the device's float32 product and copy rates, and return the first."""
    square = torch.randn(2 * (8192 if device.type == "cuda" else 1024,), device=device)
    line = torch.ones(2**26, device=device)
    multiplying, copying = (
        min(timed(work, device, 1).cpu for _ in range(10))
        for work in (lambda: product(square, square), partial(line.clone().copy_, line))
    )
    peak = 2 * len(square) ** 3 / multiplying
    name = torch.cuda.get_device_name() if device.type == "cuda" else "One core"
    note(f"{name}: {peak / 1e9:.0f} GFLOP/s in products, {2e-9 * line.nbytes / copying:.0f} GB/s")
    return peak


def compare(
    load: Workload, bank: Bank, folder: Path, options: argparse.Namespace
) -> Iterator[tuple[str, dict[str, tuple[Cost, Cost]]]]:
    """Each stage, and everyone's best cost on one core and on two."""
    device, waveforms = options.device, load.audio(bank)
    files = [] if options.plain else write_wavs(waveforms, folder)
    ours = Ours(load, waveforms * options.copies, files, device)
    del waveforms
    error = ivector_error(ours)
    note(f"The i-vectors lie within {error:.1e} of the float64 textbook's")
    require(error < TOLERANCE, f"that is beyond {TOLERANCE}")

    makers: dict[str, Callable[[], Timers]] = {
        "kaldi": lambda: others.kaldi(options.kaldi, load, files),
        "scikit-learn": lambda: timers(others.scikit_learn(ours), device),
        "hmmlearn": lambda: timers(others.hmmlearn(ours), device),
    }
    if options.plain:
        makers = {"plain-torch": lambda: timers(Plain(ours).stages(load), device)}
    sides = {"ours": timers(ours.stages(), device)}
    if device.type == "cpu":
        sides["portable"] = {k: partial(without_onednn, x) for k, x in sides["ours"].items()}
    for name, make in makers.items():
        try:
            sides[name] = make()
        except (ImportError, FileNotFoundError) as missing:
            note(f"{name} is missing: {missing}")
    for stage in (x for x in sides["ours"] if x in options.stages):
        entrants = {name: side[stage] for name, side in sides.items() if stage in side}
        rounds = [{name: run(1) for name, run in entrants.items()} for _ in range(options.repeats)]
        two = {name: _UNMEASURED if options.one_core else run(2) for name, run in entrants.items()}
        yield stage, {name: (min(r[name] for r in rounds), two[name]) for name in entrants}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kaldi", metavar="BIN_DIR", type=Path, default=Path("kaldi/bin"))
    parser.add_argument("--out", metavar="FILE", type=Path, help="for the CSV; by default stdout")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--plain", action="store_true", help="on a CPU too, race plain PyTorch")
    parser.add_argument("--events", type=Path, help="class folders; by default synthetic sounds")
    parser.add_argument("--noise", type=Path, help="the noises that go with them")
    parser.add_argument("--repeats", type=int, default=3, help="the best one counts")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the clips")
    stages = list(WORKLOADS["small"].operations())
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages, metavar="STAGE")
    parser.add_argument("--one-core", action="store_true", help="leave out the two-core runs")
    options = parser.parse_args()
    on_card = options.device.type == "cuda"
    require(not on_card or torch.cuda.is_available(), "there is no CUDA device")
    require(bool(options.events) == bool(options.noise), "give both --events and --noise")
    require(options.repeats > 0 and options.scale > 0, "repeats and scale must be positive")
    options.plain, options.copies = options.plain or on_card, 10 if on_card else 1
    return options


@torch.no_grad()
def main() -> None:
    options = parse_options()
    if options.events:
        bank = read_bank(class_files(options.events), class_files(options.noise, loose=True))
    else:
        note("The audio is synthetic")
        bank = synthetic_bank()
    peak = measure_limits(options.device)
    with options.out.open("w", newline="") if options.out else nullcontext(sys.stdout) as file:
        (table := csv.writer(file)).writerow(COLUMNS.split())
        for name, full in WORKLOADS.items():
            load = full._replace(clips=max(2, round(full.clips * options.scale)))
            operations = load._replace(clips=load.clips * options.copies).operations()
            with TemporaryDirectory() as scratch:
                for stage, costs in compare(load, bank, Path(scratch), options):
                    one, two = costs.pop("ours")
                    portable, _ = costs.pop("portable", (_UNMEASURED, None))
                    share = operations[stage] / one.cpu / peak
                    note(f"{name} {stage}: {one.cpu:.3g} s, {share:.0%} of the product peak")
                    for peer, (their_one, their_two) in costs.items():
                        figures = [one.cpu, their_one.cpu, their_one.cpu / one.cpu, share]
                        figures += [two.wall, their_two.wall, one.peak_gb, their_one.peak_gb]
                        figures.append(their_one.cpu / portable.cpu)
                        table.writerow([stage, name, peer, *(f"{x:.4g}" for x in figures)])
                    file.flush()


if __name__ == "__main__":
    with clean_exit():
        main()
