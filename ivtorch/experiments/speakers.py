"""Speaker verification on a folder with `train/<speaker>/` and `trials.txt`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import permutations
from pathlib import Path

import torch
from torch import Tensor

from ivtorch.backends.speakers import (
    SHRINKAGE,
    PairScorer,
    Scoring,
    cohort_moments,
    normalise_scores,
    score_pairs,
)
from ivtorch.config import DetectorConfig
from ivtorch.data.audio import read_audio
from ivtorch.data.clips import Clips
from ivtorch.data.folders import class_files, read_each
from ivtorch.data.trials import Trial, has_both_kinds, list_trials, numbered
from ivtorch.experiments.baselines import GMMUBMSystem
from ivtorch.experiments.systems import SystemsConfig
from ivtorch.functional.randomness import seeded
from ivtorch.functional.verification import P_TARGET
from ivtorch.models import Extractor
from ivtorch.models.extraction import clip_ivectors
from ivtorch.models.fitting import fit_extractor
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.workspace import Workspace

SYSTEMS = ("gmm-ubm", "ivector-cosine", "ivector-plda", "multistream")
CONDITIONS = {"whole": None, "2s": 2}
"""The seconds that are kept of each test side, from its start."""
_HELD_OUT_EVERY, _HELD_OUT_SECONDS = 3, 4.0
# Every pair of held-out pieces is a trial.
_MOST_HELD_OUT = 1000
_ONE_KIND = "trials.txt needs both target and non-target trials"


@dataclass
class Backend:
    """How a system's vectors are scored.

    Args:
        scoring: By cosine, or by PLDA.
        shrinkage: The share of PLDA's within-speaker covariance that is replaced by a sphere.
        top: AS-norm takes this many of the training pieces' scores; 0 for no normalisation.
    """

    scoring: Scoring = "plda"
    shrinkage: float = SHRINKAGE
    top: int = 0

    def __post_init__(self) -> None:
        require(0 < self.shrinkage <= 1, "shrinkage must be above 0 and at most 1")
        require(self.top == 0 or self.top > 1, "top must be 0, or at least 2")


@dataclass
class SpeakersConfig(SystemsConfig):
    """The experiment. The i-vector systems use `paper`'s extractor.

    Args:
        data: A folder with `train/<speaker>/` and `trials.txt`, whose paths start there.
        held_out: Try a third of the training speakers in place of the trial list, for tuning.
        sample_rate: Audio is converted to this rate, in hertz.
        piece: Training recordings are cut into pieces of about this many seconds.
        p_target: The prior of a target in minDCF.
        gmm: The features and UBM of `gmm-ubm`, whose matrix is not used.
        gmm_top: AS-norm for `gmm-ubm`, as `top` below, with one piece of each training speaker.
        ivector_cosine: The back-end of `ivector-cosine`.
        ivector_plda: That of `ivector-plda`.
        multistream_scoring: That of `multistream`.
    """

    data: Path | None = None
    held_out: bool = False
    sample_rate: int = 16000
    piece: float = 3.0
    p_target: float = P_TARGET
    gmm: DetectorConfig = field(default_factory=DetectorConfig)
    gmm_top: int = 0
    ivector_cosine: Backend = field(default_factory=lambda: Backend("cosine"))
    ivector_plda: Backend = field(default_factory=Backend)
    multistream_scoring: Backend = field(default_factory=Backend)

    def check(self) -> None:
        own = self.backend or self.frame_head or self._own
        require(not own, "back-ends, losses and frame heads learn classes, and do not apply here")
        for name in self.systems:
            require(name in SYSTEMS, f"there is no system {name!r}, only {', '.join(SYSTEMS)}")
        require(0 < len(set(self.systems)) == len(self.systems), "name systems, and each once")
        require(0 <= self.seed < 2**32 and self.relevance > 0, "need seed ≥ 0 and relevance > 0")
        require(4000 <= self.sample_rate <= 384_000, "sample_rate must be 4,000 to 384,000 Hz")
        require(self.piece >= 0.5 and 0 < self.p_target < 1, "need piece ≥ 0.5, 0 < p_target < 1")
        Backend(top=self.gmm_top)

    def backends_by_system(self) -> dict[str, Backend]:
        chosen = self.ivector_cosine, self.ivector_plda, self.multistream_scoring
        return dict(zip(SYSTEMS[1:], chosen, strict=True))


@dataclass
class SpeakerTest:
    """Training pieces, and trials among other recordings. All audio is held in memory.

    Args:
        pieces: The training audio.
        speakers: Of each piece.
        recordings: By the names that the trials give them.
        trials: With their answers.
        sample_rate: The rate in hertz.
    """

    pieces: list[Tensor]
    speakers: list[str]
    recordings: dict[str, Tensor]
    trials: list[Trial]
    sample_rate: int

    @classmethod
    def read(cls, config: SpeakersConfig) -> "SpeakerTest":
        require(config.data, "name the folder with train/ and trials.txt, as --data DIR")
        folder, rate = config.data or Path(), config.sample_rate
        read, files = partial(read_audio, sample_rate=rate), class_files(folder / "train")
        trials = [] if config.held_out else list_trials(folder / "trials.txt")
        paths = {name: folder / name.replace("\\", "/") for trial in trials for name in trial[:2]}
        shared = {file.path.resolve() for file in files} & {x.resolve() for x in paths.values()}
        require(not shared, f"{min(shared, default='')}: is both in train/ and in the trials")
        require(config.held_out or has_both_kinds(trials), _ONE_KIND)
        decoded = [x for _, x in read_each(read, [*(file.path for file in files), *paths.values()])]
        training = [(file.label, x) for file, x in zip(files, decoded, strict=False)]
        recordings = dict(zip(paths, decoded[len(files) :], strict=True))
        if config.held_out:
            held = set(sorted({file.label for file in files})[2::_HELD_OUT_EVERY])
            sides = _cut([x for x in training if x[0] in held], _HELD_OUT_SECONDS * rate)
            training = [x for x in training if x[0] not in held]
            recordings = {str(n): x for n, (_, x) in enumerate(sides[:_MOST_HELD_OUT])}
            pairs = permutations(range(len(recordings)), 2)
            trials = [Trial(str(a), str(b), sides[a][0] == sides[b][0]) for a, b in pairs]
            require(has_both_kinds(trials), "held_out needs six or more speakers with 6 s each")
        speakers, pieces = zip(*_cut(training, config.piece * rate), strict=True)
        return cls(list(pieces), list(speakers), recordings, trials, rate)

    @property
    def conditions(self) -> dict[str, list[Tensor]]:
        """The recordings as test sides. As enrolments they are always whole."""
        return {
            name: [x[: seconds and seconds * self.sample_rate] for x in self.recordings.values()]
            for name, seconds in CONDITIONS.items()
        }

    @cached_property
    def pairs(self) -> Tensor:
        return numbered(self.trials, self.recordings)


def _cut(recordings: list[tuple[str, Tensor]], size: float) -> list[tuple[str, Tensor]]:
    """Equal pieces of about so many samples, each with its recording's speaker."""
    return [
        (speaker, piece)
        for speaker, x in recordings
        for piece in x.tensor_split(max(1, round(len(x) / size)))
    ]


