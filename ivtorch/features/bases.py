"""Mel filters, the DCT and a resampler, which are all that is needed of torchaudio."""

from ivtorch.runtime.errors import InputError

__all__ = ["create_dct", "melscale_fbanks", "resample"]

try:
    from torchaudio.functional import create_dct, melscale_fbanks, resample
except (ImportError, OSError, RuntimeError) as error:
    # They are plain torch, and the CPU build links against nothing that any torch lacks.
    raise InputError(
        f"torchaudio cannot be imported ({error}). Its build on PyPI needs a torch for the same "
        "CUDA. Its CPU build suits any torch, and leaves training on the GPU: pip install "
        "--force-reinstall --no-deps torchaudio --index-url https://download.pytorch.org/whl/cpu"
    ) from error
