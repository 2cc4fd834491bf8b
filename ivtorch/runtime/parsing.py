"""Configs from YAML files and dotted options."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from jsonargparse import ArgumentError, ArgumentParser

from ivtorch.runtime.errors import InputError

Config = TypeVar("Config")


class Parser(ArgumentParser):
    """Raises `InputError`, without the pages of usage that nested configs would bring."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(message)


def parse_config(
    kind: type[Config], arguments: Sequence[str], description: str | None = None
) -> tuple[Config, str]:
    """A dataclass from `--config FILE` and dotted options, later ones winning; and its YAML."""
    parser = Parser(description=description, usage="%(prog)s [--config YAML] [--key.subkey VALUE]")
    parser.add_argument("--config", action="config", help="A YAML file of any of these options.")
    parser.add_class_arguments(kind, None, sub_configs=True)
    try:
        parsed = parser.parse_args(list(arguments))
        values: Any = parser.instantiate(parsed)
        config = kind(**{name: values[name] for name in kind.__dataclass_fields__})  # type: ignore[attr-defined]
    except (ArgumentError, TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    # A rerun from the YAML must not aim at the folder that holds it.
    parsed.pop("out", None)
    return config, parser.dump(parsed, format="yaml", skip_unset=False, skip_validation=True)


def recipe_config(
    kind: type[Config], defaults: Path, description: str | None
) -> tuple[Config, str]:
    """The defaults file, then any `--config`, then the other options wherever they stand."""
    files = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    files.add_argument("--config", action="append", default=[str(defaults)])
    named, options = files.parse_known_args()
    return parse_config(
        kind, [*(f"--config={file}" for file in named.config), *options], description
    )
