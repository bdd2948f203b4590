"""Video files, through PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from darkroast import files
from darkroast.errors import Error, require
from darkroast.images.reading import Pixels

SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"})
_MUXERS = {".mkv": "matroska", ".avi": "avi", ".mov": "mov"}


def is_video(path: files.PathLike) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


@contextmanager
def _stream(path: files.PathLike) -> Iterator[Any]:
    av = require("av", extra="video", purpose="reading video")
    with files.reading(path) as file:
        try:
            # A playlist under a video's name must not make FFmpeg open a connection.
            with av.open(file, options={"protocol_whitelist": "file"}) as container:
                if not container.streams.video:
                    raise Error("has no video stream", where=path)
                yield container.streams.video[0]
        except av.FFmpegError as error:
            raise Error(f"is not a readable video: {error.strerror}", where=path) from error


def frame_rate(path: files.PathLike) -> Fraction:
    with _stream(path) as stream:
        return Fraction(stream.average_rate or 25).limit_denominator(1001)


def read_frames(path: files.PathLike) -> Iterator[Pixels]:
    """Upright RGB frames."""
    with _stream(path) as stream:
        for frame in stream.container.decode(stream):
            turns = round(getattr(frame, "rotation", 0) / 90)
            yield np.rot90(frame.to_ndarray(format="rgb24"), turns)


@contextmanager
def writing_video(path: files.PathLike, rate: Fraction) -> Iterator[Callable[[Image.Image], None]]:
    """Yield a function that appends a frame."""
    av = require("av", extra="video", purpose="writing video")
    muxer = _MUXERS.get(Path(path).suffix.lower(), "mp4")
    with files.writing(path) as file, av.open(file, "w", format=muxer) as container:
        stream = container.add_stream(
            "libx264" if "libx264" in av.codecs_available else "mpeg4", rate
        )
        stream.pix_fmt = "yuv420p"

        def append(image: Image.Image) -> None:
            if not stream.codec_context.is_open:
                # The colour planes have half the resolution, so both sides must be even.
                stream.width, stream.height = (side + side % 2 for side in image.size)
            container.mux(stream.encode(av.VideoFrame.from_image(image)))

        yield append
        container.mux(stream.encode())
