"""Putting the Darknet and Caffe readers back on an installed OpenCV."""

import importlib
from collections.abc import Callable
from typing import Any

from darkroast.compat.dnn import models, net
from darkroast.compat.dnn.constants import CONSTANTS
from darkroast.errors import Error


def patch_opencv() -> None:
    """Make `cv2.dnn` read Darknet and Caffe nets with darkroast. Other formats stay OpenCV's."""
    try:
        cv2: Any = importlib.import_module("cv2")
    except ImportError:
        raise Error(
            "OpenCV is not installed", hint="from darkroast.compat import dnn needs no OpenCV"
        ) from None
    if getattr(cv2.dnn, "readNetFromDarknet", None) is net.readNetFromDarknet:
        return
    cv2.dnn.readNetFromDarknet, cv2.dnn.readNetFromCaffe = (
        net.readNetFromDarknet,
        net.readNetFromCaffe,
    )
    cv2.dnn.readNet = _either(net.readNet, cv2.dnn.readNet)
    for ours in (models.DetectionModel, models.ClassificationModel):
        chooser = _either(
            ours, getattr(cv2.dnn, ours.__name__, None) or getattr(cv2, f"dnn_{ours.__name__}")
        )
        setattr(cv2.dnn, ours.__name__, chooser)
        setattr(cv2, f"dnn_{ours.__name__}", chooser)
    for name, number in CONSTANTS.items():
        if not hasattr(cv2.dnn, name):
            setattr(cv2.dnn, name, number)


def _either(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*arguments: Any, **options: Any) -> Any:
        has_our_net = any(isinstance(item, net.Net) for item in (*arguments, *options.values()))
        return (ours if has_our_net or net.is_ours(*arguments, **options) else theirs)(
            *arguments, **options
        )

    return choose
