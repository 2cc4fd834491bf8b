"""Keeping freed memory at hand, so that the next batch need not get it from the system again."""

from functools import cache

import torch

# Just below the largest block that glibc adapts to.
_BLOCK_BYTES = 2**25 - 2**16


@cache
def keep_freed_memory() -> None:
    """Saves the page faults of every batch, which can take a fifth of its time.

    glibc returns blocks to the system from the size of the largest that it has seen freed, unless
    the user has set a size. So it is shown a large one, whose pages are never touched.
    """
    torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
