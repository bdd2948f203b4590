"""From a graph whose every node has a kernel to a plan."""

from collections.abc import Sequence

from darkroast.engines.native import direct, windows, winograd
from darkroast.engines.native.coverage import GEMMS, POOLS, VIEWS
from darkroast.engines.native.epilogue import Epilogue
from darkroast.engines.native.fusing import Group, epilogue_of, fuse
from darkroast.engines.native.gemm import ConvWeights
from darkroast.engines.native.plan import PaddedNCHW, Plan, Region, View
from darkroast.graph.core import Graph, Node
from darkroast.graph.windows import Window
from darkroast.passes.structure import producers, readers

FEW_CHANNELS = 4  # an input with no more is quicker to read as it comes


class Views(dict[str, View]):
    """Where each value lies. Joining and slicing channels mostly need no copy."""

    def __init__(self, plan: Plan, graph: Graph) -> None:
        self._plan, self._graph = plan, graph
        self._within: dict[str, tuple[str, int]] = {}  # a wider map, and the first channel in it
        self._made_by = producers(graph)
        for node in graph.nodes:
            if node.op == "Slice":
                start = graph.constants[node.inputs[1]].item()
                self._within[node.outputs[0]] = node.inputs[0], start
            elif node.op == "Split":
                self._within |= {x: (node.inputs[0], at) for x, at in self.starts(node.outputs)}
            elif node.op == "Concat":
                for part, start in self.starts(node.inputs):
                    is_free = part not in self._made_by or self._made_by[part].op not in VIEWS
                    if is_free and start % plan.lanes == graph.shape(part)[1] % plan.lanes == 0:
                        self._within.setdefault(part, (node.outputs[0], start))

    def starts(self, parts: Sequence[str]) -> list[tuple[str, int]]:
        found, start = [], 0
        for part in parts:
            found.append((part, start))
            start += self._graph.shape(part)[1]
        return found

    def __missing__(self, value: str) -> View:
        shape, node = self._graph.shape(value), self._made_by.get(value)
        if node and node.op == "Reshape":  # a dense layer reads the map as one large window
            self[value] = self[node.inputs[0]]
        elif value in self._within:
            wider, start = self._within[value]
            self[value] = self[wider].part(start, shape[1])
        else:
            self[value] = self._plan.new_view(*shape)
        return self[value]


def lower(graph: Graph, plan: Plan) -> Plan:
    views, uses = Views(plan, graph), readers(graph)
    for name in graph.inputs.values():
        if graph.shape(name)[1] > FEW_CHANNELS or not all(
            node and node.op == "Conv" and node.attrs["group"] == 1 for node in uses[name]
        ):
            plan.inputs[name] = views[name]
    for group in fuse(graph):
        node = group.head
        if node and node.op == "Concat":
            for part, start in views.starts(node.inputs):
                place = views[group.output].part(start, views[part].channels)
                if views[part] != place:
                    windows.copy(plan, views[part], Epilogue(place))
        elif not node or node.op not in VIEWS:
            _add_kernel(plan, graph, group, views)
    plan.outputs = {name: views[value] for name, value in graph.outputs.items()}
    return plan


def _add_kernel(plan: Plan, graph: Graph, group: Group, views: Views) -> None:
    node, epilogue = group.head, epilogue_of(plan, graph, group, views)
    source = views[node.inputs[0] if node else group.result]
    if node and node.op in GEMMS:
        _add_convolution(plan, graph, group, source, epilogue)
    elif node and node.op in POOLS:
        mean = "padded mean" if node.attrs.get("count_include_pad") else "mean"
        windows.pool(
            plan, source, "max" if "Max" in node.op else mean, _windows(node, source), epilogue
        )
    else:
        windows.copy(plan, source, epilogue)


def _add_convolution(
    plan: Plan, graph: Graph, group: Group, source: View, epilogue: Epilogue
) -> None:
    node, affine = group.head, group.affine
    assert node and affine
    weights, axes = graph.constants[node.inputs[1]], _windows(node, source)
    if node.op == "Gemm":
        weights = weights if node.attrs["transB"] else weights.T
        weights = weights.reshape(-1, source.channels, source.height, source.width)
    filters, groups = ConvWeights(weights, affine.scale, affine.shift), node.attrs.get("group", 1)
    if node.inputs[0] in graph.inputs.values() and node.inputs[0] not in plan.inputs:
        height, width = (
            size + axis.before + axis.after
            for size, axis in zip((source.height, source.width), axes)
        )
        region = Region(source.batch * source.channels * height * width, "reserved")
        shape = source.batch, source.channels, height, width
        plan.padded_inputs.append(
            PaddedNCHW(node.inputs[0], region, shape, (axes[0].before, axes[1].before))
        )
        direct.convolve(plan, plan.padded_inputs[-1], filters, axes, epilogue)
    elif 1 < groups == source.channels == len(weights) and (
        weights[0].size <= windows.MOST_DEPTHWISE_TAPS
    ):
        windows.convolve_depthwise(plan, source, filters, axes, epilogue)
    elif groups == 1 and (form := winograd.choose(plan, filters, axes, epilogue.target)):
        winograd.convolve(plan, source, filters, axes, epilogue, form)
    else:
        direct.convolve(plan, source, filters, axes, epilogue)


def _windows(node: Node, source: View) -> list[Window]:
    attrs = node.attrs
    if "kernel_shape" not in attrs:
        return [Window(source.height), Window(source.width)]
    pads, dilations = attrs["pads"], attrs.get("dilations", (1, 1))
    return [
        Window(size, stride, before, after, dilation)
        for size, stride, before, after, dilation in zip(
            attrs["kernel_shape"], attrs["strides"], pads[:2], pads[2:], dilations
        )
    ]
