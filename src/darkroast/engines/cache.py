"""Optimised models and compiled kernels kept on disk, so that a later process need not make them.

An entry is a folder, named by a hash of all that it was made from, the versions and the
CPU. It gets its name only when it is complete, and one that fails its check is made again.
"""

import hashlib
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs

from darkroast.graph.core import Graph
from darkroast.version import __version__

LIMIT_BYTES, LIMIT_ENTRIES = 2**31, 1024
_SEAL = "seal"
_ABANDONED_SECONDS = 3600


def folder() -> Path | None:
    """`DARKROAST_CACHE` names another folder, or is "off"."""
    chosen = os.environ.get("DARKROAST_CACHE")
    if chosen:
        return None if chosen == "off" else Path(chosen, "models")
    return platformdirs.user_cache_path("darkroast", appauthor=False, opinion=False) / "models"


def key_of(graph: Graph, *more: object) -> str:
    """Of a graph whose parameters are bound."""
    nodes = [(node.op, node.inputs, node.outputs, node.attrs) for node in graph.nodes]
    inputs = [(name, graph.shape(value)) for name, value in graph.inputs.items()]
    checksum = hashlib.sha256(key_for(nodes, inputs, graph.outputs, more).encode())
    for name, array in graph.constants.items():
        checksum.update(repr((name, array.shape, array.dtype)).encode())
        checksum.update(np.ascontiguousarray(array).data)
    return checksum.hexdigest()[:32]


def key_for(*facts: object) -> str:
    return hashlib.sha256(repr((facts, _environment())).encode()).hexdigest()[:32]


@cache
def _environment() -> list[object]:
    """An optimised model is laid out for one instruction set, by one release's passes."""
    features = platform.machine()
    with suppress(OSError), open("/proc/cpuinfo") as cpus:
        features = next((line for line in cpus if line.startswith(("flags", "Features"))), features)
    here = Path(__file__).parent  # a checkout changes within a version
    sources = sorted([*here.with_name("passes").glob("*.py"), *here.glob("native/*.py")])
    return [__version__, features, list(map(_digest, sources))]


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fingerprint(entry: Path) -> str:
    paths = sorted(path for path in entry.iterdir() if path.name != _SEAL)
    return "\n".join(f"{path.name} {_digest(path)}" for path in paths)


def find(key: str) -> Path | None:
    if (root := folder()) is None or not (entry := root / key).is_dir():
        return None
    with suppress(OSError, ValueError):
        # An entry may hold machine code, so another user's is never trusted.
        if hasattr(os, "geteuid") and entry.stat().st_uid != os.geteuid():
            return None
        if (entry / _SEAL).read_text() == _fingerprint(entry):
            with suppress(OSError):
                os.utime(entry)
            return entry
    shutil.rmtree(entry, ignore_errors=True)
    return None


def store(key: str, write: Callable[[Path], object]) -> None:
    """Have `write` fill a new entry. A cache that cannot be written is no error."""
    if (root := folder()) is None:
        return
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".", dir=root))
        try:
            write(scratch)
            (scratch / _SEAL).write_text(_fingerprint(scratch))
            scratch.rename(root / key)  # fails if another process was first, which is as good
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        _evict(root.iterdir())


def _evict(entries: Iterable[Path]) -> None:
    total = 0
    for count, entry in enumerate(sorted(entries, key=lambda entry: -entry.stat().st_mtime)):
        if entry.name.startswith("."):
            is_unwanted = time.time() - entry.stat().st_mtime > _ABANDONED_SECONDS
        else:
            total += sum(path.stat().st_size for path in entry.iterdir())
            is_unwanted = total > LIMIT_BYTES or count >= LIMIT_ENTRIES
        if is_unwanted:
            shutil.rmtree(entry, ignore_errors=True)
