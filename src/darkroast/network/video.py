"""Detection on each frame of a video."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import tee

from darkroast import files
from darkroast.data.prefetch import read_ahead
from darkroast.images import video
from darkroast.network.pictures import detect_all, prepare_picture
from darkroast.network.results import Detections
from darkroast.network.session import Session


def detect_in_video(
    session: Session, path: str, target: files.PathLike | None, threshold: float, nms: float
) -> Iterator[Detections]:
    """Each frame's detections. With a `target`, an annotated copy is written there."""
    frames, items = tee(
        read_ahead((frame, prepare_picture(session, frame)) for frame in video.read_frames(path))
    )
    session.states.clear()
    with ExitStack() as stack:
        append = (
            stack.enter_context(video.writing_video(target, video.frame_rate(path)))
            if target
            else None
        )
        for found, (frame, _) in zip(
            detect_all(session, (item for _, item in items), threshold, nms), frames
        ):
            if append:
                append(found.draw(frame))
            yield found
