"""Augmentation. No public call returns a training batch, so these tests make them directly."""

import colorsys

import numpy as np
import pytest
from PIL import Image
from support import assert_close

from darkroast.data.augmentation import Augmentation
from darkroast.data.batches import PictureBatches
from darkroast.data.distortions import shift_hsv
from darkroast.data.samples import Sample
from darkroast.data.shard import Shard


def batches(samples, classes=None, rows=16, **options):
    return PictureBatches(
        samples, Augmentation(**options), (rows, 3, 64, 96), classes, 1, 1000, Shard(0)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"jitter": 0.3},
        {"resize": 1.5},
        {"letterbox": True},
        {"on_canvas": True},
        {"mosaic": True, "mosaic_bound": True},
        {"multi_scale": 1.4, "noise": 3},
        {"blur": 1},
    ],
    ids=str,
)
def test_boxes_follow_their_pixels(options):
    pixels = np.zeros((100, 120, 3), np.uint8)
    pixels[20:60, 18:54] = 255
    Image.fromarray(pixels).save("x.png")
    x, truth = batches(
        [Sample("x.png", None, np.array([[0.3, 0.4, 0.3, 0.4, 0, 0]], np.float32))], **options
    )(0)
    rows, columns = (np.mgrid[: x.shape[2], : x.shape[3]] + 0.5) / np.reshape(
        x.shape[2:], (2, 1, 1)
    )
    for planes, boxes in zip(x, truth):
        inside = np.any(
            [(abs(columns - cx) < w / 2) & (abs(rows - cy) < h / 2) for cx, cy, w, h, _ in boxes], 0
        )
        bright = planes[0] > 0.6
        assert (inside != bright).sum() <= 0.2 * inside.sum() + 20
    assert len(np.unique(truth[:, 0, 0])) > 8


@pytest.mark.parametrize("kind", ["mixup", "cutmix", "mosaic"])
def test_a_classifiers_truth_is_each_pictures_share(kind):
    for label in (0, 1):
        Image.new("RGB", (120, 100), (255 * label,) * 3).save(f"{label}.png")
    samples = [Sample(f"{label}.png", None, np.zeros((0, 6)), label) for label in (0, 1)]
    x, truth = batches(samples, classes=2, min_crop=100, max_crop=120, **{kind: True})(0)
    assert_close(x.mean((1, 2, 3)), truth[:, 1], 1e-5)
    assert ((truth > 0.01) & (truth < 0.99)).any()


def test_label_smoothing_and_rotation():
    Image.new("RGB", (96, 96), "white").save("x.png")
    sample = Sample("x.png", None, np.zeros((0, 6)), 1)
    x, truth = batches(
        [sample], classes=3, min_crop=96, max_crop=96, angle=45, label_smooth_eps=0.1
    )(0)
    assert_close(truth[0], [0.05, 0.9, 0.05], 1e-6)
    assert x[:, :, 32, 48].min() == 1 and x[:, :, 0, 0].min() == 0


def test_sizes_change_every_ten_iterations_from_the_largest():
    sizes = list(map(batches([], multi_scale=1.4).size, range(1000)))
    assert sizes[0] == sizes[999] == max(sizes) == (160, 128) and len(set(sizes)) > 2
    assert all(size == sizes[index // 10 * 10] for index, size in enumerate(sizes))


def test_hsv_is_the_usual_one():
    colours = np.random.default_rng(0).random((50, 3), np.float32)
    turned = [
        colorsys.hsv_to_rgb((h - 0.3) % 1, min(s * 1.4, 1), min(v * 1.2, 1))
        for h, s, v in (colorsys.rgb_to_hsv(*c) for c in colours)
    ]
    assert_close(shift_hsv(colours.T[:, None], -0.3, 1.4, 1.2)[:, 0].T, turned, 1e-5)
