"""A torchaudio that was built for another torch is reported with its remedy."""

import runpy
import sys

import pytest

from ivtorch.features import bases
from ivtorch.runtime.errors import InputError


@pytest.mark.parametrize("kind", ["OSError", "ImportError", "RuntimeError"])
def test_the_message_has_the_cause_and_the_command(kind, tmp_path, monkeypatch):
    (tmp_path / "torchaudio.py").write_text(f"raise {kind}('libcudart.so.13')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "torchaudio", "torchaudio.functional":
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(InputError, match=r"libcudart\.so\.13.*pip install .*/whl/cpu$"):
        runpy.run_path(bases.__file__)
