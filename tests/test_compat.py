"""The stand-ins for cv2.dnn, pycaffe and the two programs."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import (
    REFERENCE,
    Case,
    assert_close,
    cases,
    cfg,
    dataset,
    detector,
    noise,
    picture,
    prototxt,
    run,
    saved,
    under,
    write,
)

import darkroast
from darkroast.caffe.databases import Database
from darkroast.compat import caffe, dnn, patch_opencv
from darkroast.compat.caffe.proto import caffe_pb2

pytestmark = pytest.mark.filterwarnings("ignore:.*start fresh")


def test_dnn_rows_are_darknets_boxes():
    recorded = Case(REFERENCE / "darknet/detect_yolo").open()
    net = dnn.readNetFromDarknet(np.fromfile("net.cfg", np.uint8), Path("net.weights").read_bytes())
    net.setInput(recorded["input"])
    names = [net.getLayerNames()[number - 1] for number in net.getUnconnectedOutLayers()]
    assert names == list(net.getUnconnectedOutLayersNames()) and all(
        re.fullmatch(r"yolo_\d+", name) for name in names
    )
    rows = np.concatenate(net.forward(names))
    assert_close(rows[rows[:, 4] > 0.25, :5], recorded["boxes_resize"][:, :5], 2e-5)
    assert net.getPerfProfile()[0] > 0


def test_dnn_names_and_blobs():
    net = dnn.readNet(saved(detector()), "net.cfg")
    assert net.getLayerNames() == (
        "conv_0",
        "bn_0",
        "leaky_1",
        "conv_1",
        "bn_1",
        "leaky_2",
        "conv_2",
        "permute_3",
        "yolo_3",
    )
    assert [blob.shape for blob in net.getLayer(net.getLayerId("conv_2")).blobs] == [
        (14, 8, 1, 1),
        (1, 14),
    ]
    net = dnn.readNetFromCaffe(prototxt(("Scale", "")))
    net.setInput(x := noise(1, 3, 6, 5))
    with pytest.raises(darkroast.Error, match="no weights for l0"):
        net.forward()
    net.getLayer("l0").blobs = [np.full((1, 3), 2, np.float32)]
    assert_close(net.forward(), 2 * x, 0)


def test_dnn_pads_ssd_rows_as_opencv_does():
    recorded = Case(REFERENCE / "caffe/fork_detection_output").open()
    net = dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
    for name, array in under(recorded, "input/").items():
        net.setInput(array, name)
    rows, expected = net.forward("centre"), recorded["blob/centre"][0, 0]
    assert rows.shape == (1, 1, 100, 7) and not rows[0, 0, len(expected) :].any()
    assert_close(
        rows[0, 0, : len(expected)], expected[np.lexsort((-expected[:, 2], expected[:, 0]))], 1e-5
    )


def test_detection_model():
    model = dnn.DetectionModel(saved(detector()), "net.cfg")
    model.setInputParams(1 / 255, (32, 32), swapRB=True)
    frame = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    classes, scores, boxes = model.detect(frame, 0.1, 0.4)
    best = darkroast.load("net.cfg", "net.weights").detect(frame[..., ::-1], 0.1)
    assert classes[scores.argmax()] == best.classes[0] and abs(scores.max() - best.scores[0]) < 1e-5
    assert (
        boxes.dtype == np.int32 and boxes.min() >= 0 and (boxes[:, :2] + boxes[:, 2:]).max() <= 32
    )


def test_patch_opencv_leaves_other_formats_to_opencv(monkeypatch):
    theirs = SimpleNamespace(
        readNet=lambda path: f"opencv read {path}", DetectionModel=str, ClassificationModel=str
    )
    monkeypatch.setitem(sys.modules, "cv2", cv2 := SimpleNamespace(dnn=theirs))
    patch_opencv()
    assert cv2.dnn.readNet("a.onnx") == "opencv read a.onnx"
    assert isinstance(
        cv2.dnn_DetectionModel(cv2.dnn.readNet(detector(), saved("net.cfg"))), dnn.DetectionModel
    )


def test_what_is_unsupported_names_the_nearest_thing():
    for owner, name, hint in (
        (caffe, "NetSpec", "NetParameter"),
        (caffe.io, "load_images", "load_image"),
        (dnn, "readNetFromTorch", "readNet"),
    ):
        assert not hasattr(owner, name)
        with pytest.raises(darkroast.Error, match=f"(?s)not supported.*{hint}"):
            getattr(owner, name)
    assert "did you mean -thresh" in run("darknet", "detect", "a", "b", "-tresh", 1, status=2).err
    assert "is not supported" in run("darknet", "detector", "recall", status=2).err


def open_net(case):
    meta = case.meta
    return caffe.Net(
        "net.prototxt",
        getattr(caffe, meta["phase"]),
        meta.get("level", 0),
        meta.get("stages"),
        meta.get("weights", "net.caffemodel"),
    )


@pytest.mark.parametrize("case", cases("caffe", "backward"))
def test_pycaffe_on_recorded_cases(case):
    recorded, net = case.open(), open_net(case)
    assert (net._layer_names, list(net.blobs)) == (
        case.meta["layer_names"],
        case.meta["blob_names"],
    )
    for name, array in under(recorded, "input/").items():
        net.blobs[name].reshape(*array.shape)
    net.forward(**under(recorded, "input/"))
    net.backward(**under(recorded, "seed/"))
    for field, prefix in ("data", "blob/"), ("diff", "diff/"):
        for name, expected in under(recorded, prefix).items():
            if field == "data" or name not in net.outputs:
                assert_close(getattr(net.blobs[name], field), expected, 1e-5, prefix + name)
    for key, expected in under(recorded, "grad/").items():
        layer, _, position = key.rpartition("/")
        assert_close(net.params[layer][int(position)].diff, expected, 1e-5, key)


def test_memory_data():
    case = Case(REFERENCE / "caffe/data_memory")
    recorded, net = case.open(), open_net(case)
    net.set_input_arrays(recorded["input/data"], recorded["input/label"])
    for index in range(case.meta["batches"]):
        for name, array in net.forward().items():
            assert_close(array, recorded[f"batch/{index}/{name}"], 0)


def test_surgery_and_partial_passes():
    net = caffe.Net(
        prototxt(("Scale", ""), ("TanH", ""), ("Power", "power_param { scale: 3 }")), caffe.TEST
    )
    held, x = net.params["l0"][0].data, noise(2, 3, 6, 5)
    net.forward(data=x)
    held[...] = 2
    assert_close(net.forward(end="l1")["l1"], np.tanh(2 * x), 1e-6)
    net.blobs["l1"].diff[...] = 1
    assert_close(net.backward(start="l1")["data"], 2 / np.cosh(2 * x) ** 2, 1e-5)
    net.blobs["l1"].data[...] = 5
    assert_close(net.forward(start="l2")["l2"], np.full(x.shape, 15), 0)
    assert_close(
        net.forward_all(data=np.concatenate([x, x[:1]]))["l2"][2], 3 * np.tanh(2 * x[0]), 1e-6
    )
    net.save("cut.caffemodel")
    assert caffe_pb2.NetParameter.FromString(Path("cut.caffemodel").read_bytes()).layer[1].blobs[
        0
    ].data == [2, 2, 2]
    twin = caffe.Net("net.prototxt", caffe.TEST)
    twin.share_with(net)
    assert_close(twin.forward(data=x)["l2"], 3 * np.tanh(2 * x), 1e-6)


def test_backward_uses_the_dropout_of_forward():
    net = caffe.Net(prototxt(("Dropout", "")), caffe.TRAIN)
    y = net.forward(data=np.ones((2, 3, 6, 5)))["l0"]
    assert set(y.ravel()) == {0, 2}
    assert_close(net.backward(l0=np.ones_like(y))["data"], y, 0)


def test_stepping_a_solver():
    recorded = Case(REFERENCE / "caffe/solver_adam").open()
    solver = caffe.get_solver("solver.prototxt")
    solver.net.copy_from("net.caffemodel")
    held = solver.test_nets[0].params["conv"][0].data
    for step in range(2):
        solver.step(1)
        assert_close(solver.net.blobs["loss"].data, recorded["loss"][step], 1e-5)
        assert_close(held, recorded[f"param/{solver.iter}/conv/0"], 1e-5)
    assert_close(solver.net.params["conv"][0].diff, recorded["param/1/conv/0"] - held, 1e-5)


def test_transformer_and_classifier():
    saved(
        prototxt(("Pooling", "pooling_param { pool: AVE global_pooling: true }"), ("Flatten", "")),
        "net.caffemodel",
    )
    image = np.ones((9, 9, 3), np.float32) * [0.1, 0.2, 0.3]
    net = caffe.Classifier(
        "net.prototxt", "net.caffemodel", (8, 8), np.array([1, 2, 3]), 2, 100, (2, 1, 0)
    )
    assert_close(net.predict([image]), [[58, 36, 14]], 1e-5)
    assert_close(
        net.transformer.deprocess("data", net.transformer.preprocess("data", image)),
        image[:6, :5],
        1e-6,
    )


def log_lines(text):
    """The lines that say something of the run, without their times."""
    pattern = (
        r"\] +((?:Iteration|T\w+ net output|Batch|Loss:|accuracy =|loss "
        r"=|Multi|Gradient|Snapshotting|Solving|Learning|Optim).*)"
    )
    return [re.sub(r"\(.* iters\)", "", line) for line in re.findall(pattern, text)]


@pytest.mark.parametrize("log", ["train.log", "test.log"])
def test_caffes_log(log):
    case = Case(REFERENCE / "caffe/solver_lmdb_log")
    case.open()
    printed = run(*case.meta["logs"][log].split()).err
    ours, theirs = log_lines(printed), log_lines(Path(log).read_text())
    number = r"\d[\d.]*(?:e-\d+)?"
    assert [re.sub(number, "#", line) for line in ours] == [
        re.sub(number, "#", line) for line in theirs
    ]
    assert_close(
        *(np.array(re.findall(number, " ".join(lines)), float) for lines in (ours, theirs)), 1e-5
    )
    assert all(
        re.match(r"I\d{4} [\d:.]{15} +\d+ \w+\.cpp:\d+\] ", line) for line in printed.splitlines()
    )


def test_caffe_time():
    Case(REFERENCE / "caffe/solver_lmdb_log").open()
    assert re.search(
        r"conv\tbackward: [\d.]+ ms",
        run("caffe", "time", "--model=net.prototxt", "-iterations", 2).err,
    )


@pytest.mark.parametrize("flags", [(), ("-backend", "leveldb"), ("--encoded=true",)])
def test_databases_and_means(flags):
    images = (
        np.array(
            [caffe.io.load_image(picture(f"in/{index}.png", seed=index)) for index in range(3)]
        )
        * 255
    )
    run(
        "caffe",
        "convert_imageset",
        *flags,
        "in/",
        write("list", "0.png 5\n1.png 6\n2.png 7\n"),
        "db",
    )
    run("caffe", "compute_image_mean", "db", "mean.binaryproto")
    layer = (
        'layer { type: "Data" top: ["x", "y"] transform_param { mean_file: "mean.binaryproto" } '
        'data_param { source: "db" batch_size: 3 } }'
    )
    net = darkroast.load(write("net.prototxt", layer))
    batch = net.forward()
    assert_close(batch["x"], (images - images.mean(0))[..., ::-1].transpose(0, 3, 1, 2), 1e-4)
    assert batch["y"].tolist() == [5, 6, 7]


def test_a_database_is_still_read_after_a_chdir(monkeypatch):
    picture("in/0.png")
    run("caffe", "convert_imageset", "in/", write("list", "0.png 5\n"), "db")
    database = Database("db")
    monkeypatch.chdir("in")
    assert len(list(database)) == 1


def test_detector_test():
    files = dataset(), detector(), saved("net.cfg")
    found = darkroast.load(*files[1:]).detect("images/0.png", 0.3)
    flags = "-thresh", 0.3, "-ext_output", "-dont_show", "-out", "result.json", "-save_labels"
    printed = run("darknet", "detector", "test", *files, *flags, stdin="images/0.png\n").out
    lefts = [
        int(left) for left in re.findall(r"(?:cat|dog): \d+%\t\(left_x: +(-?\d+)   top_y:", printed)
    ]
    assert (
        "images/0.png: Predicted in" in printed
        and len(lefts) == len(found) > 0
        and lefts == sorted(lefts)
    )
    (frame,) = json.loads(Path("result.json").read_text())
    assert_close([entry["confidence"] for entry in frame["objects"]], found.scores, 1e-5)
    assert len(Path("images/0.txt").read_text().splitlines()) == len(np.unique(found.boxes, axis=0))
    assert Path("predictions.jpg").exists()


def test_detector_train_valid_and_anchors():
    printed = run("darknet", "detector", "train", dataset(), detector(), "-map", "-dont_show").out
    assert re.search(
        r"^ 4: [\d.]+, [\d.]+ avg loss, 0.001000 rate, [\d.]+ seconds, 8 images",
        printed,
        re.MULTILINE,
    )
    assert (
        "mean average precision (mAP@0.50)" in printed and Path("backup/net_best.weights").exists()
    )
    run("darknet", "detector", "valid", "obj.data", "net.cfg", "backup/net_final.weights")
    assert re.match(r"4 0\.\d{6}( [\d.]+){4}\n", Path("results/comp4_det_test_dog.txt").read_text())
    run(
        "darknet",
        "detector",
        "calc_anchors",
        "obj.data",
        "-num_of_clusters",
        1,
        "-width",
        400,
        "-height",
        400,
    )
    assert (Path("anchors.txt").read_text(), Path("counters_per_class.txt").read_text()) == (
        "100,130",
        "counters_per_class = 2, 6",
    )


def test_classifier_verbs():
    write("labels", "cat\ndog\n")
    write(
        "list",
        "\n".join(
            picture(f"{name}/{index}.png", seed=index)
            for index, name in enumerate(["cat", "dog", "dog"])
        ),
    )
    data = write(
        "c.data",
        "classes=2\ntrain=list\nvalid=list\ntop=2\nlabels=labels",
    )
    run(
        "darknet",
        "classifier",
        "train",
        data,
        cfg("connected output=2", "softmax", net="width=8 height=8 channels=3 max_batches=2"),
    )
    files = data, "net.cfg", "backup/net_final.weights"
    assert re.search(
        r"\n(cat|dog): 0\.\d{6}\n(cat|dog): 0\.\d{6}",
        run("darknet", "classifier", "predict", *files, "cat/0.png").out,
    )
    assert re.search(
        r"2: top 1: [\d.]+, top 2: 1.000000\n$", run("darknet", "classifier", "valid", *files).out
    )


def test_resize_image_blurs_and_mirrors_as_pycaffe_does():
    expected = [
        [1.9562, 1.50504, 1.32428, 2.00026, 1.60482, 2.06652, 2.6864],
        [1.82866, 2.33403, 2.85472, 2.89302, 1.85989, 1.68391, 1.92118],
    ]
    resized = caffe.io.resize_image((np.arange(20.0) ** 2 % 7).reshape(4, 5, 1), (2, 7))
    assert_close(resized[..., 0], expected, 1e-5)
