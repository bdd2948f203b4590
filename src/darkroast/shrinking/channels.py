"""Which channels of a Darknet net can go, and which must go together.

A strand is one channel, followed through the depthwise layers, shortcuts and routes that carry it.
A family is the strands that pass through the same layers, so that only their count matters to the
cfg. A route's groups are families that must keep equal counts: together they are a clan.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping

import numpy as np

from darkroast.darknet.definition import INPUT, DarknetDefinition
from darkroast.darknet.text import Section
from darkroast.graph.core import Array, Graph, Layer
from darkroast.graph.weights import Weights
from darkroast.projects.derive import Change, setting

_CARRIERS = ("maxpool", "avgpool", "local_avgpool", "upsample", "dropout", "empty", "activation")
_UNUSUAL_CONVOLUTION = ("xnor", "binary", "flipped")
_GATES = ("scale_channels", "sam")
_KEEPERS = (*_CARRIERS, *_GATES, "batchnorm", "shortcut")  # each channel stays in its place
_NOT_ZERO_AT_ZERO = ("logistic", "plse")


class _Sets:
    """Numbered things, which can be joined."""

    def __init__(self) -> None:
        self._parents: list[int] = []

    def new(self, count: int) -> Array:
        first = len(self._parents)
        self._parents += range(first, first + count)
        return np.arange(first, first + count)

    def root(self, index: int) -> int:
        while (parent := self._parents[index]) != index:
            self._parents[index] = self._parents[parent]
            index = parent
        return index

    def join(self, these: Iterable[int], those: Iterable[int]) -> None:
        for a, b in zip(these, those):
            self._parents[self.root(a)] = self.root(b)

    def roots(self) -> Array:
        return np.array([self.root(index) for index in range(len(self._parents))])


def _routed(
    section: Section, layer: Layer, of: Mapping[str, Array]
) -> tuple[Array, list[list[Array]]]:
    """What a route makes of something known of each channel, and its sources' groups."""
    sources = [of[str(at + int(layer.name) if at < 0 else at)] for at in section.ints("layers")]
    parts = [np.split(own, section.int("groups", 1)) for own in sources]
    chosen = [own[section.int("group_id", 0)] for own in parts]
    return np.concatenate(chosen), [own for own in parts if len(own) > 1]


