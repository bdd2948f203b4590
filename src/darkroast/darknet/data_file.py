"""The `.data` file, which names a project's lists, class names and folders."""

import os
from dataclasses import dataclass

from darkroast import files
from darkroast.darknet.text import Section, parse_sections
from darkroast.data.names import read_names
from darkroast.data.samples import coco_names, is_picture_list
from darkroast.errors import Error


@dataclass(frozen=True)
class DataFile:
    path: str
    train: str | None = None
    valid: str | None = None
    classes: int | None = None
    names_path: str | None = None
    labels_path: str | None = None  # a classifier's words in paths, where they are not its names
    backup: str = "backup"
    results: str = "results"
    protocol: str = "voc"  # of the files that Darknet's `valid` writes
    top: int | None = None
    save_every: int | None = None  # iterations between numbered checkpoints
    save_last_every: int | None = None

    def names(self, classes: int = 0) -> list[str] | None:
        if path := self.names_path or self.labels_path:
            return read_names(path, classes)
        coco = next(
            (path for path in (self.train, self.valid) if path and path.lower().endswith(".json")),
            None,
        )
        return coco_names(coco) if coco else None

    def labels(self) -> list[str]:
        if path := self.labels_path or self.names_path:
            return read_names(path)
        if self.train and os.path.isdir(self.train):
            return sorted(
                entry.name
                for entry in os.scandir(self.train)
                if entry.is_dir() and entry.name[0] != "."
            )
        raise Error(
            "names no labels", where=self.path, hint="add labels=FILE, with one class on each line"
        )

    def needed(self, key: str) -> str:
        path: str | None = getattr(self, key)
        if path is None:
            raise Error(
                f"has no {key}=", where=self.path, hint=f"add {key}=FILE, a list of pictures"
            )
        return path


def read_data_file(source: files.PathLike) -> DataFile:
    """A picture list, a folder or a COCO file stands for a data file that names only it."""
    path = os.fspath(source)
    if (
        os.path.isdir(path)
        or path.lower().endswith(".json")
        or is_picture_list(text := files.read_text(path))
    ):
        return DataFile(path, train=path, valid=path)
    section, *others = parse_sections(text, path)
    if others:
        raise Error(
            "is a cfg, but a .data file is needed",
            where=others[0].place,
            hint="check the order of the arguments",
        )
    section.unsupported("difficult", "map", "leaves")
    data = DataFile(
        path,
        train=section.path("train"),
        valid=section.path("valid"),
        classes=section.int("classes", 0, least=0) or None,
        names_path=section.path("names"),
        labels_path=section.path("labels"),
        backup=_folder(section, "backup"),
        results=_folder(section, "results"),
        protocol=section.text("eval") or "voc",
        top=section.int("top", 0, least=0) or None,
        save_every=section.int("saveweights", 0, least=0) or None,
        save_last_every=section.int("savelast", 0, least=0) or None,
    )
    section.report()
    return data


def _folder(section: Section, key: str) -> str:
    """A folder to write in: under the working directory, unless it exists only beside the file."""
    name = (section.written_path(key) or key).replace("\\", "/")
    beside = os.path.join(os.path.dirname(section.place.file), name)
    return beside if os.path.isdir(beside) and not os.path.isdir(name) else name
