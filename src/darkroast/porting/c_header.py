"""The header that goes with an object."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from darkroast.graph.core import Graph
from darkroast.graph.dims import describe
from darkroast.graph.heads import YoloHead


def _string(text: str) -> str:
    """Safe in a comment too, and free of trigraphs."""
    plain = (
        chr(b) if 32 <= b < 127 and chr(b) not in '"\\?*' else f"\\{b:03o}" for b in text.encode()
    )
    return f'"{"".join(plain)}"'


def _braces(items: Sequence[Any]) -> str:
    parts = (_braces(item) if isinstance(item, list | tuple) else str(item) for item in items)
    return f"{{{', '.join(parts)}}}"


def _ports(macro: str, kind: str, graph: Graph, ports: Mapping[str, str]) -> Iterator[str]:
    shapes = [graph.shape(value) for value in ports.values()]
    for index, (name, shape) in enumerate(zip(ports, shapes)):
        yield f"/* {kind.lower()}s[{index}] is {_string(name)}: {describe(shape)} */"
    yield f"#define {macro}_{kind}S {len(shapes)}"
    yield f"#define {macro}_{kind}_SHAPES {_braces([(*shape, 1, 1)[:4] for shape in shapes])}"
    yield f"#define {macro}_{kind}_SIZES {_braces(list(map(math.prod, shapes)))}"
    yield ""


def _heads(macro: str, graph: Graph) -> Iterator[str]:
    heads = [head for head in graph.heads if isinstance(head, YoloHead) and not head.gaussian]
    if heads and len(heads) == len(graph.outputs):
        anchors = [[head.anchors[index] for index in head.mask] for head in heads]
        yield "/* An output has x, y, width, height, objectness and the classes for each anchor. */"
        yield f"#define {macro}_CLASSES {max(head.classes for head in heads)}"
        yield f"#define {macro}_MOST_ANCHORS {max(map(len, anchors))}"
        yield f"#define {macro}_ANCHORS {_braces(anchors)}"
        yield f"#define {macro}_SCALE_X_Y {_braces([head.scale_x_y for head in heads])}"
        yield f"#define {macro}_NEW_COORDS {_braces([int(head.new_coords) for head in heads])}"
        yield ""


def header(
    prefix: str, title: str, graph: Graph, needs: Sequence[str], metadata: Mapping[str, Any]
) -> str:
    macro, preparation = prefix.upper(), metadata["preprocessing"]
    mean = preparation["mean"] or 0
    is_picture = isinstance(mean, list) and isinstance(mean[0], list)
    shown = "the mean picture" if is_picture else mean
    lines = [
        f"/* {_string(title)} for {', '.join(needs)}. Link with -lm -pthread.",
        f" * An input is ({preparation['channels']} from 0 to 255 - {shown})"
        f" * {preparation['scale']:.9g}, fitted by {preparation['fit']}. */",
        f"#ifndef {macro}_H",
        f"#define {macro}_H",
        "",
        *_ports(macro, "INPUT", graph, graph.inputs),
        *_ports(macro, "OUTPUT", graph, graph.outputs),
        *_heads(macro, graph),
        *[f"#define {macro}_NAMES {_braces(list(map(_string, metadata['names'])))}", ""]
        * bool(metadata["names"]),
    ]
    return "\n".join(lines) + _FUNCTIONS.format(prefix=prefix)


_FUNCTIONS = """
#ifdef __cplusplus
extern "C" {{
#endif

/* With 0 threads, it takes as many as pay. It gives NULL when out of memory, or on a CPU
 * that lacks what the object needs, which it then says on standard error. */
void *{prefix}_create(int threads);

/* The arrays are NCHW. A net runs once at a time; create one for each calling thread. */
void {prefix}_run(void *net, const float *const *inputs, float *const *outputs);

void {prefix}_free(void *net);

#ifdef __cplusplus
}}
#endif
#endif
"""
