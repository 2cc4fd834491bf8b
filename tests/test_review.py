"""The review page: what it is made from, and what it does in a real browser."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import RATE, tone
from matplotlib.image import imread

from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import list_labelled
from ivtorch.data.segments import read_clips
from ivtorch.report.review import review
from ivtorch.report.text import write_rows
from ivtorch.runtime.errors import InputError
from ivtorch.workspace import Workspace

MARKUP = "=<img src=x onerror=\"document.title=1\"></script>, 'é'"


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", tone(80, 2000), 2000)


def page_of(rows, out="page"):
    with (table := Path(f"{out}.tsv")).open("w", encoding="utf-8") as file:
        write_rows(file, [("filename", "onset", "offset", "event_label", "score"), *rows], "\t")
    return review(table, out)


def events_on(page):
    script = (page.parent / "review_files" / "events.js").read_text()
    return json.loads(script[script.index("{") : -2])["events"]


def test_low_scores_come_first_in_turns_and_overlapping_events_together():
    rows = [(1, 2, "dog", 0.1), (3, 4, "dog", 0.2), (5, 6, "cat", 3), (70, 71, "dog", 2)]
    page = page_of([("a.wav", *row) for row in [*rows, (70.5, 72, "cat", 9)]])
    assert [event["onset"] for event in events_on(page)] == [1, 70, 70.5, 5, 3]


@pytest.mark.parametrize(("hz", "high"), [(60_000, True), (3000, False)])
def test_ultrasound_is_shown_and_slowed_and_other_sound_is_not(hz, high):
    samples = np.pad(tone(0.4, 192_000, hz), 96_000)
    soundfile.write("bat.wav", samples + np.random.default_rng(0).normal(0, 1e-3, 268_800), 192_000)
    (event,) = events_on(page_of([("bat.wav", 0.5, 0.9, "bat", 1)]))
    assert event["high"] == high
    played, rate = soundfile.read(f"page/review_files/0{'-slow' * high}.flac")
    heard = np.abs(np.fft.rfft(played)).argmax() * rate / len(played)
    assert heard == pytest.approx(7500 if high else hz, rel=0.01)
    rows = imread("page/review_files/0.jpg").sum((1, 2))[::-1]
    height = (rows.argmax() + 0.5) / len(rows)
    assert event["hertz"] * height ** event["power"] == pytest.approx(hz, rel=0.05)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("b.wav", 1, 2, "dog", 1), r"b\.wav: no such file"),
        (("a.wav", 80.5, 82, "dog", 1), "line 3: the onset, 80.5 s, lies past the end"),
        (("a.wav", 2, 1, "dog", 1), "line 3: the end"),
        (("a.wav", "", "", "dog", 1), "line 3: has no onset"),
        (("a.wav", 1, 2, "", 1), "line 3: has no event_label"),
        (("a.wav", 3, 4, "dog", "high"), "line 3: the score 'high'"),
    ],
)
def test_a_bad_row_is_named_and_leaves_nothing_behind(row, message):
    with pytest.raises(InputError, match=message):
        page_of([("a.wav", 1, 2, "dog", 1), row])
    assert not list(Path().glob("page/*"))


def test_a_table_without_events_or_without_scores_is_refused():
    with pytest.raises(InputError, match="lists no events"):
        page_of([])
    Path("labels.csv").write_text("filename,onset,offset,event_label\na.wav,1,2,dog\n")
    with pytest.raises(InputError, match="has no header line with the columns"):
        review("labels.csv", "page")


def test_nothing_is_overwritten():
    page_of(rows := [("a.wav", 1, 2, "dog", -1)])
    with pytest.raises(InputError, match="nothing is overwritten"):
        page_of(rows)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    path = next(found, None) or pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path).new_context(offline=True)


@pytest.fixture
def tab(browser):
    errors, tab = [], browser.new_page()
    tab.on("pageerror", errors.append)
    yield tab
    tab.close()
    assert not errors


def press(tab, keys):
    for key in keys.split():
        tab.keyboard.press(key)


def saved(tab):
    """Downloaded to a folder of its own."""
    with tab.expect_download() as download:
        press(tab, "d")
    download.value.save_as(table := Path("downloads", "reviewed.csv"))
    return table


def test_marks_are_kept_and_saved_as_training_data(tab):
    shutil.copy("a.wav", name := "-<b>&'#%, é.wav")
    rows = [(name, 2 * n + 1, 2 * n + 2, MARKUP if n == 0 else "dog", n) for n in range(7)]
    tab.goto(address := page_of(rows).resolve().as_uri())
    tab.select_option("#order", "time")
    assert tab.inner_text("#label") == MARKUP
    assert tab.inner_text("#place").startswith(name)
    assert tab.locator("img, b").count() == 1
    press(tab, "Space")
    tab.wait_for_function("audio.currentTime > 0 && $('spectrogram').naturalWidth > 0")
    assert tab.evaluate("audio.duration") == pytest.approx(3)

    press(tab, "y n 1 u l")
    tab.keyboard.type("DOG; yak\n")
    press(tab, "y ArrowUp Backspace")
    tab.goto(page_of(rows[:6], "other").resolve().as_uri())
    assert tab.inner_text("#progress").startswith("0 of 6")
    tab.goto(address)
    assert tab.inner_text("#progress") == "5 of 7 marked: 1 right, 1 wrong, 2 relabelled, 1 unsure"
    assert "0:11.00 to" in tab.inner_text("#place")

    manifest = list_labelled(saved(tab))
    clips, entries = read_clips(manifest, AudioHolder(RATE, Workspace()))
    assert [(e.start, e.end, sorted(e.labels)) for e in entries] == [
        (1, 2, [MARKUP]),
        (3, 4, []),
        (5, 6, [MARKUP]),
        (9, 10, ["dog", "yak"]),
    ]
    assert clips.seconds.tolist() == [1] * 4
    assert len(set(clips.groups)) == 1


def test_only_audio_whose_labels_are_all_known_is_saved(tab):
    marked = [
        *[(0, 0.02, "dog", "y"), (1, 1.1, "dog", "n")],
        *[(2, 5, "cat", "n"), (3, 4, "dog", "y")],
        *[(6, 8, "cat", "y"), (7, 8.05, "dog", "y")],
        *[(9, 11, "cat", "n"), (10, 12, "dog", "u")],
        *[(13, 14, "dog", "y"), (14, 15, "dog", "y"), (14.2, 14.6, "cat", "n")],
        (16, 79, "cat", "n"),
    ]
    tab.goto(page_of([("a.wav", *row[:3], 1) for row in marked]).resolve().as_uri())
    tab.select_option("#order", "time")
    press(tab, "d")
    assert "Nothing to save" in tab.inner_text("#message")
    press(tab, " ".join(row[3] for row in marked))
    assert [(e.start, e.end, *e.labels) for e in list_labelled(saved(tab)).entries] == [
        *[(0, 0.16, "dog"), (0.9, 1.2)],
        *[(2, 3), (3, 4, "dog"), (4, 5)],
        *[(6, 7, "cat"), (7, 8, "cat", "dog")],
        (9, 10),
        *[(13, 14, "dog"), (14, 15, "dog")],
        (16, 76),
    ]
