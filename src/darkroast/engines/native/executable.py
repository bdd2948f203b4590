"""Running a plan on NumPy arrays."""

from collections.abc import Mapping

import numpy as np

from darkroast.engines.native.memory import Block, overlaid
from darkroast.engines.native.plan import Plan, Region, View
from darkroast.engines.native.threads import BoundSteps, run_now
from darkroast.graph.core import Array, Graph


class Executable:
    """Callers in several threads share its weights, and each gets a workspace of its own."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._plan, self._layout = plan, overlaid(plan)
        self._shapes = {name: graph.shape(name) for name in (*graph.inputs, *graph.outputs)}
        self._weights = run_now(plan.packing, plan.threads)
        plan.packing.clear()  # it may hold copies of the weights
        self._idle = [self._new_workspace()]

    def _new_workspace(self) -> tuple[Block, BoundSteps]:
        memory, weights = Block(self._layout), self._weights

        def place(region: Region) -> int:
            return (weights if region.kind == "weights" else memory).address(region)

        return memory, BoundSteps(self._plan.steps, place, self._plan.threads)

    def __call__(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            memory, steps = self._idle.pop()
        except IndexError:
            memory, steps = self._new_workspace()
        for name, view in self._plan.inputs.items():
            target = _as_nchw(memory, view)
            target[:] = feeds[name].reshape(target.shape)
        for padded in self._plan.padded_inputs:
            (top, left), (*_, height, width) = padded.corner, self._shapes[padded.value]
            target = memory.floats(padded.region).reshape(padded.shape)
            target[..., top : top + height, left : left + width] = feeds[padded.value]
        steps.run()
        results = {
            name: np.array(_as_nchw(memory, view), order="C").reshape(self._shapes[name])
            for name, view in self._plan.outputs.items()
        }
        self._idle.append((memory, steps))
        return results


def _as_nchw(memory: Block, view: View) -> Array:
    pixels = memory.floats(view.region).reshape(view.batch, view.height, view.width, view.pitch)
    return pixels[..., view.offset : view.offset + view.channels].transpose(0, 3, 1, 2)
