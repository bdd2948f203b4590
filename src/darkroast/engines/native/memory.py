"""Giving regions their places in one block."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from darkroast.engines.native.arguments import regions
from darkroast.engines.native.plan import ALIGNMENT, Region, Step, round_up
from darkroast.graph.core import Array

HUGE_PAGE = 2**21


def _allocate(size: int) -> Array:
    """Bytes of any content, with room for a vector's read past the end.

    On Linux, NumPy asks for huge pages from 4 MB up. They spare the TLB, and spread a map evenly
    over the cache's sets.
    """
    unit = HUGE_PAGE if size > HUGE_PAGE // 2 else ALIGNMENT
    padded = np.empty(round_up(size + ALIGNMENT, unit) + unit, np.uint8)
    return padded[-padded.ctypes.data % unit :][:size]


class Block:
    def __init__(self, offsets: Mapping[Region, int]) -> None:
        self._offsets = offsets
        self._bytes = _allocate(max((at + r.nbytes for r, at in offsets.items()), default=0))
        for region in offsets:
            if region.kind == "reserved":
                self[region].fill(0)

    def __getitem__(self, region: Region) -> Array:
        start = self._offsets[region]
        return self._bytes[start : start + region.nbytes].view(region.dtype)[: region.size]


def in_a_row(used: Iterable[Region]) -> dict[Region, int]:
    offsets, end = {}, 0
    for region in dict.fromkeys(used):
        offsets[region], end = end, end + region.nbytes
    return offsets


def overlaid(steps: Sequence[Step], *reserved: Region) -> dict[Region, int]:
    """Places for a run's regions. A passing one takes the first gap, which is still in cache."""
    moments = [[r for r in regions(step) if r.kind != "weights"] for step in steps]
    offsets = in_a_row(r for used in (reserved, *moments) for r in used if r.kind == "reserved")
    floor = sum(region.nbytes for region in offsets)
    last_use = {region: moment for moment, used in enumerate(moments) for region in used}
    live: list[Region] = []
    for moment, used in enumerate(moments):
        live = [region for region in live if last_use[region] >= moment]
        for region in used:
            if region not in offsets:
                start = floor
                for other in sorted(live, key=offsets.__getitem__):
                    if start + region.nbytes <= offsets[other]:
                        break
                    start = offsets[other] + other.nbytes
                offsets[region] = start
                live.append(region)
    return offsets