class SpeakerSystems:
    """Fits each system to the training pieces, and scores the trials in each condition."""

    def __init__(
        self, config: SpeakersConfig, test: SpeakerTest, device: torch.device, workspace: Workspace
    ) -> None:
        self.config, self.test, self.device, self.workspace = config, test, device, workspace

    def scores(self, name: str) -> dict[str, Tensor]:
        if name == "gmm-ubm":
            return self._gmm_scores()
        backend = self.config.backends_by_system()[name]
        own = name == "multistream"
        training, sides = self._vectors(self.config.multistream) if own else self._paper_vectors
        scorer = PairScorer(training.shape[1], backend.scoring, backend.shrinkage)
        scorer.initialise(training, self.test.speakers)
        pairs = self.test.pairs + torch.tensor([0, len(sides["whole"])])
        cohort = training if backend.top else None
        return {
            name: score_pairs(scorer, torch.cat([sides["whole"], x]), pairs, cohort, backend.top)
            for name, x in sides.items()
        }

    def _extractor(self, config: DetectorConfig) -> Extractor:
        seed, model = self.config.seed, replace(config.model, sample_rate=self.test.sample_rate)
        with seeded(seed):
            extractor = Extractor(model).eval().to(self.device)
        fit_extractor(extractor, self.test.pieces, config.training.em, seed, None, self.workspace)
        return extractor

    @cached_property
    def _paper_vectors(self) -> tuple[Tensor, dict[str, Tensor]]:
        return self._vectors(self.config.paper)

    def _vectors(self, config: DetectorConfig) -> tuple[Tensor, dict[str, Tensor]]:
        embed = partial(ranks.shared_rows, partial(clip_ivectors, self._extractor(config)))
        return embed(self.test.pieces), {k: embed(x) for k, x in self.test.conditions.items()}

    def _gmm_scores(self) -> dict[str, Tensor]:
        """Each enrolment has a MAP-adapted model. So has each piece of the cohort."""
        test, top, stream = (
            self.test,
            self.config.gmm_top,
            next(iter(self._extractor(self.config.gmm))),
        )

        def adapted_to(waveforms: list[Tensor]) -> Callable[[list[Tensor]], Tensor]:
            names = list(map(str, range(len(waveforms))))
            clips = Clips(waveforms, torch.eye(len(names)), names, test.sample_rate)
            system = GMMUBMSystem(stream, self.config.relevance).fit(clips)
            return partial(ranks.shared_rows, system.score_each)

        enrolled, (enrol, tried) = adapted_to(test.conditions["whole"]), test.pairs.T
        scores = {name: enrolled(x)[tried, enrol] for name, x in test.conditions.items()}
        if top:
            cohort = list(dict(zip(test.speakers, test.pieces, strict=True)).values())
            impostors, of_models = adapted_to(cohort), cohort_moments(enrolled(cohort).T, top)
            for name, waveforms in test.conditions.items():
                moments = [of_models[enrol], cohort_moments(impostors(waveforms), top)[tried]]
                scores[name] = normalise_scores(scores[name], torch.stack(moments, 1))
        return scores
