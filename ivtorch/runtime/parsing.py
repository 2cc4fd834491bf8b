"""The parser of every command and recipe: options, YAML files, and dotted keys of a config."""

import json
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace

from ivtorch.runtime.errors import InputError, require

_SHIPPED = Path(__file__).parents[1] / "configs"
_OBJECT_OPTION = re.compile(
    r"(--trainer\.(?:callbacks|logger|plugins|profiler|strategy))"
    r"(?:(\+)|\.(?:init_args\.)?(\w+))?(?:=(.*))?",
    re.DOTALL,
)


class Parser(ArgumentParser):
    """Raises `InputError`, without the pages of usage that nested configs would bring."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(message)

    def add_configs(self, *kinds: type) -> None:
        """Every key of these dataclasses as an option, beside `--config` and `--print_config`."""
        names = ", ".join(sorted(file.stem for file in _SHIPPED.glob("*.yaml")))
        self.add_argument("--config", action="config", help=f"A YAML file, or one of: {names}.")
        for kind in kinds:
            self.add_class_arguments(kind, None, sub_configs=True)
        for action in self._actions:
            # Their default would fill pages of help; `--print_config` shows it.
            if action.dest.endswith(".streams"):
                action.help = f"{action.help}%(default).0s"

    def parse(self, arguments: Sequence[str], several: Sequence[str] = ()) -> Namespace:
        """Files are read first, so that options win wherever they stand.

        An option in `several` that is given more than once becomes a list.
        """
        files, options, rest = [], [], list(arguments)
        while rest and rest[0] != "--":
            name, equals, value = (argument := rest.pop(0)).partition("=")
            if (key := "--" + name[2:].replace("-", "_")) in self._option_string_actions:
                name = key if name.startswith("--") else name
            if name == "--config" and (equals or rest):
                files.append(f"--config={config_file(value if equals else rest.pop(0))}")
            else:
                options += [name + equals + value if name.startswith("--") else argument]
        for name in several:
            if len(places := [n for n, x in enumerate(options) if x.split("=")[0] == name]) > 1:
                for place in places:
                    options[place] = options[place].replace(name, f"{name}s+", 1)
        try:
            return self.parse_args(files + _with_named_objects(options) + rest)
        except (ArgumentError, TypeError, ValueError) as error:
            raise InputError(str(error)) from None

    def make[Config](self, kind: type[Config], parsed: Namespace) -> Config:
        """One of the dataclasses that were added."""
        try:
            values: Any = self.instantiate(parsed)
            return kind(**{field.name: values[field.name] for field in fields(kind)})  # type: ignore[arg-type]
        except (ArgumentError, TypeError, ValueError) as error:
            raise InputError(str(error)) from None


def _with_named_objects(options: list[str]) -> list[str]:
    """Lightning's way of listing objects, in a form that needs no import of Lightning.

    `--trainer.callbacks+=A --trainer.callbacks.patience=3` becomes
    `--trainer.callbacks=[{class_path: A, patience: 3}]`.
    """
    objects: dict[str, list[dict[str, Any]]] = {}
    others, rest = [], iter(options)
    for option in rest:
        if not (found := _OBJECT_OPTION.fullmatch(option)):
            others.append(option)
            continue
        name, adding, key, text = found.groups()
        try:
            value = yaml.safe_load(next(rest, "") if text is None else text)
        except yaml.YAMLError as error:
            raise InputError(f"{name}: {error}") from None
        listed = objects.setdefault(name, [])
        if key in (None, "class_path"):
            named = value if isinstance(value, list) else [value]
            listed[:] = listed * bool(adding) + [{"class_path": x} for x in named]
        else:
            require(listed, f"name a class as {name} before its arguments")
            listed[-1][key] = value
    return others + [f"{name}={json.dumps(x, default=str)}" for name, x in objects.items()]


def config_file(name: str | Path) -> str:
    """The file itself, or else the shipped config of that name."""
    shipped = {file.stem: file for file in _SHIPPED.glob("*.yaml")}
    return str(shipped[str(name)] if str(name) in shipped and not Path(name).is_file() else name)


def parse_config[Config](
    kind: type[Config],
    arguments: Sequence[str],
    description: str | None = None,
    several: Sequence[str] = (),
) -> tuple[Config, str]:
    """A dataclass from `--config FILE` and dotted options, and its YAML."""
    parser = Parser(description=description, usage="%(prog)s [--config YAML] [--key.subkey VALUE]")
    parser.add_configs(kind)
    config = parser.make(kind, parsed := parser.parse(arguments, several))
    # A rerun from the YAML must not aim at the folder that holds it.
    parsed.pop("out", None)
    return config, parser.dump(parsed, format="yaml", skip_unset=False, skip_validation=True)
