"""Opening every picture of a dataset, to find the damaged and the repeated ones."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from darkroast import files, limits
from darkroast.data import findings as found
from darkroast.data.findings import Findings
from darkroast.data.samples import Sample
from darkroast.errors import Error
from darkroast.images.reading import is_rotated, opening

_PER_TASK = 200


def _inspect(picture: str) -> tuple[bytes, bool] | Error:
    """A picture's fingerprint, and whether it is stored rotated."""
    try:
        content = files.read_bytes(picture, limits.TEXT_BYTES)
        with opening(content, picture) as image:
            image.draft("L", (1, 1))  # a JPEG is then read to its end, but barely decoded
            image.load()
            return hashlib.sha1(content, usedforsecurity=False).digest(), is_rotated(image)
    except Error as error:
        return error


def _inspect_all(samples: Sequence[Sample], workers: int) -> Iterator[tuple[bytes, bool] | Error]:
    def some(start: int) -> list[tuple[bytes, bool] | Error]:
        return [_inspect(sample.picture) for sample in samples[start : start + _PER_TASK]]

    with ThreadPoolExecutor(workers) as pool:
        for results in pool.map(some, range(0, len(samples), _PER_TASK)):
            yield from results


def drop_unreadable(
    sets: Sequence[Sequence[Sample]], findings: Findings, workers: int
) -> list[list[Sample]]:
    """Each set without its unreadable pictures."""
    first_seen: dict[bytes, tuple[int, Sample]] = {}
    kept: list[list[Sample]] = [[] for _ in sets]
    for index, samples in enumerate(sets):
        for sample, result in zip(samples, _inspect_all(samples, workers)):
            if isinstance(result, Error):
                findings.add(
                    found.UNREADABLE_PICTURE, sample.listed, f"{sample.picture} {result.message}"
                )
                continue
            fingerprint, rotated = result
            if rotated and len(sample.boxes):
                findings.add(found.ROTATED_PICTURE, sample.listed, sample.picture)
            home, twin = first_seen.setdefault(fingerprint, (index, sample))
            if twin is not sample:
                kind = found.DUPLICATE_PICTURE if home == index else found.SHARED_PICTURE
                findings.add(kind, sample.listed, f"{sample.picture} is also at {twin.listed}")
            kept[index].append(sample)
        if samples and not kept[index]:
            findings.add(found.NO_PICTURES, samples[0].listed, "none can be read")
    return kept
