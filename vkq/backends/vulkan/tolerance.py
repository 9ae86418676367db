"""How close a probe's result must be to NumPy's."""

import numpy as np

# Right kernels differ by an activation that rounds the other way, or by f16 in attention. That is
# a tenth of this, and a faulty driver is wrong by far more.
_TOLERANCE = 2e-2


def is_close(got: np.ndarray, wanted: np.ndarray) -> bool:
    """Whether each row is close, so that one wrong row is not lost among many. NaN never is."""
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    return bool((errors <= _TOLERANCE).all())
