"""Datasets as tools export them give the samples that they would in Darknet's layout."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, cfg, dataset, detector, picture, run, saved, write

import darkroast
from darkroast.darknet.data_file import read_data_file
from darkroast.network.network import session_of
from darkroast.projects.reading import read_dataset, splits_of

NAMES = ["nut", "bolt"]
# Each picture is 40x20. A box is its class and its corners.
BOXES = {
    "a": [(0, 4, 2, 24, 12), (1, 10, 5, 30, 20)],
    "b.v2": [(1, 0, 0, 8, 10)],
    "c": [(1, 20, 4, 36, 8)],
    "d": [(0, 2, 2, 6, 6)],
}
SPLITS = {"train": ["a", "b.v2"], "valid": ["c"], "test": ["d"]}
SPLIT, WHOLE = {"train": ["a", "b.v2"], "valid": ["c"]}, {"train": list(BOXES)}


def fractions(stem):
    return [
        (c, (x + u) / 80, (y + v) / 40, (u - x) / 40, (v - y) / 20) for c, x, y, u, v in BOXES[stem]
    ]


def pictures(folder, stems=BOXES, suffix="jpg"):
    return [picture(f"{folder}/{stem}.{suffix}", (40, 20), ord(stem[0])) for stem in stems]


def yolo(folder, stems=BOXES, suffix="txt"):
    for stem in stems:
        write(
            f"{folder}/{stem}.{suffix}",
            "\n".join(" ".join(map(str, row)) for row in fractions(stem)),
        )


def voc_text(stem, size=(40, 20), names=NAMES):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(
        f"<object><name>{names[c]}</name>{box.format(*corners)}</object>"
        for c, *corners in BOXES[stem]
    )
    sides = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>{sides}{objects}</annotation>"


def voc(folder, stems=BOXES, suffix="xml"):
    for stem in stems:
        write(f"{folder}/{stem}.{suffix}", voc_text(stem))


def coco(path, stems=BOXES, prefix="", root=False, spell=int):
    categories = [{"id": i, "name": n, "supercategory": "parts"} for i, n in enumerate(NAMES, 9)]
    images = [
        {"id": i, "file_name": f"{prefix}{stem}.jpg", "width": 40, "height": 20}
        for i, stem in enumerate(stems)
    ]
    annotations = [
        {"image_id": spell(i), "category_id": spell(c + 9), "bbox": [x, y, u - x, v - y]}
        for i, stem in enumerate(stems)
        for c, x, y, u, v in BOXES[stem]
    ]
    categories += [{"id": 0, "name": "parts", "supercategory": "none"}] * root
    return write(
        path, json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


def names_in(path):
    write(path, "\n".join(NAMES))


def darknet():
    pictures("set/obj"), yolo("set/obj"), names_in("set/obj.names")
    for split, stems in SPLIT.items():
        write(f"set/{split}.txt", "".join(f"set/obj/{stem}.jpg\n" for stem in stems))
    return write(
        "set/obj.data", "train=set/train.txt\nvalid=set/valid.txt\nnames=set/obj.names"
    ), SPLIT


def moved_darknet():
    darknet()
    for path in Path("set").glob("*.*"):
        write(path, path.read_text().replace("set/", "C:\\darknet\\data\\"))
    return "set/obj.data", SPLIT


def ultralytics():
    for split, stems in zip(("train", "val", "test"), SPLITS.values()):
        pictures(f"set/images/{split}", stems), yolo(f"set/labels/{split}", stems)
    text = "path: /gone/set # root\ntrain: images/train\nval:\n  - images/val\ntest:\n"
    text += "names:\n  1: bolt\n  0: nut\ndownload: |\n  exit(1)"
    return write("set/parts.yaml", text), SPLIT


def ultralytics_folder():
    return "set", ultralytics()[1]


def roboflow_yolo():
    for split, stems in SPLITS.items():
        pictures(f"set/{split}/images", stems), yolo(f"set/{split}/labels", stems)
    write("set/valid/labels/c.txt", "1 0.5 0.2 0.9 0.3 0.7 0.4")  # an outline
    pictures("train/images")  # another dataset, where the paths seem to lead
    text = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\n"
    return write("set/data.yaml", f"{text}names: {NAMES}\nroboflow:\n  version: 1"), SPLIT


def roboflow_yolo_split():
    roboflow_yolo()
    return "set/valid/images", {"train": ["c"]}


def roboflow_darknet():
    for split, stems in SPLITS.items():
        pictures(f"set/{split}", stems), yolo(f"set/{split}", stems)
        names_in(f"set/{split}/_darknet.labels")
    return "set", SPLIT


def roboflow_voc():
    for split, stems in SPLITS.items():
        pictures(f"set/{split}", stems), voc(f"set/{split}", stems)
    return "set", SPLIT


def roboflow_coco():
    for split, stems in SPLITS.items():
        pictures(f"set/{split}", stems)
        coco(f"set/{split}/_annotations.coco.json", stems, root=True)
    return "set", SPLIT


def coco_archive():
    for split, stems in zip(("train2017", "val2017"), SPLIT.values()):
        pictures(f"set/{split}", stems)
        for kind in "instances", "person_keypoints":
            coco(f"set/annotations/{kind}_{split}.json", stems, spell=str)
    return "set", SPLIT


def cvat_yolo():
    for subset, stems in zip(("Train", "Validation"), SPLIT.values()):
        paths = pictures(f"set/obj_{subset}_data", stems, "PNG")
        yolo(f"set/obj_{subset}_data", stems)
        write(f"set/{subset}.txt", "\n".join(paths).replace("set/", "data/"))
    names_in("set/obj.names"), write("data/obj.names", "another\nproject")
    text = "classes = 2\nTrain = data/Train.txt\nValidation = data/Validation.txt\n"
    text += "names = data/obj.names"
    write("set/obj.data", text)
    return "set", SPLIT


def cvat_voc():
    (
        pictures("set/JPEGImages", suffix="png"),
        voc("set/Annotations"),
        pictures("set/SegmentationClass"),
    )
    write("set/ImageSets/Main/default.txt", "\n".join(BOXES))
    write(
        "set/labelmap.txt",
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\nnut:1,2,3::\nbolt:4,5,6::",
    )
    return "set", WHOLE


def cvat_coco():
    pictures("set/images/default"), coco("set/annotations/instances_default.json")
    return "set", WHOLE


def cvat_xml():
    images, box = "", '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    for subset, stems in zip(("Train", "Validation", "Test"), SPLITS.values()):
        pictures(f"set/images/{subset}", stems)
        for stem in stems:
            shapes = "".join(box.format(NAMES[c], *corners) for c, *corners in BOXES[stem])
            if stem == "c":
                shapes = '<box label="bolt" xtl="26" ytl="-2" xbr="30" ybr="14" rotation="90"/>'
            images += f'<image name="{stem}.jpg" subset="{subset}" width="40" height="20">'
            images += f"{shapes}</image>"
    labels = "".join(f"<label><name>{name}</name></label>" for name in NAMES)
    meta = f"<version>1.1</version><meta><project><labels>{labels}</labels></project></meta>"
    write("set/annotations.xml", f"<annotations>{meta}{images}</annotations>")
    return "set", SPLIT


def label_studio_yolo():
    pictures("set/images"), yolo("set/labels"), names_in("set/classes.txt")
    write("set/notes.json", json.dumps({"categories": [{"id": 0, "name": "nut"}], "info": {}}))
    return "set", WHOLE


def label_studio_coco():
    pictures("set/images"), coco("set/result.json", prefix="../../label-studio/media/upload/1/")
    return "set", WHOLE


def label_studio_json(is_minimal=False):
    pictures("set/images")
    tasks, size = [], {"original_width": 40, "original_height": 20}
    for stem in BOXES:
        data = {"image": f"/data/upload/3/0a1b2c3d-{stem}.jpg"}
        values = [
            {"x": x * 2.5, "y": y * 5, "width": (u - x) * 2.5, "height": (v - y) * 5}
            | {"rotation": 0, "rectanglelabels": [NAMES[c]]}
            for c, x, y, u, v in BOXES[stem]
        ]
        done = [{"result": [size | {"value": value} for value in values]}, {"was_cancelled": True}]
        minimal = data | {"label": [value | size for value in values]}
        tasks.append(minimal if is_minimal else {"data": data, "annotations": done})
    write("set/project-3.json", json.dumps(tasks))
    return "set", WHOLE


def label_studio_json_min():
    return label_studio_json(is_minimal=True)


def labelimg_yolo():
    """Each folder has its own list, in its own order."""
    pictures("set/1", ["a", "b.v2"]), yolo("set/1", ["a", "b.v2"]), names_in("set/1/classes.txt")
    pictures("set/2", "cd"), write("set/2/classes.txt", "bolt\nnut")
    for stem in "cd":
        ((label, *box),) = fractions(stem)
        write(f"set/2/{stem}.txt", " ".join(map(str, [1 - label, *box])))
    return "set", WHOLE


def labelimg_createml():
    pictures("set")
    for stem, boxes in BOXES.items():
        annotations = [
            {
                "label": NAMES[c],
                "coordinates": {
                    "x": (x + u) / 2,
                    "y": (y + v) / 2,
                    "width": u - x,
                    "height": v - y,
                },
            }
            for c, x, y, u, v in boxes
        ]
        write(
            f"set/{stem}.json", json.dumps([{"image": f"{stem}.jpg", "annotations": annotations}])
        )
    return "set", WHOLE


def vocdevkit():
    for year, lists in (
        (2007, {"train": ["a"], "val": "c", "test": "d"}),
        (2012, {"train": ["b.v2"]}),
    ):
        home = f"set/VOCdevkit/VOC{year}"
        for name, stems in lists.items():
            pictures(f"{home}/JPEGImages", stems), voc(f"{home}/Annotations", stems)
            write(f"{home}/ImageSets/Main/{name}.txt", "\n".join(stems))
        write(f"{home}/ImageSets/Main/nut_train.txt", "a  1")
    return "set", SPLIT


def converted_voc():
    """The numbers are those of the text files, and only the XML has names."""
    pictures("set/JPEGImages"), voc("set/Annotations"), yolo("set/labels")
    return "set", WHOLE


def capital_letters():
    pictures("set/wrapped/Images", suffix="JPG"), yolo("set/wrapped/LABELS", suffix="TXT")
    names_in("set/wrapped/Classes.txt")
    return "set", WHOLE


def images_and_annotations():
    pictures("set/images/Training", SPLIT["train"]), pictures("set/images/Test", "c")
    voc("set/ANNOTATIONS", suffix="XML")
    return "set", SPLIT


def labels_below_the_source():
    pictures("set/day/1"), yolo("set/labels/day/1"), names_in("set/obj.names")
    return "set", WHOLE


def read(path, names=None, classes=2, splits=None):
    session = names and session_of(darkroast.load(detector(classes), names=names))
    data = read_data_file(path)
    return read_dataset(data, session, splits or splits_of(data), open_pictures=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "export",
    [
        *(darknet, moved_darknet, ultralytics, ultralytics_folder, vocdevkit, coco_archive),
        *(roboflow_yolo, roboflow_yolo_split, roboflow_darknet, roboflow_voc, roboflow_coco),
        *(cvat_yolo, cvat_voc, cvat_coco, cvat_xml, labelimg_yolo, labelimg_createml),
        *(label_studio_yolo, label_studio_coco, label_studio_json, label_studio_json_min),
        *(converted_voc, capital_letters, images_and_annotations, labels_below_the_source),
    ],
)
def test_each_layout_gives_the_same_samples(export):
    path, splits = export()
    has_no_list = (roboflow_voc, vocdevkit, labelimg_createml, images_and_annotations)
    is_sorted = export in (*has_no_list, label_studio_json, label_studio_json_min)
    for model in None, ["washer", "Bolt", "nut"]:
        found = read(path, model, 3)
        assert found.names == (model or (sorted(NAMES) if is_sorted else NAMES))
        assert not found.findings
        assert {s: [Path(x.picture).stem for x in own] for s, own in found.splits.items()} == splits
        numbers = [[name.lower() for name in found.names].index(name) for name in NAMES]
        for sample in (sample for own in found.splits.values() for sample in own):
            rows = [(*box, numbers[c], 0) for c, *box in fractions(Path(sample.picture).stem)]
            assert_close(sample.boxes, rows, 1e-6)


def test_every_command_takes_an_export_and_says_what_it_found():
    roboflow_voc()
    net, line = detector(), "found a folder for each split: "
    for command in ["check", net], ["anchors", "--count", 2], ["new", net]:
        assert f"{line}2 training " in run(*command, "--data", "set").err
    assert line in run("train", net, "--data", "set", "--test-interval", 0).err
    # The validation pictures hold one class, which keeps the number that it has in training.
    write("set/valid/c.xml", voc_text("d"))
    scored = run(
        "eval", net, "backup/net_final.weights", "--data", "set", "--json", "--engine", "torch"
    )
    assert f"{line}1 validation pictures with Pascal VOC labels" in scored.err
    assert [(row["name"], row["truths"]) for row in scored.json["classes"]] == [
        ("bolt", 0),
        ("nut", 1),
    ]


def test_a_class_that_the_model_lacks_is_refused_by_name():
    with pytest.raises(darkroast.Error, match="a.txt:2: 'bolt' is not among the model's names"):
        read(darknet()[0], ["screw", "nut"]).findings.report()


def test_names_in_another_language_go_by_position_with_a_warning():
    with pytest.warns(darkroast.Notice, match="'nut' is 'Mutter'"):
        assert read(darknet()[0], ["Mutter", "Bolzen"]).class_counts("train").tolist() == [1, 2]


def test_darknets_coco_names_match_cocos_own():
    darknet(), write("set/obj.names", "motorcycle\nPotted cafe\u0301")
    found = read("set", ["pottedcaf\xe9", "motorbike"])
    assert found.class_counts("train").tolist() == [2, 1]


def test_a_network_that_has_room_for_the_root_category_keeps_its_numbers():
    roboflow_coco()
    counted = run("check", detector(3), "set", "--json").json["classes"]
    assert [(row["name"], row["train"]) for row in counted] == [
        ("parts", 0),
        ("nut", 1),
        ("bolt", 2),
    ]


def test_yaml_names_stay_text_and_keypoints_are_left_out():
    pictures("set/images", "a"), write("set/labels/a.txt", "2 .5 .5 .2 .2 0 0 1 1")
    found = read(write("set/data.yaml", "train: images\nnames: [no, 007, on]\nkpt_shape: [2, 2]"))
    assert found.names == ["no", "007", "on"]
    assert_close(found.splits["train"][0].boxes, [[0.5, 0.5, 0.2, 0.2, 2, 0]], 1e-6)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("set/data.yaml", "train: [images\nnames: [a]", "data.yaml:2: is not YAML"),
        ("set/data.yaml", "train: images\nnc: 3\nnames: [a]", "nc: 3, but 1 names"),
        ("set/data.yaml", "train: images\nnames: {0: a, 2: b}", "numbered from 0 to 1"),
        ("set/data.yaml", "train: gone\nnames: [a]", "gone: no such file"),
        ("set/labels/a.txt", "0 .5 .5 .1 .1 1 .5 .5 .1 .1 0 .2 .2 .1 .1", "malformed labels"),
        ("set/labels/a.txt", "2 .5 .5 .1 .1", "a.txt:1: class 2, but there are 2 classes"),
        ("set/images/a.txt", "0 .5 .5 .1 .1", "two different label files"),
        (
            "set/annotations.xml",
            "<annotations><version/><track/><version></version></annotations>",
            "tracks",
        ),
    ],
)
def test_faults_are_named(name, text, said):
    label_studio_yolo(), write(name, text)
    outcome = run("check", "set", status=2 if name.endswith(("yaml", "xml")) else 1)
    assert said in outcome.out + outcome.err


def test_a_missing_list_is_traced_to_its_line():
    darknet(), Path("set/valid.txt").unlink()
    assert "obj.data:2: set/valid.txt: no such file" in run("check", "set/obj.data", status=2).err


def test_an_empty_list_of_names_is_refused():
    darknet(), write("set/obj.names", "")
    assert "obj.names: 0 names for 2 classes" in run("check", detector(), "set", status=1).out


def test_roboflow_lists_a_split_that_it_left_empty():
    roboflow_yolo(), shutil.rmtree("set/valid")
    with pytest.warns(darkroast.Notice, match="validation split"):
        assert "2 training and 1 test pictures" in read("set").summary


def test_the_sheet_never_replaces_a_picture():
    picture("set/labels.jpg"), write("set/labels.txt", "")
    assert "would overwrite" in run("check", "set", "--out", "set", status=2).err


def test_coco_faults_are_named():
    label_studio_coco()
    content = json.loads(Path("set/result.json").read_text())
    content["annotations"][0]["image_id"], content["images"][1]["width"] = 77, 20
    write("set/result.json", json.dumps(content))
    said = run("check", "set", status=1).out
    assert "image_id 77" in said and "is 40x20, but its labels say 20x20" in said
    coco("set/older.json")
    assert "older.json, result.json" in run("check", "set", status=2).err


def test_voc_in_the_encoding_that_it_declares():
    pictures("set", "d")
    text = '<?xml version="1.0" encoding="GBK"?>' + voc_text("d", (0, 0), ["螺母"])
    write("set/d.xml", text.encode("gbk"))
    found = read("set")
    assert found.names == ["螺母"]
    assert_close(found.splits["train"][0].boxes[0, :4], fractions("d")[0][1:], 1e-6)


@pytest.mark.parametrize(
    ("folder", "winner"), [("images", 0), ("JPEGImages", 1), ("images/val2017", 1)]
)
def test_the_label_file_that_darknet_reads_wins(folder, winner):
    pictures(f"set/{folder}", "a")
    for label, home in enumerate([folder, "/".join(["labels", *folder.split("/")[1:]])]):
        write(f"set/{home}/a.txt", f"{label} .5 .5 .2 .2")
    assert read(write("list.txt", f"set/{folder}/a.jpg")).splits["train"][0].boxes[0, 4] == winner


def test_the_data_files_difficult_boxes():
    darknet(), write("set/obj/difficult_c.txt", "0 .5 .5 .2 .2")
    write("hard.txt", "set/obj/difficult_c.jpg")
    write("set/obj.data", Path("set/obj.data").read_text() + "\ndifficult=hard.txt")
    assert read("set/obj.data").splits["valid"][0].boxes[:, 4:].tolist() == [[1, 0], [0, 1]]


def classifier(classes):
    return cfg(f"conv filters={classes} activation=linear", "avgpool", "softmax")


@pytest.mark.parametrize("homes", [["set"], ["set/train", "set/val"]])
def test_a_folder_for_each_class(homes):
    for home in homes:
        for index, name in enumerate(["bus", "train", "tram"]):
            picture(f"{home}/{name}/more/tram_stop.png", seed=[len(home), index])
    found = read("set")
    assert not found.is_detection and found.names == ["bus", "train", "tram"]
    assert [[s.label for s in own] for own in found.splits.values()] == [[0, 1, 2]] * len(homes)
    session = session_of(darkroast.load(classifier(4), names=["Tram", "car", "bus", "train"]))
    matched = read_dataset(read_data_file("set"), session, ["valid"], open_pictures=False)
    assert [sample.label for sample in matched.splits["valid"]] == [2, 3, 0]


@pytest.mark.parametrize(
    ("path", "label"),
    [
        ("bus_or_tram/pictures/bus1.png", "bus"),
        ("train/tram1.png", "tram"),
        ("bus/tram_stop.png", "bus"),
        ("tram/x/busy.png", "tram"),
        ("train/0.png", "train"),
        ("x/minibus.png", "bus"),
    ],
)
def test_the_class_in_a_path(path, label):
    write("all.txt", picture(path)), write("labels.txt", "bus\ntram\ntrain")
    found = read(write("net.data", "train=all.txt\nlabels=labels.txt"))
    assert found.names[found.splits["train"][0].label] == label


def test_check_accepts_weights_that_were_trained_long_for_other_classes():
    content = Path(saved(detector(classes=5, name="stock.cfg"))).read_bytes()
    write("net.weights", content[:12] + np.int64(10**7).tobytes() + content[20:])
    assert "0 problems" in run("check", detector(), dataset(), "--weights", "net.weights").out


def test_keys_that_training_gives_no_meaning_are_named():
    net = detector(net="angle=10 aspect=1 cutmix=1 steps=1 scales=.1 b1=.8")
    with pytest.warns(darkroast.Notice) as caught:
        darkroast.Solver(net, data=dataset())
    named = {str(notice.message).split()[1] for notice in caught}
    assert named == {"angle", "cutmix", "steps", "scales", "b1"}
