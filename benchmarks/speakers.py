"""Kaldi's speaker recipe beside ivtorch, from the same WAV files to the same trials' scores.

`cpu` is CPU seconds on one thread, for training, both scorings and both conditions; `start` is
the part of it in which Python imports its libraries. `eer_gap` is the EER less that of Kaldi in
the same setup, and has the interval of a paired bootstrap. `multistream` and the default
model's streams are set against the last setup; `--systems '[ivector-plda]'` leaves them out.
"""

import json
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from pathlib import Path
from tempfile import TemporaryDirectory

import soundfile
import torch
from measuring import PYTHON, of_command
from speakers_kaldi import UBM_FRAMES, Setup, extraction, scoring

from ivtorch.config import (
    DetectorConfig,
    EMConfig,
    ModelConfig,
    StreamConfig,
    TrainingConfig,
    plain,
)
from ivtorch.experiments.speakers import CONDITIONS, SpeakersConfig, SpeakerTest
from ivtorch.functional.verification import interval
from ivtorch.inference.trial_scores import TrialScores
from ivtorch.report.text import Cell, write_rows
from ivtorch.runtime.errors import clean_exit, require
from ivtorch.runtime.parsing import parse_config
from ivtorch.runtime.progress import note

HERE = Path(__file__).resolve().parent
COLUMNS = "setup toolkit scoring condition eer eer_low eer_high min_dcf min_dcf_low min_dcf_high"
COLUMNS += " eer_gap eer_gap_low eer_gap_high cpu start"
Scored = dict[tuple[str, str], TrialScores]


@dataclass
class Config(SpeakersConfig):
    """The recipe's lists and its `multistream`, and the setups that both toolkits run.

    Args:
        kaldi: The folder of Kaldi's programs.
        standard: With VAD and CMVN, as Kaldi's recipes have them.
        tuned: What suited Kaldi best on held-out training speakers.
        repeats: Of each timing; the least counts.
    """

    kaldi: Path = Path("kaldi/bin")
    standard: Setup = field(default_factory=lambda: Setup(20, 30, 2, components=128, lda=70))
    tuned: Setup = field(default_factory=lambda: Setup(vad=False, cmvn=False, variances=True))
    repeats: int = 3


def write_lists(test: SpeakerTest, folder: Path) -> None:
    """16-bit WAV files under sorted ids, as Kaldi needs them."""
    keys = {}
    for name, waveforms in ({"train": test.pieces} | test.conditions).items():
        keys[name] = [f"{name}{number:07}" for number in range(len(waveforms))]
        for key, waveform in zip(keys[name], waveforms, strict=True):
            soundfile.write(folder / f"{key}.wav", waveform.numpy(), test.sample_rate)
        (folder / f"{name}.wavs").write_text("".join(f"{x} {x}.wav\n" for x in keys[name]))
    for name in CONDITIONS:
        lines = (f"{keys['whole'][a]} {keys[name][b]}\n" for a, b in test.pairs.tolist())
        (folder / f"{name}.trials").write_text("".join(lines))
    numbers = {speaker: f"s{n:06}" for n, speaker in enumerate(dict.fromkeys(test.speakers))}
    pairs = sorted(zip(map(numbers.__getitem__, test.speakers), keys["train"], strict=True))
    (folder / "utt2spk").write_text("".join(f"{key} {speaker}\n" for speaker, key in pairs))
    lines = (f"{k} {' '.join(x for _, x in own)}\n" for k, own in groupby(pairs, lambda x: x[0]))
    (folder / "spk2utt").write_text("".join(lines))


def kaldi_command(programs: Path, script: str) -> str:
    path = shlex.quote(str(programs.resolve()))
    return f"export PATH={path}:$PATH; unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE\n{script}"


def our_command(config: DetectorConfig, seed: int, way: str = "calls") -> str:
    program = shlex.quote(str(HERE / "speakers_ours.py"))
    return f"{PYTHON} {program} {way} {shlex.quote(json.dumps(plain(config)))} {seed}"


