"""The noise that the kernel adds to logits."""

import numpy as np


def splitmix(x):
    x = (x + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def gumbel(seed, positions, vocabulary):
    """[position, token]"""
    keys = splitmix(np.uint64(seed) + splitmix(np.array(positions, np.uint64)))
    uniform = ((splitmix(keys[:, None] + np.arange(vocabulary, dtype=np.uint64)) >> np.uint64(32)) + 0.5) / 2**32
    return -np.log(-np.log1p(-uniform))
