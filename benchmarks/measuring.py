"""What a command or a call costs. Peak memory is read as Linux reports it."""

import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

PYTHON = shlex.quote(sys.executable)
# A child's peak memory starts at its parent's, so a small process stands between.
_STARTER = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(["bash", "-eo", "pipefail", "-c", sys.argv[1]], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1e6)
sys.exit(bool(status))
"""


class Cost(NamedTuple):
    cpu: float
    wall: float
    peak_gb: float


def quoted(path: Path) -> str:
    return shlex.quote(str(path.resolve()))


def of_command(command: str, folder: Path) -> Cost:
    """Of a shell command and its children; the peak is that of the largest."""
    done = subprocess.run(
        [sys.executable, "-S", "-c", _STARTER, command], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"failed: {command}\n{done.stderr[-2000:]}")
    return Cost(*map(float, done.stdout.split()))


def of_call(work: Callable[[], object]) -> Cost:
    """The peak is this whole process's during the call, its inputs included."""
    Path("/proc/self/clear_refs").write_text("5")
    cpu, wall = time.process_time(), time.perf_counter()
    work()
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return Cost(cpu, wall, int(peak) / 1e6)
