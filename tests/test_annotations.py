"""Annotation files and folders, as far as the entries that they list. No audio is read."""

import csv
import io
import itertools
import json
import os
from pathlib import Path

import pytest
import torch

from ivtorch.data.annotations.marks import Mark
from ivtorch.data.annotations.timing import evident_timing
from ivtorch.data.clips import Clips, Event
from ivtorch.data.manifest import list_labelled
from ivtorch.data.recordings import list_audio, mirrored_names
from ivtorch.report.labels import count_labels, describe_labels
from ivtorch.report.text import write_rows
from ivtorch.runtime.errors import InputError

EVENTS = [("pond.wav", "frog", 1.5, 3, True), ("pond.wav", "čáp", 61, 68, True)]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(*empty):
    for name in empty:
        write(name, "")


def write(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode(encoding, "surrogateescape"))
    return name


def listed(data, **options):
    entries = list_labelled(data, **options).entries
    return [(e.path.as_posix(), ";".join(e.labels), e.start, e.end, e.event) for e in entries]


def as_csv(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def regions(*events):
    return [{"start": start, "end": end, "labels": [label]} for _, label, start, end, _ in events]


RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)"
GRID = 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n'
SHORT_GRID = GRID + (
    '0 70 <exists> 1 "IntervalTier" "calls" 0 70 4 0 1.5 "" 1.5 3 "frog" 3 61 "" 61 68 "čáp"'
).replace(" ", "\n")
LONG_GRID = GRID + "xmin = 0\nxmax = 70\ntiers? <exists>\nsize = 2\nitem []:\n"
for tier, (_, label, start, end, _) in enumerate(EVENTS, 1):
    LONG_GRID += f"""  item [{tier}]:
    class = "IntervalTier"\n    name = "a ""tier"" 7"\n    xmin = 0\n    xmax = 70
    intervals: size = 2
    intervals [1]:\n      xmin = 1e-05\n      xmax = {start}\n      text = ""
    intervals [2]:\n      xmin = {start}\n      xmax = {end}\n      text = "{label}"\n"""
UPLOAD = "/data/upload/3/09af31bc-pond.wav"
TASK = {
    "data": {"audio": UPLOAD},
    "annotations": [{"result": [{"value": x} for x in regions(*EVENTS)]}],
}
EXPORTS = {
    "pond.Table.1.selections.txt": f"{RAVEN}\tCall type\n"
    + "".join(
        f"{n}\t{view} 1\t1\t{start}\t{end}\t200\t{label}\n"
        for n, (_, label, start, end, _) in enumerate(EVENTS)
        for view in ("Waveform", "Spectrogram")
    ),
    "pond.txt": "1,500000\t3,000000\tfrog\r\n\\\t200.0\t900.0\r\n61\t68\tčáp\r\n",
    "pond.TextGrid": SHORT_GRID,
    "pond.wav.TextGrid": LONG_GRID,
    "pond.rttm": ";; a remark\nSPKR-INFO pond 1 <NA> <NA> <NA> unknown frog <NA>\n"
    "SPEAKER pond 1 1.5 1.5 <NA> <NA> frog <NA> <NA>\nSPEAKER pond 1 61 7 <NA> <NA> čáp <NA>\n",
    "pond.ann": "pond.wav\tpark\t1.5\t3\tfrog\tmixture\tp1\n"
    "pond.wav\tpark\t61\t68\tčáp\tmixture\tp1\n",
    "pond.csv": "start,end,label\n1.5,3,frog\n61,68,čáp\n",
    "tut.txt": "pond.wav\t1.5\t3\tfrog\npond.wav\t61\t68\tčáp\n",
    "few-shot.csv": "Audiofilename,Starttime,Endtime,frog,čáp\n"
    "pond.wav,1.5,3,POS,NEG\npond.wav,61,68,NEG,POS",
    "studio.json": json.dumps([TASK, {"data": {"audio": "unheard.wav"}, "annotations": []}]),
    "studio-min.json": json.dumps([{"audio": UPLOAD, "id": 1, "sound": regions(*EVENTS)}]),
    "studio.csv": as_csv(
        ["id", "audio", "sound"],
        [1, "/data/local-files/?d=a%20b/pond.wav", json.dumps(regions(*EVENTS))],
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_what_annotation_tools_export(name):
    put("pond.wav", "pond.png")
    assert listed(write(name, EXPORTS[name])) == EVENTS
    assert [entry.path for entry in list_audio(name)] == [Path("pond.wav")]
    if name.startswith("pond"):
        assert listed(".") == EVENTS


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-16-le", "utf-8"])
def test_textgrids_as_praat_encodes_them(encoding):
    put("pond.wav")
    assert listed(write("pond.TextGrid", "\ufeff" + LONG_GRID, encoding)) == EVENTS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("pond.TextGrid", SHORT_GRID[:-9], "line 22: the TextGrid is cut off"),
        ("pond.TextGrid", SHORT_GRID.replace("\n4\n", "\n3\n"), "holds more than"),
        ("pond.txt", "soon\t2\tfrog\n3\t4\tfrog", "line 1: start 'soon'"),
        ("pond.txt", "1\t2\tgr\udcfcn", "line 1: is not UTF-8"),
        ("pond.rttm", "SPEAKER pond 1 1 2 <NA> <NA> tree frog <NA>", "line 1: .* no space"),
        ("pond.csv", "", "it is empty"),
        ("lake.txt", "1\t2\tfrog", "names no recording.*--root"),
        ("pond.txt", f"{RAVEN}\tA\tB\n1\tx\t1\t1\t2\t0\tfrog\tloud", "no column is plainly"),
        ("t.txt", f"{RAVEN}\tBegin File\n1\tx\t1\t1\t2\t0\ta\n2\tx\t1\t5\t6\t0\tb", "File Offset"),
        ("t.json", "[1]", "task 1: is not a task"),
        ("t.json", "[{", "not valid JSON"),
    ],
)
def test_damaged_exports_are_named(name, text, message):
    put("pond.wav")
    with pytest.raises(InputError, match=message):
        listed(write(name, text))


