"""What each command does. Each imports only what it needs, for a quick start."""

import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import torch

import ivtorch
from ivtorch.config import USUAL_FRAME_RATE
from ivtorch.data.clips import Event
from ivtorch.data.manifest import list_labelled
from ivtorch.data.recordings import mirrored_names
from ivtorch.detector import EVENT_PREFIX
from ivtorch.inference.companions import Companions
from ivtorch.report.detections import HEADER, event_rows
from ivtorch.report.text import Cell, print_table, printable, write_rows
from ivtorch.report.vectors import claim_vector_file, write_vectors
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import note


def train(options: Namespace) -> None:
    require(options.data, "name the labelled audio, as in: ivtorch train clips --out model")
    config = options.settings
    config.model.task = options.task or config.model.task
    require(
        options.extractor or not options.features,
        "--features is for loading a model; a new stream is named in model.streams",
    )
    detector = ivtorch.train(
        options.data,
        options.out,
        config,
        options.seed,
        backend=options.backend,
        frame_head=options.frame_head,
        background=options.background,
        unlabelled=options.unlabelled,
        extractor=options.extractor and ivtorch.load_extractor(options.extractor, options.features),
        skip_bad=options.skip_bad,
        root=options.root,
        timing=options.timing,
        resources=options.resources,
        frame_rate=options.frame_rate,
    )
    figures = detector.validation.items()
    of_clips = [row for row in figures if not row[0].startswith(EVENT_PREFIX)]
    of_events = [
        (name.removeprefix(EVENT_PREFIX), x) for name, x in figures if name.startswith(EVENT_PREFIX)
    ]
    if of_clips:
        print_table(f"Validation clips, {detector.config.task}", ["metric", "value"], of_clips)
    elif ranks.first():
        reason = "that needs clips to hold out, with a label and without it"
        print(f"No figures for clips ({detector.config.task}): {reason}")
    if of_events:
        print_table("Events in validation scenes", ["metric", "value"], of_events)
    if figures:
        note("These clips also chose the thresholds and the epoch; `evaluate` measures fresh ones")
    note(f"Saved {options.out}")


def fit_extractor(options: Namespace) -> None:
    require(options.audio, "name the audio, as in: ivtorch fit-extractor recordings --out model")
    ivtorch.fit_extractor(
        options.audio,
        options.out,
        options.settings,
        options.seed,
        skip_bad=options.skip_bad,
        root=options.root,
        resources=options.resources,
        frame_rate=options.frame_rate,
    )
    note(f"Saved {options.out}")


def tag(options: Namespace) -> None:
    detector = _load(options)
    with _going_on() as report:
        results = ivtorch.tag(detector, options.audio, report, options.root)
        write_rows(sys.stdout, [["path", "labels", *detector.labels]])
        write_rows(sys.stdout, ([r.path, ";".join(r.labels), *r.scores.values()] for r in results))


def detect(options: Namespace) -> None:
    detector, named = _load(options), dict(map(_threshold, options.threshold))
    thresholds = (dict.fromkeys(detector.labels, named.pop("")) if "" in named else {}) | named
    require(options.plot or not options.truth, "--truth is shown in the pictures of --plot")
    truth = list_labelled(options.truth, options.root)
    companions = Companions(options.audacity, options.raven, options.plot, truth)
    if any(name == "-" or Path(name).is_fifo() for name in options.audio):
        require(
            len(options.audio) == 1 and not (options.out or companions.files("")),
            "live input comes alone, and its events go to standard output",
        )
        return _detect_live(detector, options.audio[0], thresholds)
    with _going_on() as report:
        if options.out:
            with _on_devices(options) as device:
                arguments = options.out, report, options.root, thresholds, companions
                table = ivtorch.detect_into(detector.to(device), options.audio, *arguments)
            return note(f"Wrote {table}")
        require(not options.devices, "several devices need a folder for the results: give --out")
        dim = detector.config.frame_dim
        names = mirrored_names(options.audio, options.root, dim) if companions.files("") else {}
        companions.claim(names.values())
        results = ivtorch.detect(detector, options.audio, report, options.root, thresholds)
        write_rows(sys.stdout, [HEADER], "\t")
        for found in results:
            write_rows(sys.stdout, event_rows(found.path, found.events), "\t")
            if names:
                companions.write(names[found.entry.title], found, detector.config.sample_rate)


