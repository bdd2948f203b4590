"""Pictures as devices write them, results, and drawing."""

import struct
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import detector, picture, saved, write

import darkroast
from darkroast.images.drawing import class_colour
from darkroast.images.reading import opening, read_picture, upright_size

RAMP = np.arange(256).reshape(16, 16)


def grey(values, name="deep.tif"):
    Image.fromarray(values).save(name)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        return read_picture(name, 1)[..., 0].astype(int), [str(w.message) for w in said]


@pytest.mark.parametrize("name", ["deep.tif", "deep.png"])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_fewer_bits_in_sixteen(name, bits):
    pixels, said = grey((RAMP << (bits - 8)).astype(np.uint16), name)
    assert (pixels == RAMP).all()
    assert [f"{bits}-bit" in notice for notice in said] == [True] * (bits < 16)


def test_a_tiff_that_declares_twelve_bits():
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    content = b"II*\0\x0c\0\0\0" + b"\x10\x02\x00\0" + b"\x08\0" + entries + bytes(4)
    assert read_picture(write("dim.tif", content), 1).ravel().tolist() == [0x10, 0x20]


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("odd", [1.001, np.nan, np.inf, -9999, 65535])
def test_one_odd_float_does_not_set_the_range(white, odd):
    values = (RAMP / 255 * white).astype(np.float32)
    values[0, 0] = odd
    pixels, said = grey(values)
    assert abs(pixels - RAMP).ravel()[1:].max() <= 1 and not said


@pytest.mark.parametrize("values", [RAMP * 100.0, RAMP / 128 - 1, RAMP / 50, RAMP - 100])
def test_other_ranges_are_stretched_with_a_notice(values):
    pixels, (notice,) = grey(values.astype(np.float32 if values.dtype == float else np.int32))
    assert abs(pixels - RAMP).max() <= 4 and "stretched" in notice


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif"])
def test_every_orientation(name):
    stored, exif = Image.open(picture("stored.png", (6, 4))), Image.Exif()
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        stored.save("flagged.png", exif=exif)
        stored.save(name, exif=exif, lossless=True)
        expected = ImageOps.exif_transpose(Image.open("flagged.png"))
        assert (read_picture(name) == np.asarray(expected)).all()
        with opening(name) as image:
            assert upright_size(image) == expected.size


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize(
    "exif", [b"garbled by an editor", b"II*\0\xff\xff", b"MM\0*\0\0\0\x08\xff"]
)
def test_garbled_exif_is_ignored(name, exif):
    Image.new("RGB", (6, 4)).save(name, exif=b"Exif\0\0" + exif)
    assert read_picture(name).shape == (4, 6, 3)


def test_what_cannot_be_read_is_named():
    with pytest.raises(darkroast.Error, match="is a HEIC picture"):
        read_picture(write("IMG_1.jpg", b"\0\0\0\x18ftypheic" + bytes(99)))
    write("cut.png", Path(picture("whole.png")).read_bytes()[:999])
    with Image.open("cut.png") as lazy:
        for source in ("cut.png", lazy):
            with pytest.raises(darkroast.Error, match="cut.png: is damaged"):
                read_picture(source)


@pytest.fixture
def found():
    boxes = np.array([[-5, 2, 20, 9], [1, 2, 3, 4], [10, 10, 50, 60]], np.float32)
    scores = np.array([0.75, 0.5, 0.25], np.float32)
    return darkroast.Detections(boxes, scores, np.array([1, 0, 1]), ["dog", "cat", "dog"], (40, 30))


def test_detections_are_indexed_masked_iterated_and_clipped(found):
    assert [(one.name, one.class_id, one.score) for one in found][1] == ("cat", 0, 0.5)
    assert found[-1].box.tolist() == [10, 10, 50, 60] and found[np.int64(1)].name == "cat"
    for part in found[found.classes == 1], found[::2], found[[0, 2]]:
        assert part.names == ["dog", "dog"] and part.scores.tolist() == [0.75, 0.25]
        assert part.clipped().boxes.tolist() == [[0, 2, 20, 9], [10, 10, 40, 30]]
    assert found[[]].boxes.shape == (0, 4) and not found[found.scores > 1]
    assert found.boxes[0, 0] == -5


def test_to_supervision(found, monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", SimpleNamespace(Detections=SimpleNamespace))
    theirs = found.to_supervision()
    assert (theirs.xyxy == found.boxes).all() and (theirs.confidence == found.scores).all()
    assert theirs.class_id.tolist() == [1, 0, 1] and list(theirs.data["class_name"]) == found.names


def test_captions_do_not_cover_one_another():
    def caption_areas(count):
        boxes = np.tile(np.float32([100, 100, 200, 200]), (count, 1))
        found = darkroast.Detections(boxes, np.ones(count), np.arange(count), ["name"] * count)
        pixels = np.asarray(found.draw(np.zeros((300, 300, 3), np.uint8)))
        return [int((pixels == class_colour(i)).all(2).sum()) for i in range(count)]

    (alone,) = caption_areas(1)
    assert min(caption_areas(6)) > 0.9 * (alone - 400)  # only the first box's outline shows


def test_saving_under_another_format_s_name():
    net = darkroast.load(detector(), saved("net.cfg"))
    net.save("net.pt")
    state = net.to_torch().state_dict()
    torch.testing.assert_close(torch.load("net.pt", weights_only=True), dict(state))
    with pytest.raises(darkroast.Error, match="saves as"):
        net.save("net.safetensors")
    with pytest.raises(darkroast.Error, match="would overwrite"):
        darkroast.load(detector(name="net.txt")).save("net.txt")


def test_a_picture_that_git_lfs_did_not_pull_is_named_as_such():
    pointer = write("a.jpg", "version https://git-lfs.github.com/spec/v1\nsize 21644\n")
    with pytest.raises(darkroast.Error, match="a.jpg: is a Git LFS pointer.*\n.*git lfs pull"):
        darkroast.load(detector()).detect(pointer)
