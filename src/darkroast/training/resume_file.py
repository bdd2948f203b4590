"""The `.resume` file beside a snapshot, with what the original's files lack for an exact resume.

It is a NumPy `.npz` archive without pickles. The entry `record` holds JSON: `version`, the SHA-256
of the snapshot that it belongs to, and the fields of `Resume` other than `arrays`.
"""

import json
import os
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from darkroast import files
from darkroast.errors import Error, warn
from darkroast.graph.core import Array

VERSION = 1


@dataclass(frozen=True)
class Resume:
    iteration: int
    seed: int
    positions: list[int]  # of each stream of batches
    best_score: float | None
    arrays: Mapping[str, Array]  # histories, averages and recurrent states


def write_snapshot(path: str, write: Callable[[Path], None], resume: Resume) -> None:
    """Write a snapshot and its resume file, so that a kill at any moment leaves a matching pair."""
    own, previous = f"{path}.resume", f"{path}.resume.old"
    with files.replacing(path) as scratch:
        write(scratch)
        record = {**vars(resume), "version": VERSION, "snapshot": files.digest(scratch)}
        del record["arrays"]
        with files.replacing(own) as next_own:
            with open(next_own, "wb") as file:
                np.savez(
                    file, allow_pickle=False, record=np.array(json.dumps(record)), **resume.arrays
                )
            if os.path.exists(own) and not os.path.exists(previous):
                os.replace(own, previous)
    Path(previous).unlink(missing_ok=True)


def read_resume(path: files.PathLike) -> Resume | None:
    candidates = [name for name in (f"{path}.resume", f"{path}.resume.old") if os.path.exists(name)]
    digest = files.digest(path) if candidates else ""
    for name in candidates:
        try:
            with np.load(name, allow_pickle=False) as archive:
                record = json.loads(archive["record"].item())
                if (version := record.pop("version")) > VERSION:
                    raise Error(
                        f"has format version {version}, but {VERSION} is the newest known",
                        where=name,
                        hint="upgrade darkroast",
                    )
                if record.pop("snapshot") == digest:
                    if name.endswith(".old"):  # the newer one never got its snapshot
                        Path(f"{path}.resume").unlink(missing_ok=True)
                    return Resume(
                        **record, arrays={key: archive[key] for key in archive if key != "record"}
                    )
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise Error(
                f"is damaged: {error}",
                where=name,
                hint="delete it to resume as the original program does",
            ) from error
    if candidates:
        warn("belongs to another snapshot, so the resume will not be exact", where=candidates[0])
    return None
