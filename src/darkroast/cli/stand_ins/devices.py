"""What `-i`, `-gpus` and `-nogpu` choose."""

import importlib.util
from argparse import Namespace

from darkroast.errors import warn


def chosen_gpus(arguments: Namespace) -> str | None:
    """Numbers with commas between, "" for the CPU, or None if no flag says."""
    if arguments.nogpu:
        return ""
    if not (gpus := getattr(arguments, "gpus", None)):
        if arguments.i is None or arguments.i < 0:
            return None if arguments.i is None else ""
        gpus = str(arguments.i)
    if importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.device_count():
        return str(gpus)
    # A build of Darknet for the CPU takes these flags too.
    warn(f"GPU {gpus} was asked for, but PyTorch is absent or sees no GPU, so the CPU is used")
    return ""
