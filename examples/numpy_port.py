"""The demo's detector ported to NumPy, with the fault that docs/porting.md hunts down.

    python examples/numpy_port.py reference port [--fixed]

`reference` is a dump made with `--format npy --batch-norm folded`.
"""

import sys
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

reference, port = map(Path, sys.argv[1:3])
port.mkdir(exist_ok=True)
x = np.load(reference / "input_data.npy")[0]
for index, stride in enumerate([2, 2, 1, 2, 1, 1, 1]):
    weights, bias = (np.load(reference / f"{kind}_{index}.npy") for kind in ("conv", "bias"))
    size = weights.shape[-1]
    # The fault: TensorFlow's SAME rule pads a strided layer only at the end.
    before = size // 2 if "--fixed" in sys.argv else (size - stride) // 2
    padded = np.pad(x, [(0, 0), *[(before, size - 1 - before)] * 2])
    windows = sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]
    x = np.einsum("chwij,ocij->ohw", windows, weights) + bias[:, None, None]
    x = np.maximum(x, 0.1 * x) if size == 3 else x
    x.astype(np.float32).tofile(port / f"output_{index}.bin")
