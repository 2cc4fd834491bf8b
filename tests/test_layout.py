"""Imports point one way, and nobody pays for a library that they do not use."""

import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "ivtorch"
# Each line may import itself and the lines above it.
LAYERS = [
    "runtime",
    "config workspace",
    "functional",
    "em",
    "features",
    "models",
    "backends losses metrics",
    "data",
    "detector",
    "inference report",
    "training",
    "estimators experiments med_scoring",
    "cli __init__ __main__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}".split(".") for alias in node.names)


def test_imports_point_upwards_and_only_training_imports_lightning():
    for path in PACKAGE.rglob("*.py"):
        place = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for top, *rest in imports(path):
            assert "lightning" not in top or place == "training", path
            if top == "ivtorch":
                assert LEVEL[rest[0] if rest else "__init__"] <= LEVEL[place], (path, rest)


def loaded_by(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_help_needs_no_torch():
    assert "torch" not in loaded_by("from ivtorch.cli import main; main(['train', '--help'])")


def test_tagging_needs_no_training_library(model_folder, class_folders):
    arguments = ["tag", str(model_folder), str(class_folders / "test" / "dog")]
    heavy = {"pytorch_lightning", "torchmetrics", "sklearn", "matplotlib", "av"}
    assert not heavy & loaded_by(f"from ivtorch.cli import main; main({arguments})")


def test_models_need_only_torch_torchaudio_and_numpy():
    others = {"av", "soundfile", "sklearn", "jsonargparse", "safetensors", "pooch", "rich"}
    assert not others & loaded_by("import ivtorch.models.fitting, ivtorch.detector, ivtorch.losses")
