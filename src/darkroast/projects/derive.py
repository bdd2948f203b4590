"""A cfg for a dataset, made from a stock one by changing values and nothing else."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from darkroast.darknet.definition import DarknetDefinition
from darkroast.darknet.text import Section
from darkroast.errors import Error
from darkroast.graph.heads import BoxHead, GridHead, RegionHead, YoloHead

_ITERATIONS_PER_CLASS, _LEAST_ITERATIONS = 2000, 6000  # AlexeyAB's rule of thumb
_VALUE = re.compile(r"(=\s*)[^#;]*?(\s*(?:[#;].*)?)$")


@dataclass(frozen=True)
class Change:
    section: Section
    key: str
    value: str | None  # None comments the option out


def derive(
    text: str, path: str, classes: int, *, pictures: int = 0, max_batches: int | None = None
) -> tuple[str, list[Change]]:
    """The new text, and what was changed in it."""
    if classes < 1:
        raise Error(f"{classes} classes were asked for, but at least 1 is needed")
    definition = DarknetDefinition(text, path, "auto")
    total = max_batches or max(_ITERATIONS_PER_CLASS * classes, _LEAST_ITERATIONS, pictures)
    changes = [*_schedule_changes(definition, total), *_class_changes(definition, classes)]
    changes = [change for change in changes if change.section.text(change.key) != change.value]
    derived = _applied(text, changes)
    result = DarknetDefinition(derived, path, "auto")
    result.build(result.input_shapes)
    return derived, changes


def _schedule_changes(definition: DarknetDefinition, total: int) -> list[Change]:
    net = definition.net
    changes = [Change(net, "max_batches", str(total))]
    if net.text("policy") == "steps":
        changes += [
            Change(net, "steps", f"{total * 8 // 10},{total * 9 // 10}"),
            Change(net, "scales", ".1,.1"),
        ]
    if net.int("burn_in", 0) > total // 4:
        changes.append(Change(net, "burn_in", str(total // 6)))
    if net.int("batch", 1) == 1:  # stock cfgs often ship set for testing
        changes += [Change(net, "batch", "64"), Change(net, "subdivisions", "16")]
    return changes


def _class_changes(definition: DarknetDefinition, classes: int) -> list[Change]:
    graph, sections, changes = definition.build(definition.input_shapes), definition.sections, []
    heads = [head for head in graph.heads if isinstance(head, BoxHead)]
    for head in heads:
        index = int(head.layer)
        if isinstance(head, GridHead):
            width = head.side**2 * (classes + 5 * head.boxes)
        elif isinstance(head, RegionHead):
            width = len(head.anchors) * (5 + classes)
        else:
            assert isinstance(head, YoloHead)
            width = len(head.mask) * (head.box_entries + 1 + classes)
        changes += [
            _resize_last_layer(sections[:index], width),
            Change(sections[index], "classes", str(classes)),
        ]
        changes += [
            Change(sections[index], key, None) for key in ("counters_per_class", "map", "tree")
        ]
    return changes if heads else [_resize_last_layer(sections, classes)]


def _resize_last_layer(sections: Sequence[Section], width: int) -> Change:
    for section in reversed(sections):
        if section.name.lower().startswith(("conv", "conn")):
            return Change(
                section,
                "filters" if section.name.lower().startswith("conv") else "output",
                str(width),
            )
    raise sections[-1].error("has no [convolutional] or [connected] before it to resize")


def _applied(text: str, changes: Sequence[Change]) -> str:
    lines = text.split("\n")
    for change in changes:
        index = (change.section.place_of(change.key).line or 1) - 1
        if change.key not in change.section:
            lines[index] += f"\n{change.key}={change.value}"
        elif change.value is None:
            lines[index] = f"#{lines[index]}"
        else:
            lines[index] = _VALUE.sub(rf"\g<1>{change.value}\2", lines[index], count=1)
    return "\n".join(lines)
