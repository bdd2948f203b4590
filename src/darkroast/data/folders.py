"""What a dataset's folders and files are called, and finding them in any letter case."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from darkroast import files
from darkroast.images.reading import SUFFIXES

PICTURE_FOLDERS = ("images", "jpegimages", "image", "img", "imgs", "pictures", "raw")
LABEL_FOLDERS = ("labels", "annotations", "label", "annotation", "xmls")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = {"obj", "data", "set", "seg", *PICTURE_FOLDERS}


def split_of(name: str, *, loosely: bool = False) -> str | None:
    """ "val2017" and "obj_Validation_data" are "valid". "test_tube" is a split only loosely."""
    words = set(re.findall(r"[^\W\d_]+", name.lower()))
    splits = {_SPLITS[word] for word in words & _SPLITS.keys()}
    is_bare = words <= _SPLITS.keys() | _FILLERS
    return splits.pop() if len(splits) == 1 and (loosely or is_bare) else None


def is_picture(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


class Folder:
    """One look at a folder, without what is hidden. One that cannot be listed is empty."""

    def __init__(self, path: str) -> None:
        self.path, self.files, self.folders = path, list[str](), list[str]()
        with suppress(OSError, ValueError), os.scandir(path or ".") as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if not entry.name.startswith(".") and entry.name != "__MACOSX":
                    (self.folders if os.path.isdir(entry) else self.files).append(entry.name)
        self._files, self._folders = (
            {name.casefold(): name for name in names} | {name: name for name in names}
            for names in (self.files, self.folders)
        )

    def join(self, name: str) -> str:
        return os.path.join(self.path, name)

    def file(self, *names: str) -> str | None:
        """The path of the first of these that is here."""
        return self._first(self._files, names)

    def folder(self, *names: str) -> str | None:
        return self._first(self._folders, names)

    def _first(self, known: dict[str, str], names: tuple[str, ...]) -> str | None:
        found = (known.get(name) or known.get(name.casefold()) for name in names)
        return next(map(self.join, filter(None, found)), None)

    def ending(self, *suffixes: str) -> list[str]:
        return [self.join(name) for name in self.files if name.lower().endswith(suffixes)]


def parent_of(path: str) -> str:
    return os.path.normpath(os.path.join(path, os.pardir))


def tails(name: str) -> Iterator[str]:
    """A path, and then less and less of its start."""
    parts = [part for part in re.split(r"[\\/]", files.unquote(name.strip())) if part != "."]
    for start in range(len(parts)):
        if parts[start] not in ("", "..") and not parts[start].endswith(":"):
            yield os.path.join(*parts[start:])


def locate(name: str, named_in: str, *, is_export: bool = False) -> str:
    """As `files.locate`, and else by the path's end, beside the file that names it.

    That finds the files of a dataset that has been moved, or that CVAT puts under a `data/` which
    it does not write. An export holds its own files, whatever the working directory may hold.
    """
    folder = os.path.dirname(named_in)
    if is_export:
        written = files.unquote(name.strip()).replace("\\", "/")
        for spelling in written, written.removeprefix("data/"):
            if os.path.exists(own := os.path.join(folder, spelling)):
                return os.path.normpath(own)
    if os.path.exists(located := files.locate(name, named_in)):
        return located
    return next(filter(os.path.exists, (os.path.join(folder, t) for t in tails(name))), located)
