"""How training pictures are varied."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Augmentation:
    hue: float = 0.0
    saturation: float = 1.0
    exposure: float = 1.0
    flip: bool = True
    blur: int = 0
    noise: float = 0.0
    mixup: bool = False
    cutmix: bool = False
    mosaic: bool = False
    mosaic_bound: bool = False
    multi_scale: float = 0.0  # the input's size varies by up to this factor
    resize_step: int = 32
    fixed_scales: bool = False  # pjreddie's: squares from 320 to 608

    # Detectors
    jitter: float = 0.2
    resize: float = 1.0
    letterbox: bool = False
    on_canvas: bool = False  # pjreddie's: the whole picture, distorted, somewhere on grey
    max_boxes: int = 200

    # Classifiers
    angle: float = 0.0
    aspect: float = 1.0
    min_crop: int = 0
    max_crop: int = 0
    label_smooth_eps: float = 0.0
