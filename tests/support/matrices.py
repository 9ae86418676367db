"""Random integers in given modes, and a measure of error that NaN cannot pass."""

import numpy as np

# The values of each mode, written out apart from vkq's own table.
VALUES = {"binary": [-1, 1], "ternary": [-1, 0, 1], "quaternary": [0, 1, 2, 3]} | {
    f"bipolar{n}": list(range(1 - 2**n, 2**n, 2)) for n in range(1, 9)
}


def random_values(rng, mode, shape):
    """With mode "auto", each block of 32 by 128 draws from a mode of its own."""
    if mode != "auto":
        return rng.choice(VALUES[mode], shape)
    values = np.empty(shape, np.int64)
    for top in range(0, shape[0], 32):
        for left in range(0, shape[1], 128):
            block = values[top : top + 32, left : left + 128]
            block[:] = rng.choice(VALUES[rng.choice(list(VALUES))], block.shape)
    return values


def relative_error(got, wanted):
    assert got.shape == wanted.shape
    assert np.isfinite(got).all()
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def mean_kl(reference, logits):
    def log_softmax(x):
        x = x.astype(np.float64) - x.max(-1, keepdims=True)
        return x - np.log(np.exp(x).sum(-1, keepdims=True))

    assert np.isfinite(logits).all()
    p, q = log_softmax(reference), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(-1).mean()
