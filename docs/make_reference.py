"""Write reference.md and settings.md from the docstrings. A test keeps them up to date."""

import inspect
import json
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, get_args, get_type_hints

import docstring_parser

from ivtorch.config import DetectorConfig, Resources

MODULES = {
    "ivtorch": "These are the functions behind the commands, and the classes that they return.",
    "ivtorch.features": "A stream names one of these as its `features`.",
    "ivtorch.backends": "One of these is named as `backend`, or as the tracker's `head`.",
    "ivtorch.losses": "One of these is named as `training.loss`.",
    "ivtorch.models": "These are the generative models, which EM fits.",
    "ivtorch.metrics": "These measure scores and decisions.",
    "ivtorch.training": "These train a detector under a `Trainer` of your own.",
}
# The other methods are the package's own business.
METHODS = {
    *("forward", "embed", "statistics", "decide", "score_each", "push", "close"),
    *("fit", "transform", "predict", "decision_function", "update", "compute"),
}
ORIGIN = "`python docs/make_reference.py` writes this page from the docstrings."


def reference() -> Iterator[str]:
    yield f"# Python reference\n\n{ORIGIN} [Settings](settings.md) lists the keys of a config."
    for name, introduction in MODULES.items():
        module = import_module(name)
        own = [k for k, x in vars(module).items() if getattr(x, "__module__", "") == name]
        yield f"## {name}\n\n{introduction}"
        for member in getattr(module, "__all__", own):
            if not member.startswith("_") and not is_dataclass(thing := getattr(module, member)):
                yield from _described(member, thing)


def _described(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    if not (inspect.isclass(thing) and issubclass(thing, Exception)):
        yield f"```text\n{name}{_signature(thing)}\n```"
    text = docstring_parser.parse(thing.__doc__ or "", docstring_parser.Style.GOOGLE)
    yield from filter(None, [text.short_description, text.long_description])
    if text.params:
        rows = [f"| `{x.arg_name}` | {_cell(x.description)} |" for x in text.params]
        yield "\n".join(["| argument | meaning |", "| --- | --- |", *rows])
    members = vars(thing).items() if inspect.isclass(thing) else ()
    methods = [
        f"| `{key}{_signature(x)}` | {_cell(x.__doc__.splitlines()[0])} |"
        for key, x in members
        if inspect.isfunction(x) and x.__doc__ and key in METHODS
    ]
    if methods:
        yield "\n".join(["| method | meaning |", "| --- | --- |", *methods])


def _signature(thing: Any) -> str:
    """Without types, whose spelling changes with Python's version."""
    parameters = [x for x in inspect.signature(thing).parameters.values() if x.name != "self"]
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters]))


def _cell(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")


def settings() -> Iterator[str]:
    yield (
        "# Settings\n\nEvery key can stand in the YAML file of `--config`, or be given as an "
        "option, such as\n`--training.tuning.epochs 0`. `ivtorch train --print_config` prints them "
        f"all as such a file.\n{ORIGIN}"
    )
    seen: set[type] = set()
    yield from _tables(DetectorConfig, "", seen)
    yield "## Resources"
    yield from _tables(Resources, "", seen)


def _tables(kind: Any, prefix: str, seen: set[type]) -> Iterator[str]:
    seen.add(kind)
    text = docstring_parser.parse(kind.__doc__, docstring_parser.Style.GOOGLE)
    meanings, rows, nested = {x.arg_name: x.description for x in text.params}, [], []
    for field in fields(kind):
        hint = get_type_hints(kind)[field.name]
        inner = [hint, *get_args(hint), *(x for part in get_args(hint) for x in get_args(part))]
        child: Any = next(filter(is_dataclass, inner), None)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        shown = "" if child else f"`{json.dumps(default).strip(chr(34))}`"
        rows.append(f"| `{field.name}` | {shown} | {_cell(meanings[field.name])} |")
        if child and child not in seen:
            seen.add(child)
            nested.append((child, prefix + field.name))
    yield text.short_description or ""
    yield "\n".join(["| key | default | meaning |", "| --- | --- | --- |", *rows])
    for child, key in nested:
        yield f"## {key}"
        yield from _tables(child, f"{key}.", seen)


def pages() -> dict[Path, str]:
    parts = {"reference.md": reference(), "settings.md": settings()}
    return {Path(__file__).with_name(name): "\n\n".join(x) + "\n" for name, x in parts.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
