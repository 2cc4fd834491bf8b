import pytest
import soundfile
import torch
from helpers import RATE, tone

from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import list_labelled
from ivtorch.data.recordings import list_audio
from ivtorch.data.segments import read_clips
from ivtorch.runtime.errors import InputError
from ivtorch.workspace import Workspace


@pytest.fixture
def read(tmp_path):
    """Reads a table's text: each clip's name, labels and seconds."""
    (tmp_path / "audio").mkdir()
    for name, seconds in ("a", 2), ("b", 3), ("long", 40):
        soundfile.write(tmp_path / "audio" / f"{name}.wav", tone(seconds), RATE)

    holder = AudioHolder(RATE, Workspace())

    def read(text, **options):
        (tmp_path / "table.csv").write_bytes(text.encode())
        clips, entries = read_clips(list_labelled(tmp_path / "table.csv", **options), holder)
        return [
            (
                entry.path.stem,
                [x for x, on in zip(clips.labels, row, strict=True) if on],
                len(w) / RATE,
            )
            for entry, row, w in zip(entries, clips.targets, clips.waveforms, strict=True)
        ]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,labels,start,end\naudio/a.wav,dog;cat,0.5,2\naudio/b.wav,,0,3\n",
        "\ufeffpath,labels,start,end\r\naudio/a.wav,dog;cat,0.5,2\r\naudio/b.wav,,0,3\r\n",
        'path;labels;start;end\naudio/a.wav;"dog;cat";0,5;2\naudio/b.wav;;0;3\n',
        "path\tlabels\tstart\tend\naudio/a.wav\tdog; cat \t0,5\t2\naudio/b.wav\t\t0\t3\n",
        "My clips,,,\n\n Path , LABELS,Start (s),End (s)\n,,,\n"
        "audio\\a.wav,cat;dog;,.5,2\naudio\\b.wav,,0,3",
        "label,file,start,end\ndog,audio/a.wav,0.5,2\ncat,audio/a.wav,0.5,2\n,audio/b.wav,,\n",
    ],
    ids=["clean", "bom", "semicolons", "tabs", "spreadsheet", "a row a label"],
)  # fmt: skip
def test_tables_as_people_save_them(read, text):
    assert read(text, timing="excerpts") == [("a", ["cat", "dog"], 1.5), ("b", [], 3)]


def test_labels_stay_text(read):
    text = "path,labels\naudio/a.wav,NA;None;007\naudio/b.wav,čáp;c\u030ca\u0301p;=1+1\n"
    assert [labels for _, labels, _ in read(text)] == [["007", "NA", "None"], ["=1+1", "čáp"]]


def test_dcase_weak_labels_with_the_audio_elsewhere(read, tmp_path):
    text = "filename\tevent_labels\na.wav\tDog,Speech\nb.wav\tDog\n"
    assert read(text, root=tmp_path / "audio") == [("a", ["Dog", "Speech"], 2), ("b", ["Dog"], 3)]


@pytest.mark.parametrize(
    "header", ["filename\tonset\toffset\tevent_label", "path\tstart\tend\tlabels"]
)
def test_timed_events_label_blind_segments(read, header):
    rows = [
        "long.wav\t4\t6\tdog",
        "long.wav\t14.95\t15.9\tcat",
        "long.wav\t16\t16.1\tdog",
        "a.wav\t\t\t",
    ]
    found = read("\naudio/".join([header, *rows]))
    labels = [["dog"], ["dog"], [], ["cat", "dog"], [], [], [], []]
    assert found == [*(("long", x, 5) for x in labels), ("a", [], 2)]


def test_whole_segments_are_excerpts_and_the_option_decides_otherwise(read):
    text = "path,labels,start,end\naudio/long.wav,dog,5,15\n"
    assert read(text) == [("long", ["dog"], 10)]
    assert [labels for _, labels, _ in read(text, timing="events")][:4] == [
        [],
        ["dog"],
        ["dog"],
        [],
    ]
    assert read("path,labels,start\naudio/long.wav,rain,5\n") == [("long", ["rain"], 5)] * 7


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("audio/a.wav,Dog\naudio/b.wav,dog ", "'Dog' and 'dog' are nearly the same"),
        ("audio/x.wav,dog\naudio/y.wav,dog", r"(?s)line 2: no such file.*line 3: no such file"),
        ("audio/a.wav,dog,2,1", "line 2: the end, 1.0, is not after the start"),
        ("audio/a.wav,dog,0:61,2", "line 2: start '0:61' is not a plain number"),
        ("audio/a.wav,dog,0,1\naudio/b.wav,dog,1,", "line 3: has no end"),
        ("audio/a.wav,dog,0,1\naudio/a.wav,cat,,", "line 3: labels audio/a.wav as a clip"),
        ("audio/a.wav,dog,500,1500", "line 2: .* past the file's end"),
        ("audio/a.wav,dog,,,x\naudio/a.wav,cat,,,y", "line 3: .* two groups"),
        ('audio/a.wav,"dog, cat"\naudio/b.wav,dog', "join labels with ';'"),
        ("audio/a.wav,dog,,,,extra", "line 2 has more cells"),
        ('audio/a.wav,"dog\naudio/b.wav,cat', "quote"),
        ("http://127.0.0.1/a.wav,dog", "line 2: no such file"),
        (",dog", "line 2: the path is empty"),
        ("", "has no rows"),
    ],
)
def test_mistakes_are_named(read, rows, message):
    with pytest.raises(InputError, match=message):
        read(f"path,labels,start,end,group\n{rows}\n")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("path,tags", "no labels column"),
        ("a,b", r"no header.*\(path, filename.* line 1 has 'a', 'b'"),
    ],
)
def test_unknown_headers_are_named(read, header, message):
    with pytest.raises(InputError, match=message):
        read(f"{header}\naudio/a.wav,dog\n")


def test_audio_is_listed_by_file_or_by_excerpt(tmp_path):
    (table := tmp_path / "t.tsv").write_text("filename\tonset\toffset\na.wav\t0\t1\na.wav\t2\t3\n")
    assert [entry.title for entry in list_audio(table)] == ["a.wav"]
    table.write_text("path\tstart\tend\na.wav\t0\t1.5\na.wav\t2\t3\n")
    assert [entry.title for entry in list_audio([table])] == ["a.wav#t=0,1.5", "a.wav#t=2,3"]


def test_one_long_recording_still_has_validation_clips_but_a_group_stays_whole(read, tmp_path):
    for group, held in ("", 2), ("farm", 0):
        read(f"path,labels,start,end,group\naudio/long.wav,rain,0,40,{group}\n")
        clips, _ = read_clips(list_labelled(tmp_path / "table.csv"), AudioHolder(RATE, Workspace()))
        assert clips.held_out(5, 0).sum() == held
        assert torch.equal(clips.targets, torch.ones(8, 1))


def test_a_comma_before_three_digits_is_decimal_only_among_semicolons(tmp_path):
    (table := tmp_path / "clips.csv").write_text("path;labels;start\na.wav;dog;1,250")
    assert list_labelled(table).entries[0].start == 1.25
    table.write_text('path,labels,start\na.wav,dog,"1,250"')
    with pytest.raises(InputError, match="thousands or decimals"):
        list_labelled(table)
