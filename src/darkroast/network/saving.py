"""What `detect --out` writes: annotated copies, labels, a dataset, a COCO file, a table, crops."""

import filecmp
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import Self

from darkroast import files
from darkroast.detection.boxes import from_corners
from darkroast.errors import warn
from darkroast.images.drawing import save_picture
from darkroast.images.reading import pictures_in, to_image
from darkroast.images.sources import Source
from darkroast.images.video import Video
from darkroast.images.video_writing import writing_video
from darkroast.network.results import Frame, annotated
from darkroast.network.tables import Tables


class OutputFolder:
    """Writes `kinds` of results in a folder, and never over one of `inputs`."""

    def __init__(
        self,
        folder: files.PathLike,
        kinds: Collection[str],
        sources: Sequence[Source],
        class_names: Sequence[str],
        inputs: files.Inputs,
    ) -> None:
        self._folder, self._inputs, self._class_names = Path(folder), inputs, class_names
        self._kinds = {*kinds, *["labels"] * ("dataset" in kinds)}
        self._tables = {
            kind: self._folder / name
            for kind, name in (("coco", "detections.json"), ("csv", "detections.csv"))
            if kind in kinds
        }
        inputs.protect(*self._tables.values())
        files.make_folder(folder)
        self._rows = Tables(class_names) if self._tables else None
        names = Counter(source.name.name.casefold() for source in sources)
        self._has_namesakes = max(names.values(), default=0) > 1
        self._stems: set[str] = set()
        self._copies: set[str] = set()
        folders: set[str] = set()
        self._class_folders = [_unique(files.safe_name(name), "", folders) for name in class_names]
        self._earlier: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """What was found before an interruption is written too."""
        if not self._stems:
            return
        if self._rows and "coco" in self._tables:
            self._rows.write_coco(self._tables["coco"])
        if self._rows and "csv" in self._tables:
            self._rows.write_csv(self._tables["csv"])
        folder = self._folder.absolute()
        if "labels" in self._kinds and folder / "obj.names" not in self._inputs:
            self._write_lines("obj.names", self._class_names)
        if "dataset" in self._kinds:
            self._write_lines("train.txt", pictures_in(folder / "images"))
            entries = {"train": folder / "train.txt", "names": folder / "obj.names"}
            lines = [f"classes={len(self._class_names)}", *(f"{k}={v}" for k, v in entries.items())]
            self._write_lines("obj.data", lines)

    def add_picture(self, source: Source, frame: Frame) -> None:
        stem = self._stem(source)
        if "pictures" in self._kinds:
            target = self._copy_of(source, source.name.suffix)
            save_picture(frame.detections.draw(frame.picture), target)
        if "dataset" in self._kinds:
            target = self._folder / "images" / (stem + source.name.suffix)
            if not (target.is_file() and filecmp.cmp(source.path, target, shallow=False)):
                with files.replacing(self._freed(target), durable=False) as scratch:
                    shutil.copyfile(source.path, scratch)
        self._add(frame, stem, source.name.as_posix(), os.path.abspath(source.path))

    @contextmanager
    def adding_video(self, source: Source, video: Video) -> Iterator[Callable[[Frame], None]]:
        """Yield a function that takes each frame."""
        folder = self._stem(source)
        with ExitStack() as stack:
            append = None
            if "pictures" in self._kinds:
                append = stack.enter_context(writing_video(self._copy_of(source, ".mp4"), video))

            def add(frame: Frame) -> None:
                stem, path = f"{folder}/{frame.index:06d}", None
                if append:
                    append(annotated(frame.picture, frame.detections), frame.time or 0)
                if "dataset" in self._kinds:
                    path = os.path.abspath(self._folder / "images" / f"{stem}.jpg")
                    save_picture(to_image(frame.picture), self._freed(Path(path)))
                self._add(frame, stem, f"{stem}.jpg", path)

            yield add

    def _add(self, frame: Frame, stem: str, file_name: str, path: str | None) -> None:
        found = frame.detections
        if self._rows:
            self._rows.add(frame, file_name, path)
        if "labels" in self._kinds:
            boxes = from_corners(found.boxes.astype(float)) / (found.size * 2)
            lines = [
                f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}"
                for label, (x, y, w, h) in zip(found.classes.tolist(), boxes.tolist())
            ]
            self._write_lines(f"labels/{stem}.txt", lines)
        for number, one in enumerate(found if "crops" in self._kinds else (), 1):
            x1, y1, x2, y2 = one.box.tolist()
            crop = frame.picture[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)]
            folder = self._folder / "crops" / self._class_folders[one.class_id]
            target = folder / f"{stem}_{number}.jpg"
            self._inputs.protect(target)
            save_picture(to_image(crop), target)

    def _stem(self, source: Source) -> str:
        """What a source's labels and crops are named after. `a.jpg` and `a.png` need two."""
        wanted = source.name.with_suffix("").as_posix()
        stem = _unique(wanted, "", self._stems)
        if stem != wanted and "labels" in self._kinds and "dataset" not in self._kinds:
            warn(
                f"shares its name with another source, so its labels are named {stem}",
                where=source.name,
                hint="rename one of them",
            )
        return stem

    def _copy_of(self, source: Source, suffix: str) -> Path:
        """An annotated copy keeps its sub-folder only where names would clash."""
        name = source.name if self._has_namesakes else PurePath(source.name.name)
        stem = name.with_suffix("").as_posix()
        path = self._folder / _unique(stem, suffix, self._copies)
        is_beside_source = path.parent.resolve() == Path(source.path).parent.resolve()
        while path in self._inputs or (is_beside_source and path.exists()):
            path = self._folder / _unique(f"{stem}_detections", suffix, self._copies)
        return path

    def _write_lines(self, name: str, lines: Sequence[str]) -> None:
        path, text = self._folder / name, "".join(f"{line}\n" for line in lines)
        if not (path.is_file() and path.read_bytes() == text.encode(errors="replace")):
            files.write_text(self._freed(path), text)

    def _freed(self, path: Path) -> Path:
        """Labels and lists may be someone's handiwork, so a file in the way is moved aside."""
        self._inputs.protect(path)
        if path.is_file():
            if self._earlier is None:
                taken = {entry.casefold() for entry in os.listdir(self._folder)}
                self._earlier = self._folder / _unique("earlier", "", taken)
                warn(f"the files that this run replaces are kept in {self._earlier}")
            kept = self._earlier / os.path.relpath(path, self._folder)
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, kept)
        return path


def _unique(stem: str, suffix: str, taken: set[str]) -> str:
    """A file name that is new even where letter case does not count."""
    name, count = stem + suffix, 1
    while name.casefold() in taken:
        count += 1
        name = f"{stem}_{count}{suffix}"
    taken.add(name.casefold())
    return name
