"""Giving regions their places in one block."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from darkroast.engines.native.arguments import regions
from darkroast.engines.native.plan import LINE, Plan, Region, round_up
from darkroast.graph.core import Array


def aligned_zeros(count: int) -> Array:
    """Floats that start at a cache line, with room for a vector's read past the end."""
    padded = np.zeros(count + 2 * LINE, np.float32)
    start = -padded.ctypes.data // 4 % LINE
    return padded[start : start + count]


class Block:
    def __init__(self, offsets: Mapping[Region, int]) -> None:
        self._offsets = offsets
        self._floats = aligned_zeros(max((at + r.size for r, at in offsets.items()), default=0))
        self._address: int = self._floats.ctypes.data

    def address(self, region: Region) -> int:
        return self._address + 4 * self._offsets[region]

    def floats(self, region: Region) -> Array:
        return self._floats[self._offsets[region] :][: region.size]


def in_a_row(used: Iterable[Region]) -> dict[Region, int]:
    offsets, end = {}, 0
    for region in dict.fromkeys(used):
        offsets[region], end = end, end + round_up(region.size, LINE)
    return offsets


def overlaid(plan: Plan) -> dict[Region, int]:
    """Places for a run's regions. A passing one takes the first gap, which is still in cache."""
    moments: Sequence[Sequence[Region]] = [
        [view.region for view in plan.inputs.values()],
        *([r for r in regions(step) if r.kind != "weights"] for step in plan.steps),
        [view.region for view in plan.outputs.values()],
    ]
    offsets = in_a_row(r for used in moments for r in used if r.kind == "reserved")
    floor = sum(round_up(region.size, LINE) for region in offsets)
    last_use = {region: moment for moment, used in enumerate(moments) for region in used}
    live: list[Region] = []
    for moment, used in enumerate(moments):
        live = [region for region in live if last_use[region] >= moment]
        for region in used:
            if region not in offsets:
                start = floor
                for other in sorted(live, key=offsets.__getitem__):
                    if start + region.size <= offsets[other]:
                        break
                    start = offsets[other] + round_up(other.size, LINE)
                offsets[region] = start
                live.append(region)
    return offsets
