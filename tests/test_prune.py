"""`prune`."""

import os
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, cfg, dataset, picture, randomised, run, saved

import darkroast
from darkroast.darknet.definition import DarknetDefinition
from darkroast.network.network import session_of
from darkroast.projects.derive import applied
from darkroast.shrinking.channels import Strands
from darkroast.shrinking.thinning import Thinning, by_magnitude


def conv(filters, size=1, more="", activation="leaky"):
    return (
        f"conv filters={filters} size={size} pad=1 batch_normalize=1 {more} activation={activation}"
    )


HEAD = "conv filters=14 activation=linear", "yolo classes=2 num=2 anchors=8,8,16,14"
NETS = {
    "shortcuts": [conv(32, 3, "stride=2"), conv(16), conv(32, 3), "shortcut from=-3", conv(24)],
    "depthwise": [
        conv(16, 3, "stride=2"),
        conv(48),
        conv(48, 3, "groups=48"),
        conv(32, 1, "", "mish"),
    ],
    "groups": [
        *(conv(64, 3, "stride=2"), "route layers=-1 groups=2 group_id=1", conv(32, 3), conv(32, 3)),
        *("route layers=-1,-2", conv(32), "route layers=-6,-1", "maxpool size=2 stride=2"),
    ],
    "gates": [
        *(conv(32, 3, "stride=2", "swish"), "avgpool", "conv filters=8 activation=relu"),
        *("conv filters=32 activation=logistic", "scale_channels from=-4", conv(32), "upsample"),
    ],
    "unfading": [
        *(conv(32, 3), "conv filters=32 activation=leaky", "shortcut from=-2"),
        *(conv(32, 1, "", "logistic"), conv(64), conv(64, 3), "shortcut from=-2", conv(64)),
    ],
    "pinned": [
        conv(32, 3),
        conv(32, 3, "groups=4"),
        conv(32),
        conv(16),
        "reorg stride=2",
        conv(32),
    ],
}


def detector(name):
    return cfg(*NETS[name], *HEAD, net="width=32 height=32 channels=3 batch=2")


def pruned(*flags, weights="net.weights"):
    command = "prune", "net.cfg", weights, "--data", "obj.data", "--out", "p", "--json"
    return run(*command, *flags).json


def with_dead_channels(net):
    """Zero the scales and shifts of some of each family that can go. Gives the share left."""
    session, random = session_of(net), np.random.default_rng(0)
    strands = Strands(session.definition, session.graph)
    importance = random.random(strands.count)
    (thinning := Thinning(strands)).thin_to(max(0.7, thinning.least_share()), importance)
    for layer in strands.normalised():
        for key in strands.gates(layer):
            session.weights[key] = session.weights[key] * thinning.kept[strands.of[layer.name]]
    return thinning.flops / thinning.flops_before


@pytest.mark.parametrize("name", NETS)
def test_removing_dead_channels_changes_no_output(name):
    net = randomised(darkroast.load(detector(name)))
    share = with_dead_channels(net)
    net.save("net.weights")
    dataset()
    told = pruned("--flops", share + 1e-9, "--iterations", 0)
    smaller, x = darkroast.load("p/model.cfg", "p/model.weights"), net.prepare("images/0.png")
    assert (
        told["flops"] == sum(layer.flops for layer in smaller.layers) <= 0.7 * told["flops_before"]
    )
    assert_close(*(next(iter(each.forward(x).values())) for each in (smaller, net)), 1e-5)
    assert told["map"] == pytest.approx(told["map_before"])


def stock_detectors():
    root = Path(os.environ.get("DARKROAST_REAL_FILES", "absent"), "definitions/darknet/alexeyab")
    heads = "[yolo]", "[region]", "[Gaussian_yolo]", "[detection]"
    texts = {path: path.read_text() for path in sorted(root.glob("**/*.cfg"))}
    found = [path for path, text in texts.items() if any(head in text for head in heads)]
    found = [path for path in found if "[contrastive]" not in texts[path]]
    return [pytest.param(path, id=path.stem) for path in found]


@pytest.mark.filterwarnings("ignore::darkroast.Notice")
@pytest.mark.parametrize("path", stock_detectors())
def test_dead_channels_of_the_stock_detectors(path):
    if not (os.environ.get("DARKROAST_EVERY_NET") or "tiny" in path.stem):
        pytest.skip("set DARKROAST_EVERY_NET for the large nets")
    text = path.read_text()
    shape = None if "[detection]" in text else (1, 3, 128, 128)
    options = {"input_shape": shape, "engine": "onnxruntime", "optimize": "none"}
    net = darkroast.load(path, seed=0, **options)
    session, share = session_of(net), with_dead_channels(net)
    thinning = Thinning(strands := Strands(session.definition, session.graph))
    thinning.thin_to(share + 1e-9, by_magnitude(strands, session.weights))
    changes = strands.changes(DarknetDefinition(text, str(path), "auto"), thinning.kept)
    smaller = type(session)(
        DarknetDefinition(applied(text, changes), str(path), "auto"),
        type(session.weights)(),
        session.options,
    )
    smaller.weights.update(strands.narrowed(session.weights, thinning.kept))
    x = np.random.default_rng(0).random(net.shapes["input"], np.float32)
    assert thinning.flops < thinning.flops_before or "xnor" in text or not strands.normalised()
    for got, expected in zip(type(net)(smaller).forward(x).values(), net.forward(x).values()):
        assert_close(got, expected, 1e-4)


def test_only_the_counts_change_in_the_cfg():
    saved(detector("depthwise"))
    dataset()
    told = pruned("--flops", 0.5, "--iterations", 30, "--batch", 2)
    before, after = (Path(name).read_text().splitlines() for name in ("net.cfg", "p/model.cfg"))
    changed = [line.split("=") for old, line in zip(before, after, strict=True) if line != old]
    assert {key for key, _ in changed} == {"filters", "groups"}
    assert all(int(count) % 8 == 0 or count == "4" for _, count in changed)
    assert 0.3 < told["flops"] / told["flops_before"] <= 0.5 and told["iterations"] == 30
    scored = run("eval", "p/model.cfg", "p/model.weights", "--data", "p/model.data", "--json")
    assert scored.json["map"] == told["map"]
    assert Path("p/model.names").read_text() == "cat\ndog\n" and Path("p/report.html").exists()
    first = Path("p/model.weights").read_bytes()
    pruned("--flops", 0.5, "--iterations", 30, "--batch", 2)
    assert Path("p/model.weights").read_bytes() == first


def test_a_classifier():
    saved(cfg(conv(32, 3), conv(32), "conv filters=2", "avgpool", "softmax"))
    for seed in range(8):
        picture(f"pets/{['cat', 'dog'][seed % 2]}/{seed}.png", seed=seed)
    flags = "--data", "pets", "--flops", 0.6, "--iterations", 3, "--batch", 2
    assert "top-1" in run("prune", "net.cfg", "net.weights", *flags).out
    assert darkroast.load("pruned/model.cfg", "pruned/model.weights").shapes["4"][1] == 2


@pytest.mark.parametrize(("share", "message"), [(0.001, "raise --flops"), (50, "half is 0.5")])
def test_a_share_that_cannot_be_had_is_refused(share, message):
    command = "prune", detector("pinned"), saved("net.cfg"), "--data", dataset(), "--flops", share
    assert message in run(*command, status=2).err and not Path("pruned").exists()
