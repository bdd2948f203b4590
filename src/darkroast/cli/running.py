"""`detect` and `classify`."""

import os
from collections.abc import Iterator, Sequence
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from darkroast.cli import REFUSED, output
from darkroast.cli.options import DefinitionArgument, JsonFlag, Loading, WeightsArgument
from darkroast.errors import Error

if TYPE_CHECKING:
    from darkroast.network.pictures import Prepared
    from darkroast.network.results import Detections
    from darkroast.network.session import Session

_PICTURES_WORTH_OPTIMISING_FOR = 8


class _Sources:
    """The files named on the command line. One that cannot be read is reported, and the
    rest go on.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        from darkroast.images.reading import pictures_in
        from darkroast.images.video import is_video

        self.failed = False
        self.pictures: list[str] = []
        self.videos = list(filter(is_video, arguments))
        self._names: set[str] = set()
        for argument in arguments:
            if not os.path.isdir(argument):
                self.pictures += [] if is_video(argument) else [argument]
            elif found := pictures_in(argument):
                self.pictures += found
            else:
                self.report(Error("holds no picture", where=argument))

    def load(self, loading: Loading, definition: str, weights: str) -> "Session":
        from darkroast.network.network import session_of

        is_brief = len(self.pictures) < _PICTURES_WORTH_OPTIMISING_FOR and not self.videos
        return session_of(
            loading.load(definition, weights, optimize="startup" if is_brief else "speed")
        )

    def report(self, error: Error) -> None:
        self.failed = True
        output.say(f"error: {error}")

    def prepared(self, session: "Session") -> Iterator[tuple[str, "Prepared"]]:
        from darkroast.data.prefetch import map_ahead
        from darkroast.network.pictures import prepare_picture

        def attempt(path: str) -> "Prepared | Error":
            try:
                return prepare_picture(session, path)
            except Error as error:
                if error.where != path:
                    raise
                return error

        for path, item in zip(self.pictures, map_ahead(attempt, self.pictures)):
            if isinstance(item, Error):
                self.report(item)
            else:
                yield path, item

    def target(self, source: str, folder: str, suffix: str | None = None) -> Path:
        """A file of its own for each source's annotated copy, and never the source."""
        from darkroast import files

        original = Path(source)
        suffix = suffix or original.suffix
        path = Path(folder, files.unique(original.stem, self._names) + suffix)
        while os.path.exists(path) and Path(folder).samefile(original.parent):
            path = path.with_name(files.unique(f"{original.stem}_detections", self._names) + suffix)
        return path

    def finish(self, entries: list[dict[str, Any]], json: bool) -> None:
        if json:
            output.print_json(entries)
        if self.failed:
            raise SystemExit(REFUSED)


def detect(
    loading: Loading,
    definition: DefinitionArgument,
    weights: WeightsArgument,
    sources: Annotated[
        list[str], Argument(help="Pictures, folders of them, and videos.", show_default=False)
    ],
    threshold: Annotated[float, Option(help="The score that a detection must exceed.")] = 0.25,
    nms: Annotated[
        float, Option(help="The overlap above which the weaker of two boxes goes.")
    ] = 0.45,
    out: Annotated[str | None, Option(metavar="DIR", help="Write annotated copies here.")] = None,
    json: JsonFlag = False,
) -> None:
    """Find objects. Boxes are x1, y1, x2, y2 in the source's pixels.

    Example: `darkroast detect yolov4-tiny.cfg yolov4-tiny.weights dog.jpg --names coco.names --out
    found`
    """
    from darkroast import files
    from darkroast.images.drawing import save_picture
    from darkroast.network.pictures import detect_all
    from darkroast.network.video import detect_in_video

    inputs, entries = _Sources(sources), []
    session = inputs.load(loading, definition, weights)
    if out:
        files.make_folder(out)

    def record(source: str, found: "Detections", frame: int | None = None) -> None:
        rows = list(
            zip(found.classes.tolist(), found.names, found.scores.tolist(), found.boxes.tolist())
        )
        if json:
            detections = [dict(zip(("class", "name", "score", "box"), row)) for row in rows]
            entries.append(
                {
                    "source": source,
                    **({} if frame is None else {"frame": frame}),
                    "detections": detections,
                }
            )
            return
        output.result(f"{source}{'' if frame is None else f', frame {frame}'}: {len(rows)} found")
        width = max(map(len, found.names), default=0)
        for _, name, score, box in rows:
            output.result(
                f"  {name:{width}}  {score:.2f} {''.join(f'{edge:7.1f}' for edge in box)}"
            )

    labels, items = tee(inputs.prepared(session))
    for found, (path, _) in zip(
        detect_all(session, (item for _, item in items), threshold, nms), labels
    ):
        record(path, found)
        if out:
            save_picture(found.draw(path), inputs.target(path, out))
    for path in inputs.videos:
        try:
            target = inputs.target(path, out, ".mp4") if out else None
            for frame, found in enumerate(detect_in_video(session, path, target, threshold, nms)):
                record(path, found, frame)
        except Error as error:
            inputs.report(error)
    inputs.finish(entries, json)


def classify(
    loading: Loading,
    definition: DefinitionArgument,
    weights: WeightsArgument,
    sources: Annotated[
        list[str], Argument(help="Pictures, and folders of them.", show_default=False)
    ],
    top: Annotated[int, Option(help="How many classes to list.")] = 5,
    json: JsonFlag = False,
) -> None:
    """Name what each picture shows.

    Example: `darkroast classify deploy.prototxt net.caffemodel cat.jpg --mean 104,117,123 --names
    synset_words.txt`
    """
    from darkroast.network.pictures import classify_all

    inputs, entries = _Sources(sources), []
    session = inputs.load(loading, definition, weights)
    for path in inputs.videos:
        inputs.report(Error("is a video, but classify takes pictures", where=path))
    labels, items = tee(inputs.prepared(session))
    for best, (path, _) in zip(classify_all(session, (item for _, item in items), top), labels):
        rows = list(zip(best.classes.tolist(), best.names, best.scores.tolist()))
        if json:
            entries.append(
                {
                    "source": path,
                    "classes": [dict(zip(("class", "name", "score"), row)) for row in rows],
                }
            )
        else:
            output.result(
                "\n".join([f"{path}:", *(f"  {score:.4f}  {name}" for _, name, score in rows)])
            )
    inputs.finish(entries, json)