def _detect_live(detector: "ivtorch.Detector", name: str, thresholds: dict[str, float]) -> None:
    # Unbuffered, so that a read returns what has arrived.
    source, name = (sys.stdin.fileno(), "stdin") if name == "-" else (name, name)
    with open(source, "rb", buffering=0, closefd=source == name) as file:
        events = ivtorch.listen(detector, file, thresholds, name)
        for rows in chain([[HEADER]], (event_rows(name, [event]) for event in events)):
            write_rows(sys.stdout, rows, "\t")
            sys.stdout.flush()


@contextmanager
def _on_devices(options: Namespace) -> Iterator[torch.device]:
    """On the ranks that `--devices`, `torchrun` or `srun` ask for, if there are several."""
    started = max(int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    if max(started, options.devices or 1) == 1:
        yield _device(options)
        return
    from ivtorch.training.launch import launched

    devices = {"devices": options.devices} if options.devices else {}
    with launched({"accelerator": _device(options).type} | devices) as device:
        yield device


def embed(options: Namespace) -> None:
    extractor = ivtorch.load_extractor(options.model, options.features).to(_device(options))
    claim_vector_file(options.out)
    with _going_on() as report:
        sliding = {"window": options.window, "hop": options.hop}
        if vectors := ivtorch.embed(extractor, options.audio, report, options.root, **sliding):
            write_vectors(vectors, options.out)


def evaluate(options: Namespace) -> None:
    ivtorch.evaluate(
        _load(options),
        options.data,
        options.out,
        options.skip_bad,
        options.root,
        options.timing,
        background=options.background,
        save_model=options.save_model,
        precision=options.precision,
        false_rate=options.false_rate,
    ).print()
    note(f"Wrote {options.out}")


def search(options: Namespace) -> None:
    model = options.model and ivtorch.load_extractor(options.model, options.features)
    with _going_on() as report:
        audio = options.examples, options.audio
        found = ivtorch.search(*audio, options.top, model, options.label, report, options.root)
        write_rows(sys.stdout, [HEADER], "\t")
        for path, onset, offset, label, score in found:
            write_rows(sys.stdout, event_rows(path, [Event(onset, offset, label, score)]), "\t")


def review(options: Namespace) -> None:
    note(f"Open {ivtorch.review(options.table, options.out, options.root)}")


def export(options: Namespace) -> None:
    ivtorch.export(_load(options), options.out)
    note(f"Wrote {options.out}")


def verify(options: Namespace) -> None:
    require(options.model or options.audio, "name a --model, or vectors after the trials")
    model = options.model and ivtorch.load_extractor(options.model, options.features)
    names = "audio out train cohort speakers scoring piece top p_target root"
    given = {k: x for k in names.split() if (x := getattr(options, k)) not in (None, [])}
    result = ivtorch.verify(model and model.to(_device(options)), options.trials, **given)
    if not math.isnan(result.eer):
        rows: list[list[Cell]] = [
            [name, *(f"{x:.4f}" for x in figure)] for name, figure in result.intervals().items()
        ]
        title = f"{len(result.trials)} trials, with 95% intervals"
        print_table(title, ["metric", "value", "low", "high"], rows)
    elif not options.out:
        sys.stdout.writelines(result.lines())
    if options.out:
        note(f"Wrote {options.out}")


def import_kaldi(options: Namespace) -> None:
    frame_rate = USUAL_FRAME_RATE if options.frame_rate is None else options.frame_rate
    ivtorch.import_kaldi(options.ubm, options.extractor, options.out, frame_rate)
    note(f"Saved {options.out}")


def score_med(options: Namespace) -> None:
    from ivtorch import med_scoring

    tables = options.ref, options.trials, options.detections, options.thresholds
    med_scoring.print_nist_table(med_scoring.score_med(*tables))


def _threshold(text: str) -> tuple[str, float]:
    label, _, score = text.rpartition("=")
    try:
        return label, float(score)
    except ValueError:
        raise InputError(f"--threshold {text}: {score!r} is not a number") from None


def _load(options: Namespace) -> "ivtorch.Detector":
    classes = options.backend, options.features, options.frame_head
    return ivtorch.load(options.model, *classes).to(_device(options))


def _device(options: Namespace) -> torch.device:
    try:
        return torch.empty(0, device=options.device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use --device {options.device}: {error}") from None


@contextmanager
def _going_on() -> Iterator[Callable[[InputError], None]]:
    """Report each bad file as it comes, and fail once the rest are done."""
    faults = []

    def report(error: InputError) -> None:
        faults.append(error)
        note(f"error: {printable(str(error))}")

    yield report
    require(not faults, f"{len(faults)} of the files could not be used")
