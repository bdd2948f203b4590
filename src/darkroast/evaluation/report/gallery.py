"""The report's pictures. Boxes and captions lie over them as markup, so that they stay sharp, take
any alphabet and can be hidden.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import takewhile

import numpy as np
from PIL import Image

from darkroast.evaluation.classifiers import ClassifierExplanation
from darkroast.evaluation.detectors import DetectorExplanation
from darkroast.evaluation.mistakes import KINDS
from darkroast.evaluation.report.markup import section, text
from darkroast.graph.core import Array
from darkroast.images.reading import Picture, read_picture, to_image
from darkroast.pages import data_url

_SIDE, _CLOSE_SIDE, _QUALITY = 640, 256, 65
_MOST_BOXES = 100  # of each look, in one picture
_MOST_CAPTIONS = 5  # of each look; the other boxes are named on pointing at them
_LETTER, _LINE = 6.6 / 330, 14 / 330  # a caption's, as shares of a picture's narrowest width
_KEY = {
    "right": '<i class="right"></i>found, with its dashed label',
    "false": '<i class="false"></i>false detection',
    "unfound": '<i class="unfound label"></i>label not found',
    "ignored": '<i class="ignored label"></i>difficult or crowd: not scored',
}


@dataclass(frozen=True)
class _Mark:
    look: str
    corners: Array
    caption: str
    is_label: bool = False
    detail: str = ""


def worst_detections(result: DetectorExplanation) -> str:
    figures, looks = [], {"right", "false", "unfound"}
    for index, source in zip(result.worst, _sources([result.sources[i] for i in result.worst])):
        image, marks = _open(result.sources[index]), list(_marks(result, index))
        groups = {look: [mark for mark in marks if mark.look == look] for look in _KEY}
        looks |= {mark.look for mark in marks}
        shown = [mark for group in groups.values() for mark in group[:_MOST_BOXES]]
        overlay = _boxes(shown, (0, 0, *image.size)) + _captions(groups, image.size)
        tally = (
            f"<b>{len(groups['false'])} false, {len(groups['unfound'])} not found</b>, "
            f"{len(groups['right']) // 2} found{' (not all drawn)' * (len(shown) < len(marks))}"
        )
        figures.append(
            f'<figure><label class="frame" style="--aspect:{image.width / image.height:.2f}">'
            f'<input type="checkbox" aria-label="Enlarge">{_img(image, _SIDE)}{overlay}</label>'
            f"<figcaption>{tally}{source}</figcaption></figure>"
        )
    key = "".join(
        f'<label><input type="checkbox" id="{look}" checked>{meaning}</label>'
        for look, meaning in _KEY.items()
        if look in looks
    )
    note = (
        f"Those with the most errors at a threshold of {result.threshold:g}. Click a picture to "
        "enlarge it, and point at a box to read it."
    )
    return _gallery("worst", "Worst pictures", note, figures, key=f'<div class="key">{key}</div>')


def suspect_labels(result: DetectorExplanation) -> str:
    pool, figures, suspects = result.pool, [], result.suspects()
    paths = [result.sources[pool.found.pictures[suspect.found]] for suspect in suspects]
    for (found, truth), path, source in zip(suspects, paths, _sources(paths)):
        marks, verdict = [_found(result, found, "false")], "fits no label"
        if truth is not None:
            marks.insert(0, _label(result, truth, "unfound"))
            is_alike = pool.truth.classes[truth] == pool.found.classes[found]
            verdict = (
                "is labelled with another box"
                if is_alike
                else f"is labelled <b>{text(marks[0].caption)}</b>"
            )
        image = _open(path)
        window = _around([mark.corners for mark in marks], image.size)
        close = _img(_cut(image, window), _CLOSE_SIDE)
        figures.append(
            f'<figure><div class="frame">{close}{_boxes(marks, window)}</div><figcaption>'
            f"<b>{text(marks[-1].caption)}</b> {verdict}{source}</figcaption></figure>"
        )
    note = (
        "The surest detections that the labels contradict. Where the model is right, the label is "
        "wrong or missing. Solid is the detection, and dashed the label."
    )
    return _gallery("suspects", "Labels to check", note, figures, "close")


def worst_answers(result: ClassifierExplanation) -> str:
    figures = []
    for case, source in zip(result.worst, _sources([case.source for case in result.worst])):
        label, classes, scores = (column[case.row] for column in result.answers)
        own = "".join(f" {score:.2f}" for score in scores[classes == label])
        frame = ""
        if case.picture is not None:
            image = _open(case.picture)
            window = _around([np.array([0, 0, *image.size])], image.size)
            frame = f'<div class="frame">{_img(_cut(image, window), _CLOSE_SIDE)}</div>'
        figures.append(
            f"<figure>{frame}<figcaption>found <b>{text(result.names[classes[0]])}</b> "
            f"{scores[0]:.2f}<br>labelled <b>{text(result.names[label])}</b>{own}{source}"
            "</figcaption></figure>"
        )
    note = "The surest wrong answers. Where the model is right, the label is wrong."
    return _gallery("worst", "Worst pictures", note, figures, "close")


def _gallery(
    anchor: str, heading: str, note: str, figures: Sequence[str], kind: str = "", key: str = ""
) -> str:
    content = f'{key}<div class="gallery {kind}">' + "\n".join(figures) + "</div>"
    return section(anchor, heading, note, content) if figures else ""


def _sources(paths: Sequence[str]) -> list[str]:
    """Each path without the folders that all of them share, and whole on pointing at it."""
    folders = zip(*(re.split(r"[\\/]", path)[:-1] for path in paths))
    start = sum(len(names[0]) + 1 for names in takewhile(lambda n: len(set(n)) == 1, folders))
    shown = ("/<wbr>".join(map(text, path[start:].split("/"))) for path in paths)
    return [f'<small title="{escape(path)}">{name}</small>' for path, name in zip(paths, shown)]


def _found(result: DetectorExplanation, index: int, look: str) -> _Mark:
    pool, kind = result.pool, result.diagnosis.kinds[index]
    caption = f"{result.names[pool.found.classes[index]]} {pool.scores[index]:.2f}"
    detail = f" ({KINDS[kind]} error)" if kind >= 0 else ""
    return _Mark(look, pool.found.corners[index], caption, detail=detail)


def _label(result: DetectorExplanation, index: int, look: str) -> _Mark:
    truth = result.pool.truth
    return _Mark(look, truth.corners[index], result.names[truth.classes[index]], True, " (label)")


def _marks(result: DetectorExplanation, picture: int) -> Iterator[_Mark]:
    pool, outcome = result.pool, result.outcome
    hits = outcome.hits[pool.truth.pictures[outcome.hits.truth] == picture]
    for found, truth in zip(hits.found, hits.truth):
        yield from (_label(result, truth, "right"), _found(result, found, "right"))
    for index in outcome.false[pool.found.pictures[outcome.false] == picture]:
        yield _found(result, index, "false")
    for index in outcome.unfound[pool.truth.pictures[outcome.unfound] == picture]:
        yield _label(result, index, "unfound")
    for index in np.flatnonzero(pool.difficult & (pool.truth.pictures == picture)).tolist():
        yield _label(result, index, "ignored")


def _open(picture: Picture) -> Image.Image:
    return to_image(read_picture(picture))


def _img(image: Image.Image, side: int) -> str:
    small = image.copy()
    small.thumbnail((side, side))
    url = data_url(small, "jpeg", quality=_QUALITY if max(small.size) > 128 else 95, optimize=True)
    return f'<img alt="" src="{url}">'


def _around(boxes: Sequence[Array], size: tuple[int, int]) -> tuple[int, ...]:
    """A square that shows the boxes with some of their surroundings."""
    corners = np.nan_to_num(boxes).clip(0, size * 2)
    low, high = corners[:, :2].min(0), corners[:, 2:].max(0)
    side = int(min(max((high - low).max() * 1.5, 48), max(size)))
    margin = np.array(size) - side
    start = np.where(margin < 0, margin / 2, np.minimum(((low + high - side) / 2).clip(0), margin))
    left, top = start.astype(int).tolist()
    return left, top, left + side, top + side


def _cut(image: Image.Image, window: Sequence[int]) -> Image.Image:
    """The window, grey beyond the picture. A long picture is shrunk before it is squared."""
    zoom = min(_CLOSE_SIDE / (window[2] - window[0]), 1)
    left, top, right, bottom = np.clip(window, 0, image.size * 2).tolist()
    size = max(round((right - left) * zoom), 1), max(round((bottom - top) * zoom), 1)
    square = Image.new("RGB", (round((window[2] - window[0]) * zoom),) * 2, "grey")
    corner = round((left - window[0]) * zoom), round((top - window[1]) * zoom)
    square.paste(image.resize(size, box=(left, top, right, bottom)), corner)
    return square


def _shares(corners: Array, window: Sequence[int]) -> list[float]:
    origin, extent = np.array(window[:2]), np.array(window[2:]) - window[:2]
    shares = (np.nan_to_num(corners).reshape(2, 2) - origin) / extent
    return list(shares.clip(0, 1).ravel().tolist())


def _boxes(marks: Sequence[_Mark], window: Sequence[int]) -> str:
    """Errors lie on top, and small boxes on large ones, where they can be pointed at."""
    placed = [(mark, _shares(mark.corners, window)) for mark in marks]
    placed.sort(
        key=lambda p: (p[0].look in ("false", "unfound"), p[1][0] + p[1][1] - sum(p[1][2:]))
    )
    return "".join(
        f'<i class="{mark.look}{" label" * mark.is_label}" '
        f'title="{escape(mark.caption + mark.detail)}" '
        f'style="inset:{y1:.1%} {1 - x2:.1%} {1 - y2:.1%} {x1:.1%}"></i>'
        for mark, (x1, y1, x2, y2) in placed
    )


def _captions(groups: dict[str, list[_Mark]], size: tuple[int, int]) -> str:
    """Name the first errors for which there is room: detections at the top, labels at the foot."""
    height, parts = _LINE * size[0] / size[1], []
    taken: list[tuple[float, float, float]] = []
    for mark in groups["false"][:_MOST_CAPTIONS] + groups["unfound"][:_MOST_CAPTIONS]:
        caption = (
            mark.caption if len(mark.caption) < 30 else f"{mark.caption[:20]}…{mark.caption[-5:]}"
        )
        x1, y1, _, y2 = _shares(mark.corners, (0, 0, *size))
        width = (len(caption) + 1) * _LETTER
        left, edge = max(min(x1, 1 - width), 0), y2 if mark.is_label else y1
        for is_above in (not mark.is_label, mark.is_label):
            top = edge - height * is_above
            clashes = (a < left + width and left < b and abs(top - y) < height for a, b, y in taken)
            if 0 <= top <= 1 - height and not any(clashes):
                taken.append((left, left + width, top))
                across = f"left:{x1:.1%}" if left == x1 else "right:0"
                down = f"bottom:{1 - edge:.1%}" if is_above else f"top:{edge:.1%}"
                parts.append(f'<b class="{mark.look}" style="{across};{down}">{text(caption)}</b>')
                break
    return "".join(parts)