def test_a_raven_table_over_several_files_of_another_machine():
    put("north/x.wav", "south/x.wav")
    north, south = r"C:\north\x.wav", r"C:\south\x.wav"
    rows = [f"{RAVEN}\tBegin Path\tEnd Path\tFile Offset (s)\tSpecies"]
    rows += [f"1\tx\t1\t58\t61\t0\t{north}\t{south}\t58\tfrog"]
    rows += [f"2\tx\t1\t72\t74.5\t0\t{south}\t{south}\t12\ttoad"]
    assert listed(write("night.txt", "\n".join(rows))) == [
        ("north/x.wav", "frog", 58, None, True),
        ("south/x.wav", "frog", 0, 1, True),
        ("south/x.wav", "toad", 12, 14.5, True),
    ]
    Path("south/x.wav").unlink()
    with pytest.raises(InputError, match="both lead to"):
        listed("night.txt")


def test_label_studios_choices_and_recordings_without_regions():
    put("a.wav", "b.wav")
    header = ["annotation_id", "audio", "lead_time", "topic"]
    rows = [1, "a.wav", 2.5, '{"choices": ["frog", "rain"]}'], [2, "b.wav", 1, "rain"]
    assert [x[1] for x in listed(write("t.csv", as_csv(header, *rows)))] == ["frog;rain", "rain"]
    rows = [1, "a.wav", 2.5, json.dumps(regions(EVENTS[0]))], [2, "b.wav", 1, ""]
    assert listed(write("t.csv", as_csv(header, *rows)))[1] == ("b.wav", "", None, None, False)


def test_urbansound8k_and_fsd50k_as_published():
    put("audio/fold3/77-3-0-1.wav", "FSD50K.dev_audio/64760.wav")
    text = "slice_file_name,fsID,start,end,salience,fold,classID,class\n"
    table = write("metadata/UrbanSound8K.csv", text + "77-3-0-1.wav,77,40.5,44.5,1,3,3,dog_bark")
    assert listed(table) == [("audio/fold3/77-3-0-1.wav", "dog_bark", None, None, False)]
    assert list_labelled(table).entries[0].group == "77"
    assert listed(write(table, Path(table).read_text().replace("fsID", "id")))[0][2] is None
    text = 'fname,labels,mids,split\n64760,"Guitar,Music","/m/1,/m/2",train'
    table = write("FSD50K.ground_truth/dev.csv", text)
    assert listed(table) == [("FSD50K.dev_audio/64760.wav", "Guitar;Music", None, None, False)]


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        *(
            (x, "1.5,3", "61,68")
            for x in ("Starttime,Endtime", "tmin,tmax", "begin,end", "onset,end")
        ),
        ("onset,duration", "1.5,1.5", "61,7"),
        ("Onset (ms),Offset (ms)", "1500,3000", "61000,68000"),
        ("onset,offset", "0:01.5,0:03", "00:01:01,1:08"),
    ],
)
def test_times_under_any_usual_header(header, first, second):
    text = f"file,{header},label\npond.wav,{first},frog\npond.wav,{second},čáp"
    assert listed(write("t.csv", text)) == EVENTS


