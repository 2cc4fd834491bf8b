"""The commands' options."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path


def parse_options(arguments: Sequence[str]) -> Namespace:
    parser = ArgumentParser("ivtorch", description="Find sound events from clip-level labels.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *positionals: str) -> ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if "MODEL" in positionals:
            sub.add_argument("model", metavar="MODEL", type=Path, help="a folder from `train`")
            sub.add_argument("--device", default="cpu", help="such as cuda; by default cpu")
        if "AUDIO" in positionals:
            sub.add_argument("audio", metavar="AUDIO", nargs="+", help="files, folders, manifests")
        if "DATA" in positionals:
            _add_data(sub, needed=name == "train")
        _add_shared(sub)
        return sub

    train = command("train", "train a detector on labelled audio", "DATA")
    train.add_argument("--out", metavar="MODEL", type=Path, required=True, help="a new folder")
    train.add_argument("--seed", metavar="N", type=int, default=0)
    train.add_argument("--unlabelled", metavar="AUDIO", action="append", default=[], help="for EM")
    train.add_argument("--extractor", metavar="MODEL", type=Path, help="reuse a model's extractor")
    _add_settings(train, arguments)

    command("tag", "print each file's labels and scores, as CSV", "MODEL", "AUDIO")

    detect = command("detect", "print each event's onset and offset, as TSV", "MODEL", "AUDIO")
    detect.add_argument("--audacity", metavar="DIR", type=Path, help="also write label tracks")
    detect.add_argument("--plot", metavar="DIR", type=Path, help="also draw each file's scores")
    detect.add_argument(
        "--threshold",
        metavar="[LABEL=]SCORE",
        type=_threshold,
        action="append",
        default=[],
        help="in place of the model's, for one label or for all; a higher one only removes events",
    )

    embed = command("embed", "write each file's i-vector", "MODEL", "AUDIO")
    embed.add_argument("--out", metavar="FILE", type=Path, required=True, help=".npz or Kaldi .ark")

    evaluate = command("evaluate", "measure a detector on labelled audio", "MODEL", "DATA")
    evaluate.add_argument("--out", metavar="DIR", type=Path, required=True, help="tables and plots")
    evaluate.add_argument("--save-model", metavar="DIR", type=Path, help="a copy, with thresholds")
    aim = evaluate.add_mutually_exclusive_group()
    aim.add_argument("--precision", metavar="SHARE", type=float, help="that the copy should have")
    aim.add_argument("--false-rate", metavar="N", type=float, help="its false events an hour")

    summary = "print NIST's table for a MED submission"
    score = commands.add_parser("score-med", help=summary, description=summary)
    for name in "--ref", "--trials", "--detections", "--thresholds":
        score.add_argument(name, metavar="CSV", type=Path, required=True)
    return parser.parse_args(arguments)


def _threshold(text: str) -> tuple[str, float]:
    label, _, score = text.rpartition("=")
    try:
        return label, float(score)
    except ValueError:
        raise ArgumentTypeError(f"{score!r} is not a number") from None


def _add_data(parser: ArgumentParser, needed: bool) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        nargs=None if needed else "?",
        type=Path,
        help="class folders, or a manifest",
    )
    parser.add_argument(
        "--background",
        metavar="AUDIO",
        action="append",
        default=[],
        help="audio without the labels' sounds, such as recordings of the site",
    )
    parser.add_argument("--skip-bad", action="store_true", help="leave out unreadable files")
    parser.add_argument(
        "--timing",
        choices=["auto", "events", "excerpts"],
        default="auto",
        help="whether a manifest's times mark events amid background, or cut excerpts",
    )


def _add_shared(parser: ArgumentParser) -> None:
    parser.add_argument("--root", metavar="DIR", type=Path, help="where a manifest's paths start")
    parser.add_argument("--backend", metavar="MODULE.CLASS", help="a back-end of your own")
    parser.add_argument("--frame-head", metavar="MODULE.CLASS", help="a frame head of your own")
    parser.add_argument(
        "--features",
        metavar="MODULE.CLASS",
        action="append",
        default=[],
        help="a feature module of your own that a saved model needs",
    )


def _add_settings(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    """Options that are handed on to the config's parser, which is slow to build."""

    def hand_on(option: str, key: str, dest: str, **shown: str) -> None:
        prefix = f"{key}={{}}".format
        parser.add_argument(option, dest=dest, action="append", default=[], type=prefix, **shown)  # type: ignore[arg-type]

    hand_on("--config", "--config", "configs", metavar="YAML", help="by default, multistream")
    hand_on(
        "--task",
        "--model.task",
        "settings",
        metavar="{single-label,multi-label}",
        help="by default, single-label if every clip has exactly one label",
    )
    hand_on("--devices", "--devices", "resources", metavar="N", help="GPUs, or else processes")
    hand_on("--work", "--work", "resources", metavar="DIR", help="keep cache and checkpoints here")
    hand_on("--memory-gb", "--memory_gb", "resources", metavar="GB", help="beyond it, use the disk")
    homes = {"--model": "settings", "--training": "settings", "--trainer": "resources"}
    for option in {argument.partition("=")[0] for argument in arguments}:
        if "." in option and (dest := homes.get(option.partition(".")[0])):
            hand_on(option, option, dest, help=SUPPRESS)
    parser.epilog = (
        "Any key of the config is an option too, as in --training.tuning.epochs 0, and so is any "
        "argument of Lightning's Trainer, as in --trainer.num_nodes 2."
    )
