"""The examples in the README and the guides run as they are written."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import soundfile
import torch
from helpers import RATE, run

ROOT = Path(__file__).parents[1]
PAGES = "extending", "extractors", "monitoring", "scaling", "training", "tutorial"


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{x}.md" for x in PAGES)],
)
@pytest.mark.usefixtures("few_steps")
def test_the_examples_run(page, class_folders, bank, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("clips").symlink_to(class_folders / "train")
    Path("more_clips").symlink_to(class_folders / "test")
    Path("season").symlink_to(class_folders / "test" / "dog")
    for name, noises in {"site": bank.noises[:3], "more_site": bank.noises[3:5]}.items():
        Path(name).mkdir()
        for number, noise in enumerate(noises):
            samples = noise.waveform[: 5 * RATE]
            soundfile.write(f"{name}/{number}.wav", samples / samples.abs().max(), RATE)
    recording = torch.cat([sound.waveform for sound in bank.events[12:48:6]])
    soundfile.write("recording.wav", recording / recording.abs().max(), RATE)

    examples, text = 0, (ROOT / page).read_text(encoding="utf-8")
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if named := re.match(r"# (\w+\.(py|yaml))\n", code):
            Path(named[1]).write_text(code, encoding="utf-8")
            monkeypatch.delitem(sys.modules, Path(named[1]).stem, raising=False)
        elif language == "python":
            exec(code, {})
            examples += 1
        # test_ranks.py covers several devices.
        for command in re.findall("^ivtorch (?!.*--devices)(.*)", code, re.MULTILINE):
            assert not run(capsys, *shlex.split(command, comments=True)).failure, command
            examples += 1
    assert examples


def test_the_reference_is_that_of_the_docstrings():
    for page, text in runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["pages"]().items():
        assert page.read_text(encoding="utf-8") == text, "run python docs/make_reference.py"


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
        for name, anchor in links:
            if name.startswith("https:"):
                continue
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings
                ], (page, anchor)
