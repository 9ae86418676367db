"""Ternary codes that are stored as pairs of bits."""

import numpy as np

_AT_ONCE = 1 << 18  # bytes, so that the temporaries stay in the CPU's cache


def has_fourth_code(data: np.ndarray) -> bool:
    """Tells whether any pair in uint8 [rows, bytes] is 3, without unpacking them."""
    rows = max(_AT_ONCE // max(data.shape[1], 1), 1)
    for start in range(0, len(data) if data.size else 0, rows):
        # NumPy is slow on short rows, so each is moved as one item.
        part = np.ascontiguousarray(data[start : start + rows].view(f"V{data.shape[1]}"))
        pairs = part.view(np.uint8)
        if (pairs & (pairs >> 1) & 0x55).any():
            return True
    return False
