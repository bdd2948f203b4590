"""Ultralytics' `data.yaml`. Its `download` script is never run."""

import os
from dataclasses import dataclass
from typing import Any

from darkroast import files, limits
from darkroast.data.folders import locate, split_of
from darkroast.errors import Error, Place

SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class DataYaml:
    splits: dict[str, tuple[str, ...]]
    names: list[str] | None
    has_keypoints: bool


def read_data_yaml(path: str) -> DataYaml:
    content = _parsed(path)
    splits = {}
    for key, value in content.items():
        entries = value if isinstance(value, list) else [value]
        if (split := split_of(key)) and value not in ("", "null", "~", []):
            if not all(isinstance(entry, str) for entry in entries):
                raise Error(f"needs a path, or a list of paths, after {key}:", where=path)
            splits[split] = tuple(_located(entry, content.get("path"), path) for entry in entries)
    return DataYaml(splits, _names(content, path), "kpt_shape" in content)


def _parsed(path: str) -> dict[str, Any]:
    import yaml

    text = files.read_text(path, limits.DEFINITION_BYTES, shown=True)
    try:
        # Every value stays text, so that the classes "no" and "007" keep their names.
        content = yaml.load(text.expandtabs(2), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise Error(
            f"is not YAML: {getattr(error, 'problem', None) or type(error).__name__}",
            where=Place(path, mark and mark.line + 1),
            hint="check its indentation, brackets and quotes",
        ) from None
    if not isinstance(content, dict):
        raise Error("is not a dataset's YAML", where=path, hint="it needs train:, val: and names:")
    return {key.lower(): value for key, value in content.items()}


def _names(content: dict[str, Any], path: str) -> list[str] | None:
    names, count = content.get("names") or None, content.get("nc")
    if isinstance(names, dict):
        numbers = list(map(str, range(len(names))))
        if names.keys() != set(numbers):
            raise Error(f"needs its names numbered from 0 to {numbers[-1]}", where=path)
        names = [names[number] for number in numbers]
    if names is None:
        return None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise Error("needs a list after names:", where=path, hint="write names: [cat, dog]")
    if count and count != str(len(names)):
        raise Error(
            f"has nc: {str(count)[:20]}, but {len(names)} names", where=path, hint="correct nc"
        )
    return names


def _located(entry: str, root: Any, path: str) -> str:
    """`path:` is often another machine's, and Roboflow starts each entry with a needless `../`."""
    home, entry = os.path.dirname(path), os.path.expanduser(entry.replace("\\", "/"))
    roots = [locate(root, path, is_export=True)] if isinstance(root, str) and root else []
    candidates = (
        os.path.normpath(os.path.join(base, spelling))
        for base in (*roots, home)
        for spelling in (entry.removeprefix("../"), entry)
    )
    return next(filter(os.path.exists, candidates), None) or locate(entry, path)
