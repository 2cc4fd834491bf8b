"""Classes named by their path, `module.Class`."""

import importlib
import inspect
import linecache
import sys
from pathlib import Path
from typing import Any

from ivtorch.runtime.errors import InputError

_LIBRARIES = ("ivtorch", "torch", "pytorch_lightning")


class _KnownPath(str):
    """The path of a class that is already at hand, and may not be importable."""

    target: Any


def class_path(named: str | type) -> str:
    """A path for a config, from the path or the class itself."""
    if isinstance(named, str):
        return named
    path = _KnownPath(f"{named.__module__}.{named.__name__}")
    path.target = named
    return path


def resolve(path: str) -> Any:
    """Import what the path names, also from a file in the working directory."""
    if isinstance(path, _KnownPath):
        return path.target
    module, _, name = path.rpartition(".")
    search_path = list(sys.path)
    sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(f"cannot import {path!r}, which must be module.Class: {error}") from error
    finally:
        sys.path[:] = search_path


def construct(path: str, **arguments: Any) -> Any:
    try:
        return resolve(path)(**arguments)
    except TypeError as error:
        raise InputError(f"cannot make {path} from {arguments}: {error}") from error


def source_of(part: object) -> str:
    """The text of the file that defines a user's function or object; else nothing."""
    named = part if inspect.isfunction(part) else type(part)
    file = getattr(sys.modules.get(named.__module__), "__file__", None)
    if not file or named.__module__.partition(".")[0] in _LIBRARIES:
        return ""
    return "".join(linecache.updatecache(file))
