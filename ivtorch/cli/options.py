"""The commands' options."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ivtorch.config import DetectorConfig, Resources
from ivtorch.runtime.parsing import Parser

_AUDIO = "files, folders, manifests or Kaldi's lists"


def parse_options(arguments: Sequence[str]) -> tuple[str, Any]:
    """The command and its options. Only that command's parser is built, which saves time."""
    if not (arguments and arguments[0] in _COMMANDS):
        overview = Parser(
            prog="ivtorch", description="Find sound events from a few labelled clips."
        )
        commands = overview.add_subcommands(dest="command")
        for name, (summary, _) in _COMMANDS.items():
            commands.add_subcommand(name, Parser(), help=summary)
        overview.parse(arguments)
    name, (summary, add_options) = arguments[0], _COMMANDS[arguments[0]]
    parser = Parser(prog=f"ivtorch {name}", description=summary, allow_abbrev=False)
    add_options(parser)
    options = parser.parse(arguments[1:])
    if name in ("train", "fit-extractor"):
        made = [parser.make(kind, options) for kind in (DetectorConfig, Resources)]
        options["settings"], options["resources"] = made
    return name, options


def _train(parser: Parser) -> None:
    parser.usage = "%(prog)s DATA... --out MODEL [--config YAML] [--key.subkey VALUE] [options]"
    _add_data(parser)
    _add_fitting(parser)
    _add_several(parser, "--unlabelled", "AUDIO", "more audio for EM")
    parser.add_argument("--extractor", metavar="MODEL", type=Path, help="reuse a model's extractor")
    parser.add_argument(
        "--task",
        choices=["auto", "single-label", "multi-label"],
        help="by default, single-label if every clip has exactly one label",
    )
    _add_shared(parser)
    parser.add_configs(DetectorConfig, Resources)


def _fit_extractor(parser: Parser) -> None:
    parser.usage = "%(prog)s AUDIO... --out MODEL [--config YAML] [--key.subkey VALUE] [options]"
    parser.add_argument("audio", metavar="AUDIO", nargs="*", help=_AUDIO)
    _add_fitting(parser)
    parser.add_argument("--skip-bad", action="store_true", help="leave out unreadable files")
    _add_root(parser)
    parser.add_configs(DetectorConfig, Resources)


def _tag(parser: Parser) -> None:
    _add_model(parser)
    parser.add_argument("audio", metavar="AUDIO", nargs="+", help=_AUDIO)


def _detect(parser: Parser) -> None:
    _tag(parser)
    parser.epilog = "With - as AUDIO, events are printed while audio arrives on standard input."
    meaning = "write a table for each recording and one for all; a rerun does what is missing"
    parser.add_argument("--out", metavar="DIR", type=Path, help=meaning)
    parser.add_argument("--devices", metavar="N", type=int, help="GPUs or processes, with --out")
    parser.add_argument("--raven", metavar="DIR", type=Path, help="also write selection tables")
    parser.add_argument("--audacity", metavar="DIR", type=Path, help="also write label tracks")
    parser.add_argument("--plot", metavar="DIR", type=Path, help="also draw each file's scores")
    _add_several(parser, "--truth", "DATA", "timed labels to show in those pictures")
    meaning = "in place of the model's, for one label or for all; a higher one only removes events"
    _add_several(parser, "--threshold", "[LABEL=]SCORE", meaning)


def _embed(parser: Parser) -> None:
    _tag(parser)
    parser.add_argument(
        "--out", metavar="FILE", type=Path, required=True, help=".npz or Kaldi .ark"
    )
    parser.add_argument("--window", metavar="SECONDS", type=float, help="embed sliding windows")
    parser.add_argument("--hop", metavar="SECONDS", type=float, help="by default, half a window")


def _evaluate(parser: Parser) -> None:
    _add_model(parser)
    _add_data(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="tables and plots")
    parser.add_argument("--save-model", metavar="DIR", type=Path, help="a copy, with thresholds")
    parser.add_argument(
        "--precision", metavar="SHARE", type=float, help="that the copy should have"
    )
    parser.add_argument("--false-rate", metavar="N", type=float, help="or its false events an hour")


def _search(parser: Parser) -> None:
    parser.add_argument("examples", metavar="EXAMPLE", nargs="+", help="files, folders or tables")
    meaning = "the audio to search"
    parser.add_argument(
        "--in", dest="audio", metavar="AUDIO", nargs="+", required=True, help=meaning
    )
    parser.add_argument("--top", metavar="N", type=int, default=100, help="the most rows")
    parser.add_argument("--model", metavar="MODEL", type=Path, help="use its extractor")
    parser.add_argument("--label", metavar="NAME", help="of the rows")
    _add_shared(parser)


