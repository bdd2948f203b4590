"""Pictures with more than 8 bits, whose files seldom say which value is white."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from darkroast.errors import warn

_HINT = "convert them to 8 bits to choose the range yourself"


def used_bits(values: NDArray[Any]) -> int:
    """Of 16-bit values. Cameras put 10 or 12 bits in them, which would be read as black."""
    largest = int(values.max())
    bits = next((bits for bits in (8, 10, 12) if 0 < largest < 2**bits), 16)
    # These notices name no file, so that each is shown once for a whole dataset.
    if bits < 16:
        warn(f"16-bit pictures with no value over {2**bits - 1} are read as {bits}-bit", hint=_HINT)
    elif 0 < largest < 2**14:
        warn_of_darkness()
    return bits


def warn_of_darkness() -> None:
    warn("16-bit pictures that use only their lower bits come out dark", hint=_HINT)


def to_bytes(values: NDArray[Any], declared_bits: int | None = None) -> NDArray[np.uint8]:
    """One plane of integers or floats, from 0 to 255."""
    if values.dtype.kind != "f" and values.min() >= 0 and values.max() < 2**16:
        bits = declared_bits if declared_bits in range(9, 16) else used_bits(values)
        return np.asarray(values >> ((bits or 16) - 8), np.uint8)
    # Hot pixels, overshoot and marks for missing data must not decide the range.
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [1, 99]).tolist() if finite.size else (0, 1)
    if low > -0.1 and high < 1.1:
        low, high = 0, 1
    elif low > -25 and 16 < high < 280:
        low, high = 0, 255
    else:
        warn(
            "pictures whose values run neither from 0 to 1 nor from 0 to 255 are stretched from "
            "their darkest to their brightest",
            hint=_HINT,
        )
    scaled = (np.nan_to_num(values, nan=low).clip(low, high) - low) * (255 / (high - low or 1))
    return np.asarray(scaled.astype(np.uint8))