@pytest.mark.parametrize(
    "header", ["from,to", "start_sample,end_sample", "start,fin", "debut,fin", "time,level"]
)
def test_a_time_column_that_is_not_understood_is_refused(header):
    with pytest.raises(InputError, match=f"'({header.replace(',', '|')})'.* may hold times"):
        listed(write("t.csv", f"file,{header},label\na.wav,1,2,frog\na.wav,3,4,toad"))


def test_other_numbers_are_named_and_do_no_harm(capsys):
    text = "file,fold,seconds,label\na.wav,1,2.5,frog\nb.wav,2,4,toad"
    assert [x[1:3] for x in listed(write("t.csv", text))] == [("frog", None), ("toad", None)]
    assert "not used: 'fold', 'seconds'" in capsys.readouterr().err


def test_points_and_rs_missing_values():
    text = '"","file","start","end","label"\n"1","a",3,3,"NA"\n"2","b",NA,NA,NA\n"3","c",0,0,"x"'
    expected = [
        ("a", "NA", 2.75, 3.25, True),
        ("b", "", None, None, False),
        ("c", "x", 0, 0.25, True),
    ]
    assert listed(write("t.csv", text)) == expected


@pytest.mark.parametrize(
    ("rows", "events"),
    [
        ("0,5,dog 5,10,dog 10,15,cat 15,19.5,dog", False),
        ("0,3,dog 3,6, 6,9,cat 9,12,", False),
        ("2,4,dog 12,14,cat 16,16.5,", True),
        ("2,4,dog 12,14.5,cat 20,29,dog", True),
    ],
)
def test_one_odd_row_leaves_the_others_as_they_are(rows, events):
    table = write("t.csv", "\na.wav,".join(["file,start,end,label", *rows.split()]))
    assert {entry.event for entry in list_labelled(table).entries} == {events}
    assert len(list_audio(table)) == (1 if events else 4)


def test_no_row_turns_events_into_excerpts():
    rows = [Mark("t, line 1", "a", x, 0, end) for x in ((), ("dog",)) for end in (1, 3, 5, 7)]

    def meaning(marks):
        try:
            return evident_timing(marks)
        except InputError:
            return None

    for size in range(1, 5):
        for table in itertools.combinations_with_replacement(rows, size):
            meanings = {meaning(table), *(meaning([*table, row]) for row in rows)}
            assert not meanings >= {"events", "excerpts"}, table


def test_a_table_of_both_kinds_needs_its_header_or_the_option_to_say():
    rows = ",label\na.wav,0,2,dog\na.wav,5,12,cat"
    with pytest.raises(InputError, match=r"line 2 is brief.*line 3 is long.*--timing"):
        listed(write("t.csv", "file,start,end" + rows))
    assert [x[-1] for x in listed("t.csv", timing="events")] == [True, True]
    assert [x[-1] for x in listed(write("t.csv", "file,clip_start,clip_end" + rows))] == [False] * 2


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        *((x, ("a", "b")) for x in ("a,b", "['a', 'b']", '["a","b"]', "['a' 'b']", 'c("a", "b")')),
        ("[]", ()),
        ('["\\u010d\\u00e1p", "Chirp, tweet"]', ("čáp", "Chirp, tweet")),
        ("Chirp, tweet;", ("Chirp, tweet",)),
        ("[noise]", ("[noise]",)),
        ("(1)", ("(1)",)),
    ],
)
def test_lists_of_labels(cell, labels):
    table = write("t.csv", as_csv(["path", "labels"], ["a.wav", cell]))
    assert list_labelled(table).entries[0].labels == labels


@pytest.mark.parametrize("cell", ["Hoot, Owl", "[a, b]", "['a', 'b'", '{"a": 1}'])
def test_an_unclear_list_is_refused(cell):
    with pytest.raises(InputError, match=r"line 2: .*join labels with ';'"):
        listed(write("t.csv", as_csv(["path", "labels"], ["a.wav", cell])))


def test_train_reads_the_table_that_detect_writes():
    names = ["=a.wav", os.fsdecode(b"m\xe9sange.wav"), 'x\t"y".wav']
    put(*names)
    rows = [
        [name, 1.5, 9.0, label, 0.25]
        for name, label in zip(names, ["-x", "@y", "z, w"], strict=True)
    ]
    header = ["filename", "onset", "offset", "event_label", "score"]
    write_rows(text := io.StringIO(), [header, *rows], "\t")
    found = listed(write("results/events.tsv", text.getvalue()))
    assert found == [(name, label, 1.5, 9, True) for name, _, _, label, _ in rows]


