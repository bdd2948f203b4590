"""Labels that name their classes: COCO, Pascal VOC, CVAT, Label Studio and CreateML."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

from darkroast import files, limits
from darkroast.errors import Error, Place

_DECLARED_ENCODING = re.compile(rb"\s*<\?xml[^>]*encoding=[\"']([\w-]+)")
_MARKS = (  # words that a file of each kind must hold
    ('"categories"', '"images"', '"annotations"'),
    ('"rectanglelabels"',),
    ('"polygonlabels"',),
    ('"coordinates"', '"annotations"'),
    ("<annotations>", "<version>"),
)


class Box(NamedTuple):
    name: str
    points: Sequence[float]  # x and y of two corners, or of an outline
    is_difficult: bool = False


class Entry(NamedTuple):
    pictures: Sequence[str]  # the paths that the file gives for one picture
    title: str
    size: tuple[float, float]  # what the points were measured on; zeros if the file does not say
    boxes: list[Box]
    subset: str = ""


@dataclass(frozen=True)
class Annotations:
    format: str
    entries: list[Entry]
    declared: list[str] = field(default_factory=list)
    has_root: bool = False  # the first name is only the others' supercategory
    strays: list[str] = field(default_factory=list)  # boxes that belong to no entry

    def names(self, classes: int) -> list[str]:
        """The root is no class, unless the network was made with room for it."""
        is_dropped = self.has_root and classes != len(self.declared)
        return self.declared[1:] if is_dropped else self.declared


def number(text: Any) -> float:
    return float(str(text).strip().replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _name(value: Any) -> str:
    if value is None or not (words := str(value).split()):
        raise ValueError("a class has no name")
    return " ".join(words)


def holds_annotations(path: str) -> bool:
    """Whether a file labels a whole set of pictures, judged without parsing it."""
    with suppress(Error):
        text = files.read_text(path)
        return any(all(word in text for word in words) for words in _MARKS)
    return False


def read_annotations(path: str) -> Annotations:
    if path.lower().endswith(".xml"):
        root = _read_xml(path)
        if root.tag == "annotations":
            with files.parsing(path, "a CVAT annotation file", "export it again"):
                return _cvat(root, path)
        with files.parsing(path, "a Pascal VOC annotation", "correct it"):
            return _voc(root)
    content = _read_json(path)
    if not isinstance(content, list):
        hint = "it needs images, annotations with a bbox, and categories"
        with files.parsing(path, "a COCO annotation file", hint):
            return _coco(content)
    with files.parsing(path, "a Label Studio or CreateML file", "export it again, as COCO or YOLO"):
        is_createml = all(isinstance(task.get("image"), str) for task in content) and any(
            "annotations" in task for task in content
        )
        return _createml(content) if is_createml else _label_studio(content)


def _read_json(path: str) -> Any:
    try:
        return json.loads(files.read_text(path))
    except json.JSONDecodeError as error:
        raise Error(f"is not JSON: {error.msg}", where=Place(path, error.lineno)) from None
    except (RecursionError, ValueError):
        raise Error("is nested too deeply, or holds too long a number", where=path) from None


def _read_xml(path: str) -> ElementTree.Element:
    content = files.read_bytes(path, limits.TEXT_BYTES)
    if declared := _DECLARED_ENCODING.match(content):  # expat knows no East Asian encoding
        with suppress(UnicodeError, LookupError):
            content = content.decode(declared[1].decode()).encode()
    text = files.decode(content, path)
    if "<!ENTITY" in text:
        raise Error("defines XML entities, which are not read", where=path)
    with files.parsing(path, "XML", "correct it"):
        return ElementTree.fromstring(text.strip())


def _voc(root: ElementTree.Element) -> Annotations:
    def text(element: ElementTree.Element, *tags: str) -> str:
        return (element.findtext("/".join(f"{{*}}{tag}" for tag in tags)) or "").strip()

    def box(item: ElementTree.Element) -> Box:
        corners = [text(item, "bndbox", tag) for tag in ("xmin", "ymin", "xmax", "ymax")]
        if not all(corners) or not text(item, "name"):
            raise ValueError("an <object> needs a <name>, and a <bndbox> with four corners")
        is_difficult = text(item, "difficult").lower() in ("1", "true")
        return Box(_name(text(item, "name")), list(map(number, corners)), is_difficult)

    boxes = list(map(box, root.findall("{*}object")))
    if not boxes and not root.tag.lower().endswith("annotation"):
        raise ValueError(f"it begins with <{root.tag}>, not <annotation>")
    width, height = (number(text(root, "size", side) or 0) for side in ("width", "height"))
    return Annotations("Pascal VOC", [Entry([text(root, "filename")], "", (width, height), boxes)])


def _id(value: Any) -> int | str:
    """Tools write one id as 7, 7.0 or "7"."""
    text = str(value).strip().removesuffix(".0")
    return int(text) if re.fullmatch(r"-?[0-9]{1,30}", text) else text


def _coco(content: Any) -> Annotations:
    categories = sorted(
        content["categories"], key=lambda entry: (isinstance(key := _id(entry["id"]), str), key)
    )
    names = {_id(entry["id"]): _name(entry["name"]) for entry in categories}
    boxes, used = defaultdict(list), set()
    for entry in content["annotations"]:
        used.add(category := _id(entry["category_id"]))
        if category not in names:
            raise ValueError(f"an annotation has the category {category!r}, which is not listed")
        if entry.get("bbox") or "segmentation" not in entry:
            x, y, w, h = map(number, entry["bbox"])
            points = [x, y, x + w, y + h]
        else:
            points = [number(value) for outline in entry["segmentation"] for value in outline]
        is_crowd = _id(entry.get("iscrowd")) in (1, "True")
        boxes[_id(entry["image_id"])].append(Box(names[category], points, is_crowd))
    entries = {}
    for image in content["images"]:
        if (key := _id(image["id"])) in entries:
            raise ValueError(f"two images have the id {key!r}")
        paths = [str(image["file_name"]), *([str(image["path"])] if image.get("path") else [])]
        size = number(image.get("width") or 0), number(image.get("height") or 0)
        entries[key] = Entry(paths, f"image {key}", size, boxes.pop(key, []))
    # Roboflow puts the project's name first, as the supercategory of the classes.
    has_root = (
        len(categories) > 1
        and _id(categories[0]["id"]) not in used
        and all(entry.get("supercategory") == categories[0]["name"] for entry in categories[1:])
    )
    strays = [f"image_id {key!r}" for key, own in boxes.items() for _ in own]
    return Annotations("COCO", list(entries.values()), list(names.values()), has_root, strays)


def _turned(points: Sequence[float], degrees: float, pivot: tuple[float, float]) -> list[float]:
    """The outline of a box that is turned clockwise."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    corners = [(x - pivot[0], y - pivot[1]) for x in points[::2] for y in points[1::2]]
    turned = [(pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos) for x, y in corners]
    return [value for point in turned for value in point]


