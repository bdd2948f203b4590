"""Finding a device, and keeping float32 exact on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from darkroast.errors import Error


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise Error(f"device {name!r} is not known", hint="write cpu, cuda or cuda:1") from error
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        found = f"PyTorch sees {count} GPUs" if torch.version.cuda else "this PyTorch has no CUDA"
        raise Error(
            f"device {name} was asked for, but {found}",
            hint="use the device cpu, or check the driver and install a CUDA build of PyTorch",
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Stop cuDNN from rounding convolutions to TF32, as it does by default."""
    if device.type != "cuda":
        yield
        return
    allowed, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed
