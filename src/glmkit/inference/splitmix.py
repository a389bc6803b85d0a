"""SplitMix64 (Steele, Lea and Flood, 2014): pseudorandom bits that depend on an index alone."""

import numpy as np
from numpy.typing import NDArray


def hash_indices(indices: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return the generator's outputs at ``indices``, before its last xorshift of 31 bits."""
    state = (indices + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state