def _cvat(root: ElementTree.Element, path: str) -> Annotations:
    if root.find("track") is not None:
        raise Error(
            "holds a video's tracks, not each picture's boxes",
            where=path,
            hint='export it from CVAT as "CVAT for images" or as YOLO',
        )

    def points(shape: ElementTree.Element) -> list[float]:
        def numbers(*keys: str) -> list[float]:
            return [number(shape.attrib[key]) for key in keys]

        if shape.tag == "polygon":
            return list(map(number, re.split("[,;]", shape.attrib["points"])))
        if shape.tag == "mask":
            x, y, w, h = numbers("left", "top", "width", "height")
            return [x, y, x + w, y + h]
        if shape.tag == "ellipse":
            x, y, across, down = numbers("cx", "cy", "rx", "ry")
            corners = [x - across, y - down, x + across, y + down]
        else:
            corners = numbers("xtl", "ytl", "xbr", "ybr")
        centre = sum(corners[::2]) / 2, sum(corners[1::2]) / 2
        return _turned(corners, number(shape.get("rotation", 0)), centre)

    entries = [
        Entry(
            [image.attrib["name"]],
            f"image {image.get('id', image.attrib['name'])}",
            (number(image.get("width", 0)), number(image.get("height", 0))),
            [
                Box(_name(shape.attrib["label"]), points(shape))
                for shape in image
                if shape.tag in ("box", "polygon", "ellipse", "mask")
            ],
            image.get("subset", ""),
        )
        for image in root.findall("image")
    ]
    names = [_name(name.text) for name in root.findall("meta/*/labels/label/name")]
    return Annotations("CVAT", entries, names)


def _label_studio(tasks: list[Any]) -> Annotations:
    """Its JSON and JSON-MIN exports. Of several annotations of a picture, the last one counts."""
    entries = {}
    for task in tasks:
        if "data" in task:
            done = [
                entry for entry in task.get("annotations", ()) if not entry.get("was_cancelled")
            ]
            if not done:
                continue
            fields, shapes = (
                task["data"],
                [result | result.get("value", {}) for result in done[-1]["result"]],
            )
        else:
            lists = (value for value in task.values() if isinstance(value, list))
            fields, shapes = (
                task,
                [shape for own in lists for shape in own if isinstance(shape, dict)],
            )
        link = fields.get("image") or next(v for v in fields.values() if isinstance(v, str))
        name = unquote(link.rpartition("?d=")[2].partition("?")[0])
        size, boxes = (0.0, 0.0), []
        for shape in shapes:
            if labels := shape.get("rectanglelabels") or shape.get("polygonlabels"):
                size = number(shape["original_width"]), number(shape["original_height"])
                boxes += [Box(_name(label), _label_studio_points(shape, size)) for label in labels]
        # An uploaded picture gets eight hexadecimal digits before its name.
        spellings = [name, re.sub(r"(?<=/)[0-9a-f]{8}-(?=[^/]*$)", "", name)]
        entries[name] = Entry(spellings, f"task {task.get('id', name)}", size, boxes)
    return Annotations("Label Studio", list(entries.values()))


def _label_studio_points(shape: Any, size: tuple[float, float]) -> list[float]:
    def in_pixels(*percentages: Any) -> Iterator[float]:
        return (number(value) * size[i % 2] / 100 for i, value in enumerate(percentages))

    if "points" in shape:
        return [value for point in shape["points"] for value in in_pixels(*point)]
    x, y, w, h = in_pixels(*(shape[key] for key in ("x", "y", "width", "height")))
    return _turned([x, y, x + w, y + h], number(shape.get("rotation") or 0), (x, y))


def _createml(pictures: list[Any]) -> Annotations:
    def box(entry: Any) -> Box:
        x, y, w, h = (number(entry["coordinates"][key]) for key in ("x", "y", "width", "height"))
        return Box(_name(entry["label"]), [x - w / 2, y - h / 2, x + w / 2, y + h / 2])

    entries = [
        Entry([entry["image"]], entry["image"], (0, 0), list(map(box, entry["annotations"])))
        for entry in pictures
    ]
    return Annotations("CreateML", entries)