class Strands:
    def __init__(self, cfg: DarknetDefinition, graph: Graph) -> None:
        self._cfg, self.graph, self._sets = cfg, graph, _Sets()
        self._splits: list[list[Array]] = []
        own = self._sets.new(graph.shape(INPUT)[1])
        self._pinned, of = [own], {INPUT: own}
        sharing = [s for s in cfg.sections if "share_index" in s]
        self._shared = {
            key for s, x in zip(cfg.sections, graph.layers) if s in sharing for key in x.params
        }
        for section, layer in zip(cfg.sections, graph.layers):
            of[layer.name] = self._follow(section, layer, of)
        self._pinned += [*(of[name] for name in graph.outputs), *self._unfading(of)]
        roots = self._sets.roots()
        self.count, self.of = len(roots), {name: roots[own] for name, own in of.items()}
        self._splits = [[roots[part] for part in parts] for parts in self._splits]
        self.clans = self._clans(set(roots[np.concatenate(self._pinned)].tolist()))

    def _follow(self, section: Section, layer: Layer, of: dict[str, Array]) -> Array:
        """The strands of a layer's output."""
        sources = [of[port.name] for port in layer.inputs]
        shape, kind = self.graph.shape(layer.outputs[0].value), layer.type
        is_alike = all(len(own) == shape[1] for own in sources)
        mixes = (section.text("activation") or "").startswith("normalize") or section.flag(
            "maxpool_depth"
        )
        if len(shape) != 4 or mixes or not self._shared.isdisjoint(layer.params):
            pass
        elif kind == "convolutional" and not any(map(section.flag, _UNUSUAL_CONVOLUTION)):
            if (groups := section.int("groups", 1)) == 1:
                return self._sets.new(shape[1])
            if is_alike and groups == shape[1]:
                return sources[0]
        elif kind == "route":
            own, splits = _routed(section, layer, of)
            self._splits += splits
            return own
        elif kind in _KEEPERS:
            is_weighted = kind == "shortcut" and section.text("weights_type") == "per_channel"
            if is_alike and not is_weighted:
                for other in sources[1:]:
                    self._sets.join(other, sources[0])
                return sources[0]
        self._pinned += [*sources, own := self._sets.new(shape[1])]
        return own

    def _unfading(self, of: dict[str, Array]) -> Iterator[Array]:
        """The strands that a convolution would still see with all their scales and shifts at 0."""
        fades, normalised = {INPUT: np.zeros(len(of[INPUT]), bool)}, self.normalised()
        for section, layer in zip(self._cfg.sections, self.graph.layers):
            own, sources = (
                np.zeros(len(of[layer.name]), bool),
                [fades[p.name] for p in layer.inputs],
            )
            if layer.type == "convolutional" and section.int("groups", 1) == 1:
                yield of[layer.inputs[0].name][~sources[0]]
            if layer in normalised:
                own = ~own
            elif layer.type == "route" and len(self.graph.shape(layer.outputs[0].value)) == 4:
                own = _routed(section, layer, fades)[0]
            elif layer.type in _KEEPERS and all(len(x) == len(own) for x in sources):
                own = np.any(sources, 0) if layer.type in _GATES else np.all(sources, 0)
            usual = "logistic" if layer.type == "convolutional" else "linear"
            fades[layer.name] = own & (
                (section.text("activation") or usual) not in _NOT_ZERO_AT_ZERO
            )

    def _clans(self, pinned: set[int]) -> list[list[Array]]:
        places: dict[int, list[Hashable]] = defaultdict(list)
        parts = (part for split in self._splits for part in split)
        for place, own in enumerate([*self.of.values(), *parts]):
            for strand in own.tolist():
                places[strand].append(place)
        members: dict[Hashable, list[int]] = defaultdict(list)
        for strand, own_places in places.items():
            members[tuple(own_places), strand in pinned].append(strand)
        families = list(members.values())
        family_of = {strand: i for i, family in enumerate(families) for strand in family}
        fixed = {family_of[strand] for strand in pinned}
        sets = _Sets()
        sets.new(len(families))
        for split in self._splits:
            each = [{family_of[strand] for strand in part.tolist()} for part in split]
            involved = [index for own in each for index in own]
            sets.join(involved, involved[1:])
            if any(len(own) > 1 for own in each):
                fixed.update(involved)
        clans: dict[int, list[Array]] = defaultdict(list)
        for index, family in enumerate(families):
            clans[sets.root(index)].append(np.array(family))
        return [clan for root, clan in clans.items() if root not in set(map(sets.root, fixed))]

    def normalised(self) -> list[Layer]:
        """The layers whose channels have a scale and a shift."""
        return [
            layer
            for layer in self.graph.layers
            if layer.type in ("convolutional", "batchnorm")
            and any(self.graph.params[key].role == "scale" for key in layer.params)
        ]

    def gates(self, layer: Layer) -> list[str]:
        return [key for key in layer.params if self.graph.params[key].role in ("scale", "bias")]

    def convolutions(self) -> list[tuple[Layer, bool]]:
        """Each with whether its filters go along with its inputs."""
        return [
            (layer, section.int("groups", 1) > 1)
            for section, layer in zip(self._cfg.sections, self.graph.layers)
            if layer.type == "convolutional"
        ]

    def changes(self, cfg: DarknetDefinition, kept: Array) -> list[Change]:
        """For this cfg, or for one with the same layers."""
        found = []
        for layer, _ in self.convolutions():
            if not (own := kept[self.of[layer.name]]).all():
                section = cfg.sections[int(layer.name)]
                found += setting(section, filters=own.sum())
                found += setting(section, groups=own.sum()) if section.int("groups", 1) > 1 else []
        return found

    def narrowed(self, weights: Weights, kept: Array) -> dict[str, Array]:
        """Every parameter, without the strands that go."""
        depthwise, arrays = {x.name: is_so for x, is_so in self.convolutions()}, {}
        for layer in self.graph.layers:
            for key in layer.params:
                array, own = weights[key], kept[self.of[layer.name]]
                if layer.type in ("convolutional", "batchnorm") and not own.all():
                    array = array[own]
                if array.ndim == 4 and depthwise.get(layer.name) is False:
                    inputs = kept[self.of[layer.inputs[0].name]]
                    array = array if inputs.all() else array[:, inputs]
                arrays[key] = array.copy()
        return arrays
