"""The `ivtorch` command. Options are parsed before torch is imported, so help comes at once."""

import gc
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from ivtorch.cli.options import parse_options
from ivtorch.runtime.errors import clean_exit, require


def main(arguments: Sequence[str] | None = None) -> None:
    with clean_exit():
        require(sys.stdout, "standard output is closed, so results have nowhere to go")
        command, options = parse_options(sys.argv[1:] if arguments is None else arguments)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        with _lasting_objects() if arguments is None else nullcontext():
            from ivtorch.cli import commands

        getattr(commands, command.replace("-", "_"))(options)


@contextmanager
def _lasting_objects() -> Iterator[None]:
    """Searching torch's modules for garbage takes a quarter of a short command's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
