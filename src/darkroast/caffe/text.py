"""Reading prototxt, with the line of each layer and errors that say what to do."""

import re
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass

from google.protobuf import text_format

from darkroast import limits
from darkroast.caffe.schema import Message, file_descriptor, message_class
from darkroast.errors import Error, Place, suggest

_STRING = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
_TOKEN = re.compile(rf"{_STRING}|#.*|\b(\w+)\s*+:?\s*+[{{<]|[{{<}}>]")
_PATH_FIELDS = (
    "source|mean_file|meanfile|root_folder|net|train_net|test_net|snapshot_prefix|weights"
)
_PATH = re.compile(rf"""\b((?:{_PATH_FIELDS})\s*:\s*)("[^"\n]*"|'[^'\n]*')""")


@dataclass(frozen=True)
class Prototxt:
    message: Message
    path: str
    text: str
    layer_lines: dict[tuple[str, int], list[int]]  # by the field that holds the net, and its index

    def place_of(self, field: str) -> Place:
        match = re.search(rf"^[^#\n]*?\b{field}\s*[:{{]", self.text, re.MULTILINE)
        return Place(self.path, self.text.count("\n", 0, match.start()) + 1 if match else None)


def is_solver(text: str) -> bool:
    return bool(
        re.search(r"^[^#\n]*?\b(base_lr|lr_policy|max_iter|train_net|net)\s*:", text, re.MULTILINE)
    )


def parse(text: str, path: str, kind: str) -> Prototxt:
    lines = _layer_lines(text, path)
    message = message_class(kind)()
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes that Python does not know
            text_format.Parse(_PATH.sub(_keep_backslashes, text), message)
    except (text_format.ParseError, ValueError, TypeError, OverflowError) as error:
        raise _explained(error, path) from None
    return Prototxt(message, path, text, lines)


def _keep_backslashes(match: re.Match[str]) -> str:
    """In `"data\\train"` the author means a Windows path, not a tab."""
    literal = match[2]
    is_escaped = "\\\\" in literal or re.search(r"\\[23][0-7][0-7]", literal)
    return match[1] + (literal if is_escaped else literal.replace("\\", "\\\\"))


def _layer_lines(text: str, path: str) -> dict[tuple[str, int], list[int]]:
    lines: dict[tuple[str, int], list[int]] = defaultdict(list)
    counts: Counter[str] = Counter()
    opened: list[str] = []
    line, counted_to = 1, 0
    for token in _TOKEN.finditer(text):
        if token[0] in "}>":
            del opened[-1:]
        elif token[1] or token[0] in "{<":
            name = token[1] or ""
            line, counted_to = line + text.count("\n", counted_to, token.start()), token.start()
            if name in ("layer", "layers") and "layers" not in opened:
                found = lines[(opened[0], counts[opened[0]] - 1) if opened else ("", 0)]
                found.append(line)
                limits.enforce(len(found), limits.LAYERS, "layers or more", path)
            counts[name] += not opened
            opened.append(name)
            limits.enforce(len(opened), limits.NESTING, "levels of nesting", Place(path, line))
    return lines


def _explained(error: Exception, path: str) -> Error:
    line = error.GetLine() if isinstance(error, text_format.ParseError) else None
    problem = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error), flags=re.DOTALL).replace("caffe.", "")
    place, descriptor = Place(path, line), file_descriptor()
    if match := re.search(r'Message type "(\w+)" has no field named "(.*)"', problem):
        known = descriptor.message_types_by_name[match[1]].fields_by_name
        return Error(
            f"{match[1]} has no field {match[2][:80]}", where=place, hint=suggest(match[2], known)
        )
    if match := re.search(r'Enum type "([\w.]+)" has no value named (.*)\.', problem):
        known = descriptor.pool.FindEnumTypeByName(f"caffe.{match[1]}").values_by_name
        return Error(
            f"{match[2][:80]} is not a {match[1]}", where=place, hint=suggest(match[2], known)
        )
    return Error(problem[:300], where=place, hint="correct the prototxt here or just before")