def like(setup: Setup) -> DetectorConfig:
    """The same features, sizes and iterations. The floor is lowered, since Kaldi has none."""
    arguments = {"cepstra": setup.cepstra, "bands": setup.bands, "deltas": setup.deltas}
    arguments |= {"floor_db": -60, "subtract_mean": setup.cmvn, "span": 3}
    stream = StreamConfig(
        feature_args=arguments,
        components=setup.components,
        rank=setup.rank,
        update_variances=setup.variances,
        vad=setup.vad,
    )
    em = EMConfig(setup.ubm_iterations, setup.matrix_iterations, UBM_FRAMES, clips=None)
    return DetectorConfig(ModelConfig(streams=[stream], window=None), TrainingConfig(em=em))


def read_scores(test: SpeakerTest, folder: Path, p_target: float) -> Scored:
    scored = {}
    for key in product(("cosine", "plda"), CONDITIONS):
        lines = (folder / "{}-{}.txt".format(*key)).read_text().splitlines()
        require(len(lines) == len(test.trials), f"{key}: some trials have no score")
        scores = torch.tensor([float(line.split()[2]) for line in lines], dtype=torch.float64)
        scored[key] = TrialScores(test.trials, scores, p_target)
    return scored


def race(
    commands: dict[str, str], config: Config, test: SpeakerTest, folder: Path
) -> Iterator[tuple[str, Scored, list[float]]]:
    """Each one's scores, and its least CPU time with its start. They take turns."""
    times: dict[str, list[list[float]]] = {name: [] for name in commands}
    scored, start = {}, folder / "start.txt"
    for _, (name, command) in product(range(config.repeats), commands.items()):
        for old in folder.glob("*.txt"):
            old.unlink()
        cpu = of_command(f"export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1\n{command}", folder).cpu
        times[name].append([cpu, float(start.read_text()) if start.exists() else 0.0])
        scored[name] = read_scores(test, folder, config.p_target)
        note(f"{name}: {cpu:.1f} CPU seconds")
    return ((name, scored[name], min(times[name])) for name in commands)


def rows(own: Scored, kaldi: Scored) -> Iterator[list[Cell]]:
    for key, scored in own.items():
        gaps = scored.draws()["eer"] - kaldi[key].draws()["eer"]
        figures = [x for values in scored.intervals().values() for x in values]
        yield [*key, *figures, scored.eer - kaldi[key].eer, *interval(gaps)]


def main() -> None:
    defaults = f"--config={HERE.parent / 'configs' / 'speakers.yaml'}"
    config, _ = parse_config(Config, [defaults, *sys.argv[1:]], __doc__)
    config.check()
    require((config.kaldi / "ivector-extract").is_file(), f"{config.kaldi}: has no ivector-extract")
    require(config.repeats > 0 and config.sample_rate == 16000, "need repeats ≥ 1, and 16,000 Hz")
    require(config.out is None, "the table goes to standard output, not to --out")
    test = SpeakerTest.read(config)
    write_rows(sys.stdout, [COLUMNS.split()])
    with TemporaryDirectory() as scratch:
        write_lists(test, folder := Path(scratch))
        for name, setup in {"standard": config.standard, "tuned": config.tuned}.items():
            commands = {
                "kaldi": kaldi_command(config.kaldi, extraction(setup) + scoring(setup)),
                "ivtorch": our_command(like(setup), config.seed),
                "ivtorch-staged": our_command(like(setup), config.seed, "staged"),
            }
            if name == "tuned" and "multistream" in config.systems:
                commands["multistream"] = our_command(config.multistream, config.seed)
                default = replace(config.multistream, model=ModelConfig(window=None))
                commands["default-streams"] = our_command(default, config.seed)
            results = list(race(commands, config, test, folder))
            for toolkit, scored, times in results:
                table = ([name, toolkit, *row, *times] for row in rows(scored, results[0][1]))
                write_rows(sys.stdout, table)
            sys.stdout.flush()


if __name__ == "__main__":
    with clean_exit():
        main()
