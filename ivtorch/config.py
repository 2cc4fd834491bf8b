"""Every setting of a model and of its training. The defaults are the `multistream` model."""

import json
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_type_hints

from ivtorch.runtime.errors import require
from ivtorch.runtime.plugins import class_path

MEMORY_GB, USUAL_RATE, USUAL_FRAME_RATE = 0.75, 16000, 100
MFCC, PATCHES = "ivtorch.features.MFCC", "ivtorch.features.Patches"
PRECOMPUTED, PRETRAINED = "ivtorch.features.Precomputed", "ivtorch.features.Pretrained"
FRAME_GMM = "ivtorch.models.FrameGMM"
Covariance = Literal["diagonal", "full"]


def _require_positive(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(value is None or value > 0, f"{name} must be positive, not {value}")


def plain(config: Any) -> dict[str, Any]:
    """A config as nested dicts, lists, numbers and text."""
    return json.loads(json.dumps(asdict(config), default=str))


def from_plain(kind: Any, values: Any) -> Any:
    """The config of this kind that `plain` described. A config itself is passed through."""
    kinds = [kind, *get_args(kind), *(x for inner in get_args(kind) for x in get_args(inner))]
    config: Any = next(filter(is_dataclass, kinds), None)
    if config and isinstance(values, list):
        return [from_plain(config, value) for value in values]
    if config and isinstance(values, dict):
        hints = get_type_hints(config)
        return config(**{name: from_plain(hints.get(name), x) for name, x in values.items()})
    return values


@dataclass
class StreamConfig:
    """One kind of features with its own UBM and matrix. The defaults are Huang's.

    Args:
        features: The class path of the feature module.
        feature_args: Further arguments for the feature module, beside `sample_rate`.
        components: The number of Gaussians in the UBM.
        rank: The length of the i-vector.
        order: With 1, the matrix models how a clip shifts the UBM's means. With 2, it models the
            variances as well.
        damping: Each component's statistics are divided by (count + 1) to this power.
        update_variances: Whether EM fits the matrix's residual variances. This needs order 1.
        vad: Whether quiet frames are left out of the UBM and of all statistics.
        vad_db: A frame is quiet if it lies this many decibels below its clip's mean power.
        covariance: Whether the UBM's Gaussians have `diagonal` or `full` covariances.
        aligner: The class path of a module whose posteriors take the place of the UBM's.
        aligner_args: Further arguments for the aligner, beside `sample_rate` and `components`.
    """

    features: str = MFCC
    feature_args: dict[str, Any] = field(default_factory=dict)
    components: int = 128
    rank: int = 64
    order: Literal[1, 2] = 1
    damping: float = 0.0
    update_variances: bool = False
    vad: bool = False
    vad_db: float = 20.0
    covariance: Covariance = "diagonal"
    aligner: str | None = None
    aligner_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.features = class_path(self.features)
        self.aligner = class_path(self.aligner) if self.aligner else None
        encoder = self.feature_args.get("encoder")
        if self.uses(PRETRAINED) and isinstance(encoder, str | Path):
            # A model refers to its encoder's folder, and is opened from anywhere.
            folder = Path(encoder).expanduser()
            encoder = folder.absolute() if folder.is_dir() else encoder
            self.feature_args = self.feature_args | {"encoder": str(encoder)}
        require(self.aligner or not self.aligner_args, "aligner_args need an aligner")
        require(0 < self.components <= 16384, "components must be 1 to 16,384")
        require(0 < self.rank <= 2048, "rank must be 1 to 2,048")
        require(0 <= self.damping <= 1, "damping must lie between 0 and 1")
        require(self.order == 1 or not self.update_variances, "update_variances needs order 1")
        require(0 <= self.vad_db <= 120, "vad_db must be 0 to 120")
        if self.vad:
            require(not self.uses(PRECOMPUTED), "vad needs audio: drop precomputed frames yourself")
        require(
            not (self.feature_args.get("drop_repeats") and (self.vad or self.aligner)),
            "drop_repeats would shift the frames against a vad's mask or an aligner's scores",
        )

    def for_tracking(self) -> "StreamConfig":
        """As a tracker can have it: every frame counts, and a diagonal UBM aligns them."""
        return replace(self, vad=False, covariance="diagonal", aligner=None, aligner_args={})

    def uses(self, features: str) -> bool:
        """Whether it has these built-in features, by whichever of their paths."""
        package, name = self.features.partition(".")[0], self.features.rpartition(".")[2]
        return f"{package}.features.{name}" == features


def _patch(*shape: float) -> dict[str, float]:
    names = ("height", "band_step", "duration", "time_step", "band_terms", "time_terms")
    return dict(zip(names, shape, strict=True))


_VERY_SHORT = {"frame": 0.004, "hop": 0.002, "bands": 8}
_SHORT = {"frame": 0.008, "hop": 0.004, "bands": 16}
_USUAL = {"frame": 0.025, "hop": 0.01, "bands": 32}
_LONG = {"frame": 0.064, "hop": 0.02, "bands": 128}
_RELATIVE = {"subtract_mean": True}
_TONAL, _MODULATION = _patch(16, 8, 0.08, 0.08, 11, 2), _patch(4, 4, 0.16, 0.04, 2, 9)


def _default_streams() -> list[StreamConfig]:
    """Four spectrograms, from 4 ms frames to 64 ms, most seen with and without their mean."""
    streams: list[tuple[str, dict[str, Any]]] = [
        (MFCC, _USUAL | {"cepstra": 13}),
        (MFCC, _SHORT | {"cepstra": 8}),
        (MFCC, _VERY_SHORT | {"cepstra": 4}),
        (PATCHES, _LONG | _TONAL),
        (PATCHES, _USUAL | _MODULATION),
        (MFCC, _SHORT | {"cepstra": 8} | _RELATIVE),
        (PATCHES, _VERY_SHORT | _patch(2, 2, 0.032, 0.016, 2, 8) | _RELATIVE),
        (PATCHES, _LONG | _TONAL | _RELATIVE),
        (PATCHES, _USUAL | _patch(16, 8, 0.06, 0.03, 8, 3) | _RELATIVE),
        (PATCHES, _USUAL | _patch(4, 4, 0.64, 0.08, 2, 10) | _RELATIVE),
    ]
    return [StreamConfig(*stream, components=64, order=2, damping=0.5) for stream in streams]


def _tracking_streams() -> list[StreamConfig]:
    """Smaller, since a block has few frames; and their levels and means mostly look back."""
    trailing = {"span": 4.0, "ahead": 0.24}
    streams: list[tuple[str, dict[str, Any]]] = [
        (MFCC, _USUAL | {"cepstra": 13}),
        (MFCC, _SHORT | {"cepstra": 8} | _RELATIVE),
        (PATCHES, _LONG | _TONAL),
        (PATCHES, _USUAL | _MODULATION),
        (PATCHES, _USUAL | _patch(16, 8, 0.06, 0.04, 8, 3) | _RELATIVE),
    ]
    return [StreamConfig(kind, args | trailing, 32, 32, damping=0.5) for kind, args in streams]


@dataclass
class TrackerConfig:
    """The part of a detector that scores every moment.

    Args:
        streams: The tracker's own streams. By default it has five that are made for it. If the
            model's streams were changed, it has a second set of those, without any pretrained
            encoder.
        block: The seconds from one score to the next.
        head: The class path of the frame head.
        head_args: Further arguments for the frame head, beside `in_features` and `num_classes`.
    """

    streams: list[StreamConfig] | None = None
    block: float = 0.08
    head: str = "ivtorch.backends.TemporalConvolutions"
    head_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.head = class_path(self.head)
        require(0.005 <= self.block <= 1, "block must be 0.005 to 1 second")


@dataclass
class ModelConfig:
    """What a detector is made of.

    Args:
        sample_rate: Audio is converted to this rate, in hertz. With 0, `train` chooses it from
            the sounds, and a model that you build yourself has 16,000.
        streams: The streams that describe a clip. Their vectors are joined into one.
        occupancy: Whether each i-vector is followed by its components' log shares of the frames.
        window: The length of a window, in seconds. With null, the model scores whole clips only,
            and finds no onsets.
        window_hop: The seconds from one window to the next.
        contrast: This much of a clip's mean window is subtracted from each of its windows.
        pooling: How the scores of a clip's windows are combined into the clip's score.
        words: If set, a whole clip is described by this many acoustic words, not by one
            i-vector. That suits long clips which hold many sounds.
        backend: The class path of the back-end.
        backend_args: Further arguments for the back-end, beside `in_features` and `num_classes`.
        task: Whether a clip has one label or any number. `auto` is single-label when every training
            clip has exactly one label.
        eta: If set, classes of a multi-label task compete, with this sharpness.
        tracker: The part that finds events. Without it, or without a window, events come from spans
            of the recording, which are scored like clips.
        trim_padding: Whether digital silence at a clip's ends is left out when it is tagged.
    """

    sample_rate: int = 0
    streams: list[StreamConfig] = field(default_factory=_default_streams)
    occupancy: bool = True
    window: float | None = 1.0
    window_hop: float = 0.5
    contrast: float = 0.5
    pooling: Literal["logsumexp", "attention", "mean"] = "logsumexp"
    words: int = 0
    backend: str = "ivtorch.backends.Linear"
    backend_args: dict[str, Any] = field(default_factory=dict)
    task: Literal["auto", "multi-label", "single-label"] = "auto"
    eta: float | None = None
    tracker: TrackerConfig | None = field(default_factory=TrackerConfig)
    trim_padding: bool = True

    def __post_init__(self) -> None:
        self.backend = class_path(self.backend)
        _require_positive(self, "window", "eta")
        require(0.005 <= self.window_hop <= 3600, "window_hop must be 0.005 to 3,600 seconds")
        require(
            self.frame_dim or 4000 <= (self.sample_rate or USUAL_RATE) <= 384_000,
            "sample_rate must be 4,000 to 384,000 Hz",
        )
        require(self.streams, "a model needs at least one stream")
        require(
            len({stream.uses(PRECOMPUTED) for stream in self.streams}) == 1,
            "a model takes either audio or precomputed frames, so its streams cannot mix them",
        )
        self.trim_padding = self.trim_padding and not self.frame_dim
        require(
            all(x == x.for_tracking() for x in (self.tracker and self.tracker.streams) or ()),
            "the tracker scores every moment with diagonal UBMs, so its streams cannot have vad, "
            "full covariances or an aligner",
        )
        require(0 <= self.words <= 8192, "words must be 0 to 8,192")
        require(self.window or not self.words, "words are kinds of window, so they need a window")
        shortened = any(stream.feature_args.get("drop_repeats") for stream in self.streams)
        require(not (shortened and self.window), "drop_repeats would shift the windows in time")
        hops = (self.window or self.window_hop) / self.window_hop
        require(abs(hops - round(hops)) < 1e-6, "window must be a whole number of window_hops")

    @property
    def frame_dim(self) -> int:
        """The values in a frame if the model takes precomputed frames; 0 if it takes audio."""
        dims = (x.feature_args.get("dim", 0) for x in self.streams if x.uses(PRECOMPUTED))
        return next(dims, 0)

    def with_rate(self) -> "ModelConfig":
        """With the usual sample rate, if none was chosen."""
        usual = self.frame_dim * USUAL_FRAME_RATE or USUAL_RATE
        return replace(self, sample_rate=self.sample_rate or usual)

    def for_frames(self, dim: int, frame_rate: int = USUAL_FRAME_RATE) -> "ModelConfig":
        """This model for precomputed frames. One stream takes the place of the default ones."""
        require(0 < frame_rate <= 10_000, "the frame rate must be 1 to 10,000 a second")
        one = StreamConfig(components=64, rank=min(128, 32 * dim), order=2, damping=0.5)
        streams = [
            replace(stream, features=PRECOMPUTED, feature_args={"dim": dim})
            for stream in ([one] if self.streams == _default_streams() else self.streams)
        ]
        hop = max(1, round(self.window_hop * frame_rate)) / frame_rate
        window = self.window and round(self.window / self.window_hop) * hop
        model = replace(self, streams=streams, trim_padding=False, window=window, window_hop=hop)
        return replace(model, sample_rate=dim * frame_rate)

    def settled_tracker(self) -> TrackerConfig | None:
        """The tracker that this model has, with its streams named."""
        # It learns from scenes that are mixed as audio, each of which is heard only once.
        if self.tracker is None or self.window is None or self.frame_dim:
            return None
        own = [stream.for_tracking() for stream in self.streams if not stream.uses(PRETRAINED)]
        usual = not own or own == _default_streams()
        streams = self.tracker.streams or (_tracking_streams() if usual else own)
        return replace(self.tracker, streams=streams)


@dataclass
class EMConfig:
    """How the UBMs and matrices are fitted.

    Args:
        ubm_iterations: The number of EM iterations for each UBM.
        matrix_iterations: The number of EM iterations for each matrix.
        ubm_frames: A UBM sees about this many frames, drawn evenly from the clips. With null, it
            sees all.
        clips: EM sees at most this many clips. With null, it sees all.
        windows_per_clip: A matrix sees each clip whole, and this many of its windows.
        realign_every: After every so many of a matrix's iterations but the last, its UBM's means
            move to the origin that it has learnt, and the clips are aligned anew. With 0, that
            never happens.
    """

    ubm_iterations: int = 8
    matrix_iterations: int = 4
    ubm_frames: int | None = 100_000
    clips: int | None = 1000
    windows_per_clip: int = 2
    realign_every: int = 0

    def __post_init__(self) -> None:
        _require_positive(self, "ubm_iterations", "matrix_iterations", "ubm_frames", "clips")
        require(self.realign_every >= 0, "realign_every must not be negative")


@dataclass
class AugmentationConfig:
    """How each clip is varied for tuning.

    Args:
        shift: Whether the clip is rotated in time.
        speed: Speed and pitch change together, by up to this share.
        gain_db: The standard deviation, in decibels, of a smooth random gain over frequency, and of
            the gain of a clip that is added.
        sums: The chance that a second clip is added, and its labels with it.
    """

    shift: bool = True
    speed: float = 0.12
    gain_db: float = 3.0
    sums: float = 0.5

    def __post_init__(self) -> None:
        require(0 <= self.speed <= 0.5 and self.gain_db >= 0, "need speed 0 to 0.5, gain_db ≥ 0")


@dataclass
class TuningConfig:
    """How gradient descent tunes the UBMs, matrices and back-ends together.

    Args:
        epochs: The most epochs that `train` runs, unless the `Trainer` is given its own
            `max_epochs`. With 0, every stream stays as EM fitted it.
        epoch_clips: An epoch is one pass over the training clips, or this many if that is fewer.
        batch_size: The number of clips in a step, over all ranks.
        pass_seconds: A rank with more audio in a step works through it in parts, twice. That
            bounds its memory and leaves the gradient exact.
        patience: `train` stops tuning on clips after this many epochs without a better score.
        feature_rate: The learning rate of a feature module or an aligner that has parameters.
        ubm_rate: The learning rate of the UBMs.
        matrix_rate: The learning rate of the matrices.
        backend_rate: The learning rate of the back-ends.
        augmentation: How the training clips are varied.
    """

    epochs: int = 5
    epoch_clips: int = 576
    batch_size: int = 32
    pass_seconds: float = 640.0
    patience: int = 3
    feature_rate: float = 1e-3
    ubm_rate: float = 1e-2
    matrix_rate: float = 1e-3
    backend_rate: float = 3e-3
    augmentation: AugmentationConfig = field(default_factory=AugmentationConfig)

    def __post_init__(self) -> None:
        _require_positive(self, "epoch_clips", "batch_size", "patience")
        rates = (self.feature_rate, self.ubm_rate, self.matrix_rate, self.backend_rate)
        require(min(self.epochs, *rates) >= 0, "epochs and rates must not be negative")


@dataclass
class ScenesConfig:
    """How the tracker is trained, on scenes that are mixed afresh for every step.

    Args:
        steps: The number of steps in `tuning.epochs` epochs. A `Trainer` that runs more epochs
            takes more steps.
        batch_size: The number of scenes in a step, over all ranks.
        seconds: The length of a scene.
        locating_steps: The number of steps for the small head that first finds the sounds in clips
            without times.
        loss_weight: The weight of the loss over blocks, beside their cross-entropy.
        dropout: The share of the block vectors' dimensions that a scene loses.
        head_rate: The learning rate of the frame head. The streams have the rates of `tuning`.
        weight_decay: The weight decay of the frame head.
    """

    steps: int = 720
    batch_size: int = 16
    seconds: float = 6.4
    locating_steps: int = 300
    loss_weight: float = 1.5
    dropout: float = 0.3
    head_rate: float = 3e-3
    weight_decay: float = 0.05

    def __post_init__(self) -> None:
        _require_positive(self, "steps", "batch_size", "locating_steps", "head_rate")
        require(1 <= self.seconds <= 60, "a scene must last 1 to 60 seconds")
        require(0 <= self.dropout < 1, "dropout must be at least 0 and below 1")
        require(min(self.loss_weight, self.weight_decay) >= 0, "weights must not be negative")


@dataclass
class TrainingConfig:
    """How a detector is trained.

    Args:
        loss: The path of a function of scores and targets, or of a class that makes one.
        loss_args: Further arguments for that function, or for the constructor of that class.
        loss_weight: The weight of the loss over clips. A figure of merit is at most 1, so 5 makes
            it weigh as much as the cross-entropy of a few classes.
        cross_entropy: The weight of the cross-entropy that stays beside the loss.
        warm_steps: The back-ends first take this many steps on cached vectors. In those, the
            objective moves from cross-entropy alone to the two weights above, since soft F1 gives
            almost no gradient to an untrained model.
        loss_steps: The number of steps on cached vectors that follow, with those two weights.
        backend_rate: The learning rate at the first of all those steps. It falls to zero.
        backend_windows: Back-ends are fitted on clips with up to this many windows in all.
        l2: The penalties on a back-end's weights that are tried. The validation clips choose one.
        folds: One of this many folds, split by source, is held out for validation.
        background: Whether back-ends also see steady noise, alone and around training clips.
        refit: Whether `train` ends by fitting the back-ends on the validation clips too.
        optimizer: The class path of the optimiser.
        optimizer_args: Further arguments for the optimiser. They replace the rates and decays that
            are set here.
        scheduler: The class path of a learning-rate scheduler for the tuning. By default the rates
            rise briefly, and fall to zero over the second half of the `Trainer`'s epochs.
        scheduler_args: Further arguments for the scheduler.
        scheduler_interval: Whether the scheduler steps after every `step` or every `epoch`. One
            that needs a metric is given `val_loss`.
        workers: The number of processes that mix each rank's clips, and again its scenes. With
            null, it depends on the cores and the device.
        em: How the UBMs and matrices are fitted.
        tuning: How the whole chain is tuned on clips.
        scenes: How the tracker is trained.
    """

    loss: str = "ivtorch.losses.MFoM"
    loss_args: dict[str, Any] = field(default_factory=dict)
    loss_weight: float = 5.0
    cross_entropy: float = 1.0
    warm_steps: int = 250
    loss_steps: int = 50
    backend_rate: float = 0.02
    backend_windows: int = 80_000
    l2: list[float] = field(default_factory=lambda: [3e-4, 3e-3])
    folds: int = 5
    background: bool = True
    refit: bool = True
    optimizer: str = "torch.optim.AdamW"
    optimizer_args: dict[str, Any] = field(default_factory=dict)
    scheduler: str | None = None
    scheduler_args: dict[str, Any] = field(default_factory=dict)
    scheduler_interval: Literal["step", "epoch"] = "epoch"
    workers: int | None = None
    em: EMConfig = field(default_factory=EMConfig)
    tuning: TuningConfig = field(default_factory=TuningConfig)
    scenes: ScenesConfig = field(default_factory=ScenesConfig)

    def __post_init__(self) -> None:
        self.loss, self.optimizer = class_path(self.loss), class_path(self.optimizer)
        self.scheduler = self.scheduler and class_path(self.scheduler)
        require(min(self.loss_weight, self.cross_entropy) >= 0, "weights must not be negative")
        require(0 <= (self.workers or 0) <= 256, "workers must be 0 to 256")
        _require_positive(self, "backend_rate", "backend_windows")
        require(2 <= self.folds <= 1000, "folds must be 2 to 1,000")
        require(self.l2 and min(self.l2) >= 0, "l2 needs one or more values from zero up")
        steps = (self.warm_steps, self.loss_steps)
        require(min(steps) >= 0 < max(steps), "warm_steps or loss_steps must be positive")


@dataclass
class DetectorConfig:
    """A model and how to train it: what `ivtorch train --config` reads.

    Args:
        model: What the detector is made of.
        training: How it is trained.
    """

    model: ModelConfig = field(default_factory=ModelConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)

    def with_backend(self, backend: str | type | None) -> "DetectorConfig":
        """With another back-end, if one is named."""
        path = class_path(backend or self.model.backend)
        return replace(self, model=replace(self.model, backend=path))

    def with_frame_head(self, head: str | type | None) -> "DetectorConfig":
        """With another frame head, if one is named."""
        if head is None:
            return self
        require(self.model.settled_tracker(), "a frame head needs a model with a tracker")
        tracker = replace(self.model.tracker or TrackerConfig(), head=class_path(head))
        return replace(self, model=replace(self.model, tracker=tracker))


@dataclass
class Resources:
    """What a job runs on.

    Args:
        devices: The number of GPUs, or else of CPU processes, on each node. The default is one, or
            as many as `torchrun` started.
        trainer: Other arguments of Lightning's `Trainer`, as in `--trainer.num_nodes 2`.
        work: A folder for the cache and checkpoints, which is kept. By default they lie with
            the output until the job ends.
        memory_gb: The most gigabytes of audio that a rank holds. It holds as much again of features
            or statistics.
    """

    devices: int | list[int] | Literal["auto"] | None = None
    trainer: dict[str, Any] = field(default_factory=dict)
    work: Path | None = None
    memory_gb: float = MEMORY_GB

    def trainer_arguments(self) -> dict[str, Any]:
        return self.trainer | ({} if self.devices is None else {"devices": self.devices})
