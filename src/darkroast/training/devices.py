"""Training on several devices of one machine, by starting this program again under `torchrun`."""

import os
import sys
from collections.abc import Sequence

from darkroast.errors import Error, require_torch


def launch_on(devices: str, arguments: Sequence[str], device: str | None = None) -> str:
    """Return this process's device. For several, torchrun first takes the process's place."""
    require_torch("training")
    import torch

    from darkroast.engines.pytorch.devices import find_device

    numbers = (
        [str(n) for n in range(max(torch.cuda.device_count(), 1))]
        if devices == "all"
        else devices.replace(" ", "").split(",")
    )
    if not all(number.isdecimal() for number in numbers) or len(set(numbers)) != len(numbers):
        raise Error(f"the devices are {devices!r}, but distinct numbers are needed, such as 0,1")
    names = ["cpu" if device == "cpu" else str(find_device(f"cuda:{number}")) for number in numbers]
    if len(names) > 1 and "LOCAL_RANK" not in os.environ:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={len(names)}"]
        os.execv(sys.executable, [sys.executable, *launcher, "-m", "--", "darkroast", *arguments])
    return names[int(os.environ.get("LOCAL_RANK", "0")) % len(names)]