def test_results_mirror_the_folders_and_are_read_back():
    files = ["north/x.WAV", "north/y.flac", "north/y.wav", "south/x.WAV"]
    put(*(f"sites/{name}" for name in files))
    names = list(mirrored_names("sites").values())
    assert names == ["north/x", "north/y.flac", "north/y.wav", "south/x"]
    assert list(mirrored_names(["sites/north/x.WAV", "sites/south"]).values()) == names[::3]
    for n, name in enumerate(names):
        write(f"tracks/{name}.txt", f"1.000\t2.000\tcall {n}\n" if n else "")
    found = [x[:2] for x in listed("tracks", root=Path("sites"))]
    assert found == [(f"sites/{x}", f"call {n}" if n else "") for n, x in enumerate(files)]
    table = write("t.csv", "path,start,end\nsites/south/x.WAV,0,5\nsites/south/x.WAV,5,10")
    assert list(mirrored_names(table).values()) == ["x#t=0,5", "x#t=5,10"]


def test_two_manifests_that_each_list_their_own_file():
    put("a/001.wav", "b/001.wav")
    tables = [write(f"{x}/t.csv", f"path,label\n001.wav,{x}\n{x}.wav,{x}") for x in "ab"]
    expected = [str(Path("a/001.wav")), "a.wav", str(Path("b/001.wav")), "b.wav"]
    assert [entry.title for entry in list_audio(tables)] == expected
    assert [entry.title for entry in list_labelled(tables).entries] == expected


def test_several_data_keep_their_own_meanings():
    put("clips/frog/a.wav", "site/pond.wav", "site/todo.wav", "site/_background/wind.wav")
    write("site/pond.txt", EXPORTS["pond.txt"])
    write("site/todo.txt", "Recorded at dawn.")
    table = write("review.csv", "path,clip_start,clip_end,label\nb.wav,3,4,")
    assert listed(["clips", "site", table]) == [
        ("clips/frog/a.wav", "frog", None, None, False),
        *(("site/pond.wav", *event[1:]) for event in EVENTS),
        ("site/_background/wind.wav", "", None, None, False),
        ("b.wav", "", 3, 4, False),
    ]
    with pytest.raises(InputError, match="nearly the same"):
        listed(["clips", write("t.csv", "path,label\nc.wav,Frog")])


def test_a_site_without_label_files_is_not_taken_for_a_class():
    put("data/north/x.wav", "data/south/x.wav")
    write("data/north/x.txt", "1\t2\tfrog")
    with pytest.raises(InputError, match="class folders or annotated recordings"):
        listed("data")
    write("data/south/x.rttm", "SPEAKER x 1 3 1 <NA> <NA> toad <NA> <NA>")
    assert [x[:2] for x in listed("data")] == [
        ("data/north/x.wav", "frog"),
        ("data/south/x.wav", "toad"),
    ]


def test_the_parts_of_a_data_set_are_not_classes():
    put("data/train/frog/a.wav", "data/test/frog/b.wav", "sounds/train/a.wav", "sounds/bus/b.wav")
    with pytest.raises(InputError, match="'test', 'train' look like parts of a data set"):
        listed("data")
    assert [x[1] for x in listed(["data/train", "sounds"])] == ["frog", "bus", "train"]


def test_birdnets_folders():
    names = ["-5 dB", "-hoot", "Chirp, tweet", "Noise", "hoot", "hoot,trill"]
    put(*(f"clips/{name}/a.wav" for name in names))
    labels = [entry.labels for entry in list_labelled("clips").entries]
    assert labels == [("-5 dB",), (), ("Chirp, tweet",), ("Noise",), ("hoot",), ("hoot", "trill")]


def test_what_windows_keeps_on_a_card_is_passed_over():
    put("card/a.WAV", "card/$RECYCLE.BIN/S-1/$R0.WAV", "card/System Volume Information/x.dat")
    assert [entry.path.name for entry in list_audio("card")] == ["a.WAV"]


def test_each_label_is_listed_with_its_clips_sources_and_seconds():
    targets = torch.tensor([[1.0, 0], [0, 1], [0, 1], [0, 1], [0, 0]])
    events = [None, None, None, [Event(0.5, 1, "hoot")], []]
    clips = Clips([torch.zeros(20)] * 5, targets, ["Noise", "hoot"], 10, list("abbcd"), events)
    assert count_labels(clips) == [("Noise", 1, 1, 2), ("hoot", 3, 2, 4.5), ("", 1, 1, 2)]
    lines = describe_labels(clips).splitlines()
    assert lines[2].split() == ["hoot", "3", "2", "4.5"]
    assert [line.split()[0] for line in lines if "_background" in line] == ["'Noise'"]
