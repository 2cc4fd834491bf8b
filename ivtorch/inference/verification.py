"""Speaker verification in one call: from a trial list to scores, EER and minDCF."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from ivtorch.backends.speakers import COHORT_TOP, SHRINKAGE, PairScorer, Scoring, score_pairs
from ivtorch.data.entries import Entry
from ivtorch.data.kaldi import SPEAKERS, read_list
from ivtorch.data.manifest import Manifest
from ivtorch.data.recordings import Audio, list_audio, list_data
from ivtorch.data.sides import Titles, find_sides
from ivtorch.data.tables import tidy
from ivtorch.data.trials import Trial, Trials, has_both_kinds, list_trials, numbered
from ivtorch.data.vectors import read_vectors
from ivtorch.detector import Detector
from ivtorch.functional.verification import P_TARGET
from ivtorch.inference.files import embed
from ivtorch.inference.trial_scores import TrialScores
from ivtorch.models.extractor import Extractor
from ivtorch.report.output import claim_folder
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note

_PIECE_SECONDS = 3.0


@torch.no_grad()
def verify(
    model: Detector | Extractor | None,
    trials: Trials,
    audio: Audio = None,
    out: str | Path | None = None,
    *,
    train: Audio = None,
    cohort: Audio = None,
    speakers: Mapping[str, str] | str | Path | None = None,
    scoring: Scoring | None = None,
    piece: float | None = None,
    shrinkage: float = SHRINKAGE,
    top: int = COHORT_TOP,
    p_target: float = P_TARGET,
    root: str | Path | None = None,
    sample_rate: int | None = None,
) -> TrialScores:
    """Score each trial, and measure the scores if the list has answers.

    Args:
        model: An extractor, or a detector for its extractor. With None, `audio`, `train` and
            `cohort` are vectors: a mapping from names, or `.npz`, `.ark` or `.scp` files.
        trials: A list in Kaldi's or VoxCeleb's form, or `(enrol, test, target)` for each trial.
        audio: What the trials name: as for `embed`, or a mapping from names to waveforms. By
            default the names are paths from `root`, or else from the list's folder.
        out: A new file for the scores: Kaldi's `enrol test score`, or a table if it is `.csv`.
        train: Recordings of other speakers: a folder for each, a manifest or a Kaldi data folder.
            Their mean is subtracted from every vector, and PLDA is fitted to them.
        cohort: Recordings of other speakers, for adaptive score normalisation. They need no
            labels. Without `train`, their mean is subtracted.
        speakers: Each recording's speaker, as a mapping or an `utt2spk` file, for training data
            without labels and for enrolments that are speakers.
        scoring: Either `cosine` or `plda`. The default is PLDA if there is training data.
        piece: Training and cohort audio is cut into pieces of so many seconds; 0 leaves it whole.
            By default it is cut into 3 s only if PLDA would have too few recordings.
        shrinkage: The share of PLDA's within-speaker covariance that is replaced by a sphere.
        top: Each side is normalised by this many of its highest scores against the cohort.
        p_target: The prior of a target in minDCF.
        root: The folder in which the paths of lists and manifests start, if that is not their own.
        sample_rate: The rate in hertz of waveforms that come without one.
    """
    scoring = scoring or ("cosine" if train is None else "plda")
    PairScorer(1, scoring, shrinkage)
    require(scoring != "plda" or train is not None, "PLDA needs training data, named as train")
    require(0 < p_target < 1 and top > 1, "need p_target between 0 and 1, and top of 2 or more")
    require(
        isinstance(model, Detector | Extractor | None),
        f"the model must be an extractor, a detector or None, not a {type(model).__name__}",
    )
    require(not piece or (model and 0.1 <= piece <= 200), "piece needs audio, and 0.1 to 200 s")
    if out is not None:
        claim_folder(Path(out).parent, [Path(out).name])
    listed, root = list_trials(trials), Path(root) if root else None
    extractor = model.extractor if isinstance(model, Detector) else model
    reader = _Reader(extractor, _given_speakers(speakers), root, sample_rate)
    if audio is None and extractor:
        audio = _named_files(listed, root or (Path(trials).parent if _is_path(trials) else Path()))

    # Everything is listed and checked before any audio is read.
    tried = reader.listing(audio, "audio")
    sides = find_sides(listed, list(tried.items), tried.speakers)
    tried = tried.only({title for some in sides.values() for title in some})
    others = {
        role: reader.listing(given, role, labelled=role == "train" and scoring == "plda")
        for role, given in {"train": train, "cohort": None if cohort is train else cohort}.items()
        if given is not None
    }
    for role, some in others.items():
        if shared := len(some.identities() & tried.identities()):
            note(
                f"{shared} recordings are both in {role} and in the trials, which skews the figures"
            )
    if piece is None and extractor and scoring == "plda":
        piece = _needed_piece(others["train"], extractor.out_features)

    found = reader.vectors(tried)
    vectors = torch.stack([torch.cat([found[x] for x in some]).mean(0) for some in sides.values()])
    require(vectors.any(), "all vectors are zero: an extractor has to be fitted first")
    scorer, known = PairScorer(vectors.shape[1], scoring, shrinkage), dict[str, Tensor]()
    for role, some in others.items():
        rows = reader.vectors(some, piece)
        known[role] = torch.cat(list(rows.values()))
        require(
            known[role].shape[1] == vectors.shape[1],
            f"{role} has vectors of {known[role].shape[1]} values, and audio of {vectors.shape[1]}",
        )
        if len(known) == 1:
            labels = [some.speakers.get(title, "") for title, x in rows.items() for _ in x]
            scorer.initialise(known[role], labels)
    impostors = known.get("train" if cohort is train else "cohort")
    scores = score_pairs(scorer, vectors, numbered(listed, sides), impostors, top)
    result = TrialScores(listed, scores, p_target)
    if not has_both_kinds(listed):
        note("EER and minDCF need a list with both target and non-target trials")
    if out is not None:
        result.write(out)
    return result


class _Listing(NamedTuple):
    """Recordings, as entries or as vectors, and the speakers that are known; both by title."""

    items: Mapping[str, Entry | Tensor]
    speakers: Mapping[str, str]

    def only(self, titles: set[str]) -> "_Listing":
        return self._replace(items={k: x for k, x in self.items.items() if k in titles})

    def identities(self) -> set[object]:
        """What is equal for one recording in two listings."""
        return {
            (x.path.resolve(), x.fragment) if isinstance(x, Entry) else x.numpy().tobytes()
            for x in self.items.values()
        }


@dataclass
class _Reader:
    """Lists and embeds audio; or, without an extractor, reads vectors."""

    extractor: Extractor | None
    speakers: dict[str, str]
    root: Path | None
    sample_rate: int | None

    def listing(self, given: Audio, role: str, labelled: bool = False) -> _Listing:
        items: Mapping[str, Entry | Tensor]
        if self.extractor is None:
            items = read_vectors(given, role, self.root)
        else:
            items = self._entries(given, role, labelled, self.extractor.config.frame_dim)
        require(items, f"{role} holds no recordings")
        titles = Titles(items)
        named = {title: x for name, x in self.speakers.items() if (title := titles.find(name))}
        own = {k: x.labels for k, x in items.items() if isinstance(x, Entry)}
        speakers = {title: x[0] for title, x in own.items() if len(x) == 1} | named
        lacking = [title for title in items if title not in speakers] if labelled else []
        require(
            not lacking,
            f"PLDA needs one speaker for each training recording, and {len(lacking)} lack it, such "
            f"as {min(lacking, default='')!r}: give speakers, or score by cosine",
        )
        return _Listing(items, speakers)

    def _entries(self, given: Audio, role: str, labelled: bool, dim: int) -> dict[str, Entry]:
        if isinstance(given, Mapping):
            entries = list_audio(list(given.values()), self.root, self.sample_rate, role, dim)
            require(len(entries) == len(given), f"{role} must map each name to one recording")
            return dict(zip(map(str, given), entries, strict=True))
        folders = given if isinstance(given, list | tuple) else [given]
        kaldi = all(_is_path(x) and Path(x, SPEAKERS).is_file() for x in folders)
        if kaldi or (labelled and not self.speakers):
            entries = list_data(given, self.root, "excerpts", self.sample_rate, None, dim).entries
        else:
            entries = list_audio(given, self.root, self.sample_rate, role, dim)
        return {entry.title: entry for entry in entries}

    def vectors(self, listing: _Listing, piece: float | None = None) -> dict[str, Tensor]:
        """For each title `(pieces, R)`."""
        if self.extractor is None:
            return {k: x[None] for k, x in listing.items.items() if isinstance(x, Tensor)}
        entries = [x._replace(key=k) for k, x in listing.items.items() if isinstance(x, Entry)]
        rows: dict[str, list[Tensor]] = {}
        size = piece or None
        for name, vector in embed(self.extractor, Manifest(entries), window=size, hop=size).items():
            rows.setdefault(name.rpartition("#t=")[0] if size else name, []).append(vector)
        return {title: torch.stack(some) for title, some in rows.items()}


def _is_path(value: object) -> TypeGuard[str | Path]:
    return isinstance(value, str | Path)


def _given_speakers(speakers: Mapping[str, str] | str | Path | None) -> dict[str, str]:
    if isinstance(speakers, str | Path):
        speakers = {name: line.value for name, line in read_list(Path(speakers)).items()}
    require(isinstance(speakers, Mapping | None), "speakers must be a mapping or an utt2spk file")
    return {tidy(str(name)): tidy(str(speaker)) for name, speaker in (speakers or {}).items()}


def _named_files(trials: list[Trial], folder: Path) -> Manifest:
    paths = {name: folder / name.replace("\\", "/") for trial in trials for name in trial[:2]}
    missing = [path for path in paths.values() if not path.is_file()]
    require(
        not missing,
        f"{len(missing)} of the {len(paths)} names in the trials are not files, such as "
        f"{min(missing, default='')}: name the audio too, as a folder or a Kaldi data folder",
    )
    return Manifest([Entry(name, path) for name, path in paths.items()])


def _needed_piece(train: _Listing, dim: int) -> float | None:
    """How one speaker varies can be learnt only from more repeats than a vector has values."""
    if len(train.items) - len(set(train.speakers.values())) >= dim:
        return None
    note(f"Few training recordings share a speaker, so they are cut into {_PIECE_SECONDS:g} s each")
    return _PIECE_SECONDS
