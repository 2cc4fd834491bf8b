"""Audio encoders of the `transformers` library, each cut off after the last layer that is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ivtorch.runtime.errors import InputError, require

# The level that Whisper hears every sound at: -26 dB, as is usual for speech.
_WHISPER_LEVEL = 0.05
# Masking and dropped layers draw on generators that no seed of ours reaches.
_UNMASKED = {"mask_time_prob": 0.0, "mask_feature_prob": 0.0, "layerdrop": 0.0}


class Encoder(nn.Module):
    """Waveforms `(B, S)` without padding, at a level of one → `(B, T, D)` of layer `depth`.

    Layer 0 is what enters the first transformer layer.
    """

    longest = 60.0
    """The most seconds that it takes at once."""

    def __init__(self, sample_rate: int, depth: int) -> None:
        super().__init__()
        self.sample_rate, self.depth = sample_rate, depth


class Whisper(Encoder):
    """Its own `forward` pads all input to 30 s. This takes only the positions that are needed."""

    window: Tensor
    filters: Tensor

    def __init__(self, model: Any, front_end: Any, depth: int) -> None:
        super().__init__(front_end.sampling_rate, depth)
        whole, self.hop = model.encoder, front_end.hop_length
        self.longest = 2 * whole.max_source_positions * self.hop / self.sample_rate
        self.convolutions = nn.Sequential(whole.conv1, nn.GELU(), whole.conv2, nn.GELU())
        self.positions, self.layers = whole.embed_positions, whole.layers[:depth]
        self.norm = whole.layer_norm if depth == len(whole.layers) else nn.Identity()
        self.register_buffer("window", torch.hann_window(front_end.n_fft))
        self.register_buffer("filters", torch.tensor(front_end.mel_filters.T).float())

    def forward(self, waveforms: Tensor) -> Tensor:
        frames = self.convolutions(self._log_mel(waveforms * _WHISPER_LEVEL)).mT
        frames = frames + self.positions.weight[: frames.shape[1]]
        for layer in self.layers:
            frames = layer(frames, None)
        return self.norm(frames)

    def _log_mel(self, waveforms: Tensor) -> Tensor:
        """`log10(band power) / 4 + 1`, at most 80 dB below its peak: `(B, bands, T)`."""
        size = len(self.window)
        spectrum = torch.stft(waveforms, size, self.hop, window=self.window, return_complex=True)
        power = torch.view_as_real(spectrum[..., :-1]).square().sum(-1)
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        return levels.maximum(levels.amax((1, 2), keepdim=True) - 8) / 4 + 1


class Wav2Vec2(Encoder):
    """And the others that convolve the waveform itself."""

    def __init__(self, model: Any, front_end: Any, depth: int) -> None:
        super().__init__(front_end.sampling_rate, depth)
        self.model, layers = model, model.encoder.layers
        model.encoder.layers, model.adapter = layers[:depth], None
        # In the large models, this norm follows the last layer, and does not precede the first.
        if getattr(model.config, "do_stable_layer_norm", False) and depth < len(layers):
            model.encoder.layer_norm = nn.Identity()

    def forward(self, waveforms: Tensor) -> Tensor:
        return self.model(waveforms).last_hidden_state


_KINDS: dict[str, type[Whisper | Wav2Vec2]] = {
    "whisper": Whisper,
    "wav2vec2": Wav2Vec2,
    "hubert": Wav2Vec2,
    "wavlm": Wav2Vec2,
    "data2vec-audio": Wav2Vec2,
}


def load_encoder(name: str, revision: str | None, depth: int | None) -> Encoder:
    """From a folder or the Hugging Face Hub, running none of its code. Without a depth, whole."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            f"a pretrained encoder needs transformers ({error}): pip install 'ivtorch[pretrained]'"
        ) from None
    is_path = Path(name).is_absolute() or name.startswith(".") or Path(name).exists()
    require(not is_path or Path(name, "config.json").is_file(), f"{name}: holds no config.json")

    def read(kind: Any, **options: Any) -> Any:
        options |= {"revision": revision, "trust_remote_code": False}
        try:
            # A copy that is at hand needs no network, and does not change under a trained model.
            return kind.from_pretrained(name, local_files_only=True, **options)
        except OSError:
            if is_path:
                raise
            return kind.from_pretrained(name, **options)

    with _loading(name, transformers.logging):
        config = read(transformers.AutoConfig)
        kind, layers = config.model_type, getattr(config, "num_hidden_layers", 0)
        require(kind in _KINDS, f"it is a {kind} model, and not one of {', '.join(_KINDS)}")
        depth = layers if depth is None else depth
        require(depth <= layers, f"its layers are 0 to {layers}, and it has no layer {depth}")
        config.update(_UNMASKED)
        model, report = read(
            transformers.AutoModel,
            config=config,
            dtype=torch.float32,
            # Left to the config, this could name a kernel to download.
            attn_implementation="eager" if kind == "wavlm" else "sdpa",
            output_loading_info=True,
        )
        missing = sorted(x for x in report["missing_keys"] if not x.startswith("decoder."))
        require(not missing, f"it lacks {len(missing)} weights, such as {''.join(missing[:1])}")
        return _KINDS[kind](model, read(transformers.AutoFeatureExtractor), depth)


@contextmanager
def _loading(name: str, logging: Any) -> Iterator[None]:
    """Without the library's remarks on the parts that go unused, and with one kind of error."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    # Its bars, like ours, then show only if the work takes a while.
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"delay": 10}))
    try:
        with torch.random.fork_rng([]):
            yield
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"cannot load the encoder {name}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
