"""Real processes that start at once, as forks of one that has imported the package."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "preloaded"])


class Ended(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def _run(arguments, folder, environment, logs):
    os.chdir(folder)
    os.environ.update(environment)
    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


def run_script(script, *arguments, folder, environments=({},)):
    """One process for each set of further environment variables, all at the same time."""
    arguments, started = list(map(str, [script, *arguments])), []
    for number, environment in enumerate(environments):
        logs = [Path(f"{folder}.{number}.{name}") for name in ("out", "err")]
        values = {name: str(value) for name, value in environment.items()}
        process = _CONTEXT.Process(target=_run, args=(arguments, folder, values, logs))
        process.start()
        started.append((process, logs))
    for process, _ in started:
        process.join(200)
        process.kill()
    return [Ended(x.exitcode, *(log.read_text() for log in logs)) for x, logs in started]
