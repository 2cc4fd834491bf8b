"""Classes named by their path, `module.Class`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from ivtorch.errors import InputError


def class_path(named: str | type) -> str:
    return named if isinstance(named, str) else f"{named.__module__}.{named.__name__}"


def construct(path: str, **arguments: Any) -> Any:
    """Import the class, also from a file in the working directory, and call it."""
    module, _, name = path.rpartition(".")
    search_path = list(sys.path)
    sys.path.append(str(Path.cwd()))
    try:
        maker = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(f"cannot import {path!r}, which must be module.Class: {error}") from error
    finally:
        sys.path[:] = search_path
    try:
        return maker(**arguments)
    except TypeError as error:
        raise InputError(f"cannot make {path} from {arguments}: {error}") from error