def _review(parser: Parser) -> None:
    parser.add_argument("table", metavar="TABLE", help="as `detect` or `search` printed it")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="for the page")
    parser.add_argument("--root", metavar="DIR", type=Path, help="where the table's paths start")


def _export(parser: Parser) -> None:
    _add_model(parser)
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help=".onnx or .pt2")


def _verify(parser: Parser) -> None:
    parser.add_argument("trials", metavar="TRIALS", help="a list in Kaldi's or VoxCeleb's form")
    meaning = "what the trials name, unless their names are paths; without --model, vectors"
    parser.add_argument("audio", metavar="AUDIO", nargs="*", help=meaning)
    parser.add_argument("--model", metavar="MODEL", type=Path, help="use its extractor")
    parser.add_argument("--out", metavar="FILE", type=Path, help="for the scores")
    _add_several(parser, "--train", "DATA", "other speakers, for the mean and for PLDA")
    _add_several(parser, "--cohort", "AUDIO", "other speakers, for score normalisation")
    parser.add_argument("--speakers", metavar="UTT2SPK", type=Path, help="for unlabelled data")
    meaning = "by default, PLDA if there is --train"
    parser.add_argument("--scoring", choices=["cosine", "plda"], help=meaning)
    parser.add_argument("--piece", metavar="SECONDS", type=float, help="cut the others' audio so")
    parser.add_argument("--top", metavar="N", type=int, help="cohort scores for each side")
    parser.add_argument("--p-target", metavar="PRIOR", type=float, help="in minDCF, if not 0.01")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    _add_root(parser)
    _add_features(parser)


def _import_kaldi(parser: Parser) -> None:
    meaning = "the mixture that aligns the frames, such as final.ubm or final.dubm"
    parser.add_argument("--ubm", metavar="FILE", type=Path, required=True, help=meaning)
    meaning = "such as final.ie"
    parser.add_argument("--extractor", metavar="FILE", type=Path, required=True, help=meaning)
    _add_new_model(parser)


def _score_med(parser: Parser) -> None:
    for name in "--ref", "--trials", "--detections", "--thresholds":
        parser.add_argument(name, metavar="CSV", type=Path, required=True, help="NIST's table")


def _add_model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder from `train`")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    _add_shared(parser)


def _add_fitting(parser: Parser) -> None:
    _add_new_model(parser)
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="of everything random")


def _add_new_model(parser: Parser) -> None:
    parser.add_argument("--out", metavar="MODEL", type=Path, required=True, help="a new folder")
    meaning = "precomputed frames in a second, if not 100"
    parser.add_argument("--frame-rate", metavar="N", type=int, help=meaning)


def _add_data(parser: Parser) -> None:
    parser.add_argument(
        "data", metavar="DATA", nargs="*", help="class folders, tables or annotated recordings"
    )
    meaning = "audio without the labels' sounds, such as recordings of the site"
    _add_several(parser, "--background", "AUDIO", meaning)
    parser.add_argument("--skip-bad", action="store_true", help="leave out unreadable files")
    parser.add_argument(
        "--timing",
        choices=["auto", "events", "excerpts"],
        default="auto",
        help="whether a table's times mark events amid background, or cut excerpts",
    )


def _add_shared(parser: Parser) -> None:
    _add_root(parser)
    parser.add_argument("--backend", metavar="MODULE.CLASS", help="a back-end of your own")
    parser.add_argument("--frame-head", metavar="MODULE.CLASS", help="a frame head of your own")
    _add_features(parser)


def _add_root(parser: Parser) -> None:
    parser.add_argument("--root", metavar="DIR", type=Path, help="where a table's paths start")


def _add_features(parser: Parser) -> None:
    meaning = "a feature module or aligner of your own that a saved model needs"
    _add_several(parser, "--features", "MODULE.CLASS", meaning)


def _add_several(parser: Parser, option: str, value: str, meaning: str) -> None:
    parser.add_argument(option, metavar=value, action="append", default=[], help=meaning)


_COMMANDS: dict[str, tuple[str, Callable[[Parser], None]]] = {
    "train": ("train a detector on labelled audio", _train),
    "tag": ("print each file's labels and scores, as CSV", _tag),
    "detect": ("print each event's onset and offset, as TSV", _detect),
    "fit-extractor": ("fit an i-vector extractor, without labels", _fit_extractor),
    "embed": ("write each file's i-vector, or those of its windows", _embed),
    "evaluate": ("measure a detector on labelled audio", _evaluate),
    "search": ("find more of a sound from a few examples, as TSV", _search),
    "review": ("make a page for marking events as right or wrong", _review),
    "export": ("write the tracker as ONNX, to run without PyTorch", _export),
    "verify": ("score a list of speaker trials, with EER and minDCF", _verify),
    "import-kaldi": ("convert Kaldi's UBM and extractor", _import_kaldi),
    "score-med": ("print NIST's table for a MED submission", _score_med),
}
