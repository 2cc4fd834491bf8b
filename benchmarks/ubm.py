"""One UBM iteration beside scikit-learn's, in float32 on one thread, on synthetic audio."""

import time
from collections.abc import Callable

import torch
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

from ivtorch.data.mixing import plan_mixtures
from ivtorch.data.synthetic import synthetic_bank
from ivtorch.em import em_step, fit_em
from ivtorch.features import MFCC
from ivtorch.functional.batches import map_batches
from ivtorch.models import GMM
from ivtorch.report.text import print_table
from ivtorch.waveforms import Waveform


def best_time(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def compare(waveforms: list[Waveform], cepstra: int, components: int) -> list[str | float]:
    features = MFCC(cepstra=cepstra)
    frames = torch.cat(map_batches(lambda *batch: features(*batch)[0], waveforms))
    gmm = GMM(components, frames.shape[1])
    batches = frames.split(2**16)
    fit_em(gmm, batches, 5)
    peer = GaussianMixture(components, covariance_type="diag")
    peer.weights_ = gmm.mixture.weights.numpy(force=True)
    peer.means_ = gmm.mixture.means.numpy(force=True)
    peer.precisions_cholesky_ = gmm.mixture.variances.rsqrt().numpy(force=True)
    values = frames.numpy()
    ours = best_time(lambda: em_step(gmm, batches))
    # Its `fit` would add an initialisation and a last E-step to the iteration.
    theirs = best_time(lambda: peer._m_step(values, peer._e_step(values)[1]))
    return [f"{components} × {frames.shape[1]}, {len(frames)} frames", ours, theirs, theirs / ours]


if __name__ == "__main__":
    torch.set_num_threads(1)
    clips = list(plan_mixtures(synthetic_bank(), 1374, seed=0)[0].clips(5).waveforms)
    with threadpool_limits(1):
        rows = [compare(clips, 13, 128), compare(clips, 20, 256)]
    print_table("CPU seconds an iteration", ["UBM", "ivtorch", "scikit-learn", "ratio"], rows)
