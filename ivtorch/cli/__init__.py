"""The `ivtorch` command. Options are parsed before torch is imported, so help comes at once."""

import io
import sys
from collections.abc import Sequence

from ivtorch.cli.options import parse_options
from ivtorch.runtime.errors import clean_exit, require


def main(arguments: Sequence[str] | None = None) -> None:
    with clean_exit():
        require(sys.stdout, "standard output is closed, so results have nowhere to go")
        command, options = parse_options(sys.argv[1:] if arguments is None else arguments)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        from ivtorch.cli import commands

        getattr(commands, command.replace("-", "_"))(options)
