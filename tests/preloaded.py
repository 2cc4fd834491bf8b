"""What is costly to import or to make. A worker does it once, and so does its server of forks."""

import gc

import ivtorch.experiments.run
import ivtorch.training.files  # noqa: F401
from ivtorch.experiments.synthetic import synthetic_bank

BANK = synthetic_bank(sources=12)
# Otherwise every full collection would search all those modules again.
gc.freeze()
