"""The commands' options."""

from argparse import SUPPRESS, ArgumentParser, Namespace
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
            _add_data(sub)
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

    embed = command("embed", "write each file's i-vector", "MODEL", "AUDIO")
    embed.add_argument("--out", metavar="FILE", type=Path, required=True, help=".npz or Kaldi .ark")

    evaluate = command("evaluate", "measure a detector on labelled audio", "MODEL", "DATA")
    evaluate.add_argument("--out", metavar="DIR", type=Path, required=True, help="tables and plots")

    summary = "print NIST's table for a MED submission"
    score = commands.add_parser("score-med", help=summary, description=summary)
    for name in "--ref", "--trials", "--detections", "--thresholds":
        score.add_argument(name, metavar="CSV", type=Path, required=True)
    return parser.parse_args(arguments)


def _add_data(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=Path, help="class folders, or a manifest")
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
