"""Which channels of a Darknet net can go, and which must go together.

A strand is one channel, followed through the depthwise layers, shortcuts and routes that carry it.
A family is the strands that pass through the same layers, so that only their count matters to the
cfg. A route's groups are families that must keep equal counts: together they are a clan.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from darkroast.darknet.definition import INPUT, DarknetDefinition
from darkroast.darknet.text import Section
from darkroast.graph.core import Array, Graph, Layer
from darkroast.graph.weights import Weights
from darkroast.projects.derive import Change, setting

_CARRIERS = ("maxpool", "avgpool", "local_avgpool", "upsample", "dropout", "empty", "activation")
_UNUSUAL_CONVOLUTION = ("xnor", "binary", "flipped")
_GATES = ("scale_channels", "sam")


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
        self._pinned += [of[name] for name in graph.outputs]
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
            return self._routed(section, int(layer.name), of)
        elif kind in (*_CARRIERS, *_GATES, "batchnorm", "shortcut"):
            is_weighted = kind == "shortcut" and section.text("weights_type") == "per_channel"
            if is_alike and not is_weighted:
                for other in sources[1:]:
                    self._sets.join(other, sources[0])
                return sources[0]
        self._pinned += [*sources, own := self._sets.new(shape[1])]
        return own

    def _routed(self, section: Section, index: int, of: dict[str, Array]) -> Array:
        sources = [of[str(at + index if at < 0 else at)] for at in section.ints("layers")]
        parts = [np.split(own, section.int("groups", 1)) for own in sources]
        self._splits += [own for own in parts if len(own) > 1]
        return np.concatenate([own[section.int("group_id", 0)] for own in parts])

    def _clans(self, pinned: set[int]) -> list[list[Array]]:
        places: dict[int, list[Hashable]] = defaultdict(list)
        parts = (part for split in self._splits for part in split)
        for place, own in enumerate([*self.of.values(), *parts]):
            for strand in own.tolist():
                places[strand].append(place)
        # Without a scale and a shift, a channel cannot be trained away.
        has_norm = {s for layer in self.normalised() for s in self.of[layer.name].tolist()}
        members: dict[Hashable, list[int]] = defaultdict(list)
        for strand, own_places in places.items():
            members[tuple(own_places), strand in pinned or strand not in has_norm].append(strand)
        families = list(members.values())
        family_of = {strand: i for i, family in enumerate(families) for strand in family}
        fixed = {family_of[s] for s in places if s in pinned or s not in has_norm}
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
            (layer, np.array_equal(self.of[layer.name], self.of[layer.inputs[0].name]))
            for layer in self.graph.layers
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
