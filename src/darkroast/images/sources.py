"""What a user names as input: pictures, videos, folders, wildcards, streams and cameras."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path, PurePath
from urllib.parse import urlsplit

from darkroast import files
from darkroast.errors import Error, some, warn
from darkroast.images import containers, reading

_VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .qt .3gp .3g2 .mkv .webm .avi .mpg .mpeg .vob .mod .tod .ts .mts .m2ts .m2t "  # noqa: SIM905
    ".wmv .asf .flv .f4v .ogv .mxf .dv .dav .y4m .h264 .264 .h265 .265 .hevc .mjpg .mjpeg".split()
)
_UNREAD_SUFFIXES = frozenset(
    ".heic .heif .jxl .exr .dng .cr2 .cr3 .nef .arw .raf .orf .rw2".split()  # noqa: SIM905
)
_SUFFIXES = reading.SUFFIXES | _VIDEO_SUFFIXES | _UNREAD_SUFFIXES


@dataclass(frozen=True)
class Source:
    path: str  # or a URL, or a camera's number
    name: PurePath  # its path below the folder that was named, for what is made from it
    is_video: bool


def find_sources(arguments: Iterable[str], report: Callable[[Error], None]) -> list[Source]:
    sources: list[Source] = []
    for argument in arguments:
        found = list(_sources_of(argument))
        if not found:
            verb = "holds" if os.path.isdir(argument) else "matches"
            report(Error(f"{verb} no picture or video", where=argument))
        sources += found
    if len({source.name for source in sources}) < len({source.path for source in sources}):
        return _named_from_common_folder(sources)
    return sources


def _sources_of(argument: str) -> Iterator[Source]:
    if containers.is_url(argument):
        stem = PurePath(urlsplit(containers.shown(argument)).path).stem or "stream"
        yield Source(argument, PurePath(f"{files.safe_name(stem)}.mp4"), True)
    elif containers.is_camera(argument):
        yield Source(argument, PurePath(f"camera_{PurePath(argument).name}.mp4"), True)
    elif os.path.isdir(path := _expanded(argument)):
        yield from _below(path, reading.pictures_in(path, _SUFFIXES))
    elif os.path.lexists(path) or not _has_wildcards(path):
        yield Source(path, PurePath(PurePath(path).name), _is_video(path))
    else:  # Windows' shells leave wildcards to the program
        root = PurePath(*takewhile(lambda part: not _has_wildcards(part), PurePath(path).parts))
        matches = (
            reading.pictures_in(match, _SUFFIXES) if os.path.isdir(match) else [match]
            for match in sorted(glob.glob(path, recursive=True))
        )
        paths = dict.fromkeys(os.path.normpath(path) for group in matches for path in group)
        yield from _below(str(root), [path for path in paths if _suffix(path) in _SUFFIXES])


def _expanded(path: str) -> str:
    return path if os.path.lexists(path) else os.path.expanduser(path)


def _has_wildcards(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _below(folder: str, paths: list[str]) -> Iterator[Source]:
    if unread := [path for path in paths if _suffix(path) in _UNREAD_SUFFIXES]:
        warn(
            f"has {len(unread)} pictures of a kind that is not read: {some(unread)}",
            where=folder,
            hint="convert them to JPEG or PNG",
        )
    for path in paths:
        if _suffix(path) not in _UNREAD_SUFFIXES:
            parts = PurePath(os.path.relpath(path, folder)).parts
            name = PurePath(*(part for part in parts if part != ".."))
            yield Source(path, name, _suffix(path) in _VIDEO_SUFFIXES)


def _is_video(path: str) -> bool:
    """Recorders invent suffixes, so the content decides where the suffix is not known."""
    if _suffix(path) in _SUFFIXES or not os.path.isfile(path):
        return _suffix(path) in _VIDEO_SUFFIXES
    try:
        with reading.opening(path):
            return False
    except Error:
        pass
    try:
        with containers.open_input(path) as container:
            # FFmpeg would also play a text file, or any still picture.
            return not any(
                word in container.format.name for word in ("tty", "bin", "pipe", "image")
            )
    except Error:
        return False


def _named_from_common_folder(sources: list[Source]) -> list[Source]:
    """Names that tell `monday/1.jpg` from `tuesday/1.jpg`."""
    paths = {s.path: Path(os.path.abspath(s.path)) for s in sources if os.path.isfile(s.path)}
    levels = zip(*(path.parent.parts[1:] for path in paths.values()))  # below the drive
    shared = 1 + len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    return [
        replace(source, name=PurePath(*paths[source.path].parts[shared:]))
        if source.path in paths
        else source
        for source in sources
    ]
