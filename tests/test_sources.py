"""Copies and pieces of one recording stay on one side of a split."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from sklearn.linear_model import RidgeClassifier

from ivtorch.config import EMConfig, ModelConfig
from ivtorch.data.alike import merge_alike
from ivtorch.data.clips import Clips
from ivtorch.data.manifest import list_labelled
from ivtorch.data.tables import read_table
from ivtorch.models.extraction import clip_ivectors
from ivtorch.models.extractor import Extractor
from ivtorch.models.fitting import fit_extractor


def partition(groups):
    """Which items are together, whatever the groups are called. An empty name is its own group."""
    names = [name or n for n, name in enumerate(groups)]
    return [names.index(name) for name in names]


def listed_groups(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "t.csv").write_text("\n".join(["path,label", *(f"{x},dog" for x in names)]))
    of_folder, of_table = (
        {entry.path: entry.group for entry in list_labelled(data).entries}
        for data in (folder, folder / "t.csv")
    )
    assert of_folder == of_table
    return [of_folder[folder / name] for name in names]


@pytest.mark.parametrize(
    "pattern",
    [
        "rec1{source}/00{piece}.wav",
        "{word}/take_{piece}.wav",
        "rec1{source}_00{piece}.wav",
        "{word}-chunk{piece}.wav",
        "{word}__{piece}.wav",
        "dog_00{source}{copy}.ogg",
        "{word}{copy}.ogg",
        "1-10003{source}-{take}-0.wav",
        "10003{source}-3-0-{piece}.wav",
        "0.9{piece}1_{piece}_{word}_{piece}.0s_9.0s.wav",
    ],
)
def test_names_that_show_a_source(pattern, tmp_path):
    names = [
        "dog/" + pattern.format(source=source, word=word, piece=piece, copy=copy, take="ABC"[piece])
        for source, word in enumerate(["farm", "park", "yard", "lane"])
        for piece, copy in enumerate(["", " (1)", " - Copy"])
    ]
    assert partition(listed_groups(tmp_path, names)) == [n - n % 3 for n in range(12)]


@pytest.mark.parametrize(
    "pattern",
    [
        "dog_{n:03}",
        "bark_{n:03}",
        "{n:03}",
        "dog ({n})",
        "2024_{n:03}",
        "2024050{odd}_0600{n:02}",
        "{side}/{n}",
    ],
)
def test_numbering_alone_shows_no_source(pattern, tmp_path):
    stems = [pattern.format(n=n, odd=n % 2, side=["near", "far"][n % 2]) for n in range(20)]
    assert listed_groups(tmp_path, [f"dog/{stem}.wav" for stem in stems]) == [""] * 20


def vectors_of(classes, sources, pieces, shared=1.0):
    """Each is its class's, plus `shared` of its source's, plus its own."""
    source = torch.arange(classes * sources).repeat_interleave(pieces)
    label = source // sources
    vectors = torch.randn(classes, 256)[label] + shared * torch.randn(len(source), 256)[source]
    return vectors + torch.randn(len(source), 256), torch.eye(classes)[label], source.tolist()


@pytest.mark.parametrize("classes", [1, 3])
def test_vectors_join_pieces_and_no_more(classes):
    vectors, targets, source = vectors_of(classes, 20, 14)
    assert partition(merge_alike(vectors, targets)) == partition([f"s{n}" for n in source])


def test_unrelated_clips_stay_mostly_apart_and_given_groups_stay_whole():
    vectors, targets, _ = vectors_of(3, 40, 1)
    groups = merge_alike(vectors, targets, ["farm", *map(str, range(118)), "farm"])
    assert groups[0] == groups[-1]
    assert len(set(groups)) > 100


def test_only_copies_leave_a_class_fewer_than_three_sources():
    vectors, targets, _ = vectors_of(3, 2, 10, shared=3)
    assert len(set(merge_alike(vectors, targets))) == 9
    vectors[:21] = vectors[0] + 1e-4 * torch.randn(21, 256)
    assert len(set(merge_alike(vectors, targets)[:21])) == 1


def test_the_smallest_sets_have_groups():
    assert merge_alike(torch.randn(1, 8), torch.ones(1, 1), ["a"]) == ["a"]
    assert merge_alike(torch.randn(2, 8), torch.eye(2), ["a", "b"]) == ["a", "b"]


def test_validation_of_nameless_pieces_is_near_that_of_fresh_recordings(shared_data):
    rows = read_table(shared_data / "esc50/meta/esc50.csv", ["filename"])
    rows = list({r["src_file"]: r for r in rows if 10 <= int(r["target"]) < 20}.values())
    pieces, labels, fresh = [], [], []
    for label in range(10):
        for n, row in enumerate([r for r in rows if int(r["target"]) == 10 + label][:16]):
            samples, rate = soundfile.read(
                Path(shared_data, "esc50/audio", row["filename"]), dtype="float32"
            )
            some = torch.from_numpy(samples)[: 5 * rate // 2].split(rate // 2)[: 5 if n < 6 else 1]
            pieces += some
            labels += [label] * len(some)
            fresh += [n >= 6] * len(some)
    extractor = Extractor(ModelConfig(streams=ModelConfig().streams[:5]))
    labels, known = np.array(labels), np.flatnonzero(~np.array(fresh))
    fit_extractor(extractor, [pieces[n] for n in known], EMConfig(4, 2, 10_000, windows_per_clip=0))
    vectors, targets = clip_ivectors(extractor, pieces), torch.eye(10)[labels[known]]

    def flattery(groups):
        folds = Clips([pieces[n] for n in known], targets, list("0123456789"), rate, groups).folds(
            5, 0
        )
        gaps = []
        for fold in range(5):
            train, held = known[folds != fold], known[folds == fold]
            model = RidgeClassifier(class_weight="balanced").fit(vectors[train], labels[train])
            gaps.append(
                model.score(vectors[held], labels[held])
                - model.score(vectors[fresh], labels[fresh])
            )
        return np.mean(gaps)

    assert flattery(None) > 0.25
    assert abs(flattery(merge_alike(vectors[known], targets))) < 0.15
