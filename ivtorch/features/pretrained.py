"""The frames of a pretrained audio encoder."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ivtorch.features.bases import resample
from ivtorch.features.encoders import Encoder, load_encoder
from ivtorch.runtime.errors import require
from ivtorch.runtime.fingerprints import fingerprint
from ivtorch.workspace import Workspace, read_tensors, write_tensors

# A shorter clip is padded to so many seconds, which gives every encoder a frame.
_SHORTEST = 0.05
# Seconds of audio in one call of the encoder, which bounds its memory.
_CPU_SECONDS, _GPU_SECONDS = 20, 320


class Pretrained(nn.Module):
    """One layer of Whisper's encoder, or of wav2vec 2.0, HuBERT, WavLM or data2vec.

    The encoder hears each clip without padding, at its own sample rate and at a fixed level.

    Args:
        sample_rate: The rate of the waveforms, in hertz.
        encoder: A Hugging Face id, or a folder as `save_pretrained` writes it.
        layer: The layer whose frames are taken, counted from 0, which is the input of the first
            transformer layer. The default is the last.
        revision: The branch, tag or commit of an id.
        span: A longer clip is cut evenly into pieces of at most so many seconds.
        tune: Whether the encoder is trained, and so saved, with the model.
        augment: Whether tuning varies the clips although the encoder is frozen, which then has
            to run on every variation.
    """

    fingerprint: Tensor
    """Of a frozen encoder's weights. It is saved in their place."""
    stateful = True
    """It keeps frames, so threads may not share it."""

    def __init__(
        self,
        sample_rate: int,
        encoder: str | Path,
        layer: int | None = None,
        revision: str | None = None,
        span: float = 10.0,
        tune: bool = False,
        augment: bool = False,
    ) -> None:
        super().__init__()
        whole_number = layer is None or (isinstance(layer, int) and layer >= 0)
        require(whole_number, f"layer must be a whole number from 0 up, not {layer!r}")
        self.name, self.sample_rate, self.span = str(encoder), sample_rate, span
        self.tune, self.augment = tune, augment
        self.kept: KeptFrames | None = None
        loaded = load_encoder(self.name, revision, layer)
        require(0.5 <= span <= loaded.longest, f"span must be 0.5 to {loaded.longest:g} seconds")
        self.encoder: Encoder
        if tune:
            self.encoder = loaded.train()
            return
        # As no submodule, it is out of reach of `train`, optimisers and state dicts.
        vars(self)["encoder"] = loaded.eval().requires_grad_(False)
        # Without their names, which change between releases of the library.
        self.identity = fingerprint(sorted(map(fingerprint, loaded.parameters())))
        digest = torch.tensor(list(bytes.fromhex(self.identity)), dtype=torch.uint8)
        self.register_buffer("fingerprint", digest)

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`(B, S)` → `(B, T, D)`, and the numbers of frames."""
        like = next(self.encoder.parameters())
        clips = [x[:n].to(like) for x, n in zip(waveforms, lengths.tolist(), strict=True)]
        if self.kept and not waveforms.requires_grad:
            frames = [x.to(like) for x in self.kept.frames(self, clips)]
        else:
            frames = self.encode(clips)
        counts = lengths.new_tensor([len(x) for x in frames])
        return pad_sequence(frames, batch_first=True), counts

    def encode(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Each clip's frames `(T, D)`. Only pieces of one length share a call."""
        encoder, device = self.encoder, next(self.encoder.parameters()).device
        room = encoder.sample_rate * (_GPU_SECONDS if device.type == "cuda" else _CPU_SECONDS)
        # A frozen encoder's frames must be the same in every stage of training.
        with nullcontext() if self.tune else torch.autocast(device.type, enabled=False):
            pieces = [self._pieces(clip) for clip in clips]
            by_length = defaultdict(list)
            for piece in (x for own in pieces for x in own):
                by_length[len(piece)].append(piece)
            encoded = {}
            for length, same in by_length.items():
                batches = torch.stack(same).split(max(1, room // length))
                encoded[length] = iter(torch.cat([encoder(batch) for batch in batches]))
        return [torch.cat([next(encoded[len(x)]) for x in own]) for own in pieces]

    def _pieces(self, clip: Tensor) -> list[Tensor]:
        rate = self.encoder.sample_rate
        clip = resample(clip - clip.mean(), self.sample_rate, rate)
        clip = nn.functional.pad(clip, (0, max(0, round(_SHORTEST * rate) - len(clip))))
        pieces = clip.tensor_split(-(-len(clip) // int(self.span * rate)))
        return [nn.functional.layer_norm(x, x.shape, eps=1e-14) for x in pieces]

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """A frozen encoder still follows `to`."""
        if not self.tune:
            self.encoder._apply(fn)
        return super()._apply(fn, *args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        saved = state.get(f"{prefix}fingerprint")
        require(
            self.tune or saved is None or saved.cpu().equal(self.fingerprint.cpu()),
            f"the encoder {self.name} has other weights than it had in training. In the stream's "
            "feature_args, name the old ones by their folder or `revision`; or train again",
        )
        super()._load_from_state_dict(state, prefix, *args)


class KeptFrames:
    """Frozen encoders' frames on a workspace's disk, where every stage and rank finds them."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.grows = True
        """Clear this while the clips are such that none will come again."""

    def frames(self, features: Pretrained, clips: Sequence[Tensor]) -> list[Tensor]:
        settings = features.identity, features.encoder.depth, features.sample_rate, features.span
        paths = [self.workspace.path(fingerprint([settings, clip])) for clip in clips]
        new = {path: clip for path, clip in zip(paths, clips, strict=True) if not path.exists()}
        encoded = dict(zip(new, features.encode(list(new.values())), strict=True))
        if self.grows:
            for path, frames in encoded.items():
                write_tensors(path, frames)
        return [encoded[path] if path in encoded else read_tensors(path) for path in paths]


def frozen_encoders(model: nn.Module) -> list[Pretrained]:
    return [x for x in model.modules() if isinstance(x, Pretrained) and not x.tune]


def keep_frames(model: nn.Module, kept: KeptFrames | None) -> None:
    """Where the model's frozen encoders keep their frames from now on, if anywhere."""
    for features in frozen_encoders(model):
        features.kept = kept


@contextmanager
def keeping_frames(model: nn.Module, workspace: Workspace) -> Iterator[None]:
    """A block in which the model's frozen encoders run once for each clip."""
    outer = next((x.kept for x in frozen_encoders(model)), None)
    keep_frames(model, outer or KeptFrames(workspace))
    try:
        yield
    finally:
        keep_frames(model, outer)
