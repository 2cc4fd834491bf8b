"""An i-vector extractor from Kaldi as an `Extractor`."""

from pathlib import Path

import torch

from ivtorch.config import FRAME_GMM, USUAL_FRAME_RATE, ModelConfig, StreamConfig
from ivtorch.inference.kaldi_models import KaldiExtractor, KaldiUBM, read_extractor, read_ubm
from ivtorch.inference.saving import require_free, save
from ivtorch.models.aligners import FrameGMM
from ivtorch.models.extractor import Extractor
from ivtorch.models.mixture import FullMixture
from ivtorch.models.stream import Stream
from ivtorch.runtime.errors import require

# More than any config asks for, so that EM counts the imported parts as fitted.
_FITTED = 2**31


def import_kaldi(
    ubm: str | Path,
    extractor: str | Path,
    out: str | Path | None = None,
    frame_rate: int = USUAL_FRAME_RATE,
) -> Extractor:
    """An extractor for Kaldi's features, which gives Kaldi's i-vectors at length one.

    Args:
        ubm: The mixture that aligns the frames, diagonal or full, such as `final.ubm`.
        extractor: Kaldi's i-vector extractor, such as `final.ie`.
        out: A new folder to save it in.
        frame_rate: The number of frames in a second, which matters only for windows.
    """
    if out is not None:
        require_free(Path(out))
    mixture, model = read_ubm(Path(ubm)), read_extractor(Path(extractor))
    components, dim, rank = model.loadings.shape
    require(
        mixture.means.shape == (components, dim),
        f"{ubm} has {len(mixture.means)} Gaussians of {mixture.means.shape[1]} values, and "
        f"{extractor} has {components} of {dim}: they are not from the same model",
    )
    aligning = {"dim": dim, "covariance": mixture.covariance}
    stream = StreamConfig(
        components=components,
        rank=rank,
        covariance="full",
        aligner=FRAME_GMM,
        aligner_args=aligning,
    )
    result = Extractor(ModelConfig(streams=[stream]).for_frames(dim, frame_rate))
    _fill(next(iter(result)), mixture, model)
    require(
        all(x.isfinite().all() for x in result.state_dict().values()),
        f"{ubm} or {extractor} is damaged: its values are too large for a model",
    )
    if out is not None:
        save(result, out)
    return result.eval()


@torch.no_grad()
def _fill(stream: Stream, ubm: KaldiUBM, model: KaldiExtractor) -> None:
    """Kaldi reports `v = w − offset·e₁`, so its frames are `N(offset·M_c e₁ + M_c v, Σ_c)`.

    That is our model, with those means and Σ as its Gaussians, and with M whitened by Σ. Kaldi's
    UBM has other means and covariances, and only aligns.
    """
    aligner, own = stream.aligner, stream.ubm.mixture
    assert isinstance(aligner, FrameGMM)
    assert isinstance(own, FullMixture)
    full = ubm.covariances if ubm.covariance == "full" else ubm.covariances.diag_embed()
    aligner.gmm.mixture.assign(ubm.weights, ubm.means, full)
    own.assign(ubm.weights, model.offset * model.loadings[..., 0], model.covariances)
    whitened = (own.whitening() / own.scale).double() @ model.loadings
    stream.variability.matrix.copy_(whitened.transpose(0, 1))
    for part in stream.ubm, stream.variability:
        part.em_iterations.fill_(_FITTED)
