"""Our kernels give what ONNX Runtime gives for the plain graph, at every awkward size."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from native_runs import native_runs
from support import assert_close, cfg, needs_native, noise, prototxt, randomised, saved

import darkroast
from darkroast.engines.native import jit, resizing, runner, winograd
from darkroast.engines.native.transforms import Form
from darkroast.images import fitting
from darkroast.network.network import session_of

pytestmark = needs_native


@pytest.fixture(params=[8, 16], ids=["avx2", "avx512"])
def lanes(request, monkeypatch):
    """LLVM splits vectors that are wider than this CPU's, so both widths run anywhere."""
    monkeypatch.setattr(jit.compiler(), "lanes", request.param)


def check(definition, shape, tolerance=2e-5, outputs=None, threads=3):
    ours, plain = (
        randomised(darkroast.load(definition, input_shape=shape, **options))
        for options in (
            {"engine": "native", "threads": threads},
            {"engine": "onnxruntime", "optimize": "none"},
        )
    )
    for seed in 1, 2:  # the second run finds the first one's values in memory
        x = noise(*shape, seed=seed)
        expected = plain.forward(x, outputs)
        with native_runs() as runs:
            results = ours.forward(x, outputs)
        assert runs.called
        for name, y in results.items():
            assert_close(y, expected[name], tolerance, name)
    return ours


def convolution(options):
    return "Convolution", f"convolution_param {{ {options} }}"


@pytest.mark.parametrize(
    "shape, options",
    [
        ((1, 3, 37, 41), "num_output: 8 kernel_size: 3 stride: 2 pad: 1"),
        ((2, 1, 9, 8), "num_output: 20 kernel_size: [5, 2] pad: [3, 0] dilation: [1, 3]"),
        ((1, 64, 30, 31), "num_output: 255 kernel_size: 1"),
        ((3, 7, 1, 1), "num_output: 33 kernel_size: 1"),
        ((1, 8, 5, 1), "num_output: 16 kernel_size: 1 bias_term: false"),
        ((1, 12, 6, 7), "num_output: 16 kernel_size: 1 stride: 2 pad: 2"),
        ((2, 128, 15, 14), "num_output: 96 kernel_size: 3 stride: [2, 1] pad: 1"),
        ((1, 32, 9, 9), "num_output: 64 kernel_size: 3 pad: 2 dilation: 2 group: 2"),
        ((1, 48, 9, 9), "num_output: 48 kernel_size: 3 pad: 1 group: 12"),
        ((1, 6, 9, 9), "num_output: 18 kernel_size: 3 group: 6"),
        ((2, 20, 11, 23), "num_output: 20 kernel_size: 3 pad: 1 group: 20"),
        ((1, 8, 12, 27), "num_output: 8 kernel_size: 5 stride: 2 pad: 2 group: 8"),
        ((1, 5, 4, 3), "num_output: 5 kernel_size: 3 pad: 3 dilation: 2 group: 5"),
        ((1, 5, 9, 9), "num_output: 5 kernel_size: 9 pad: 1 group: 5"),
    ],
)
def test_convolutions(lanes, shape, options):
    check(prototxt(convolution(options), shape=shape), shape)


@pytest.mark.parametrize(
    "form, shape, outputs, pad",
    [
        (Form(2, 5), (1, 16, 9, 6), 16, 0),
        (Form(4, 5), (1, 24, 14, 15), 40, 2),
        (Form(2, 3), (1, 32, 7, 7), 48, 1),
        (Form(3, 3), (2, 21, 8, 13), 10, 0),
        (Form(4, 3), (1, 32, 1, 1), 16, 1),
        (Form(4, 3), (1, 48, 35, 34), 80, 2),
        (Form(4, 3), (2, 21, 41, 42), 35, 1),
    ],
)
def test_winograd(lanes, monkeypatch, form, shape, outputs, pad):
    asked = []
    monkeypatch.setattr(winograd, "choose", lambda *_: asked.append(form) or form)
    layer = convolution(f"num_output: {outputs} kernel_size: {form.r} pad: {pad}")
    check(prototxt(layer, shape=shape), shape)
    assert asked


@pytest.mark.parametrize(
    "options",
    [
        "pool: MAX kernel_size: 3 stride: 2",
        "pool: MAX kernel_size: 5 pad: 2",
        "pool: MAX global_pooling: true",
        "pool: AVE kernel_size: 3 stride: 1 pad: 1",
        "pool: AVE kernel_size: 3 stride: 2",
        "pool: AVE global_pooling: true",
    ],
)
def test_pools(lanes, options):
    layers = (
        convolution("num_output: 20 kernel_size: 1"),
        ("Pooling", f"pooling_param {{ {options} }}"),
    )
    check(prototxt(*layers), (2, 3, 12, 9))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("first, second", [(32, 16), (16, 6), (6, 16)])
def test_joins_and_slices(lanes, batch, first, second):
    sections = (
        f"conv filters={first} activation=leaky",
        f"conv filters={second} activation=leaky",
        "route layers=0,1,0",
        "route layers=-1 groups=2 group_id=1",
        "route layers=1,3,2",
        "maxpool size=2 stride=2",
        "upsample",
        "shortcut from=4 activation=leaky",
        "avgpool",
        "scale_channels from=-2",
        "route layers=-1,0",
    )
    check(cfg(*sections), (batch, 3, 8, 6), outputs=["1", "3", "10"])


def test_dense_layers_read_a_whole_map(lanes):
    layers = (
        convolution("num_output: 10 kernel_size: 3"),
        ("InnerProduct", "inner_product_param { num_output: 37 }"),
        ("PReLU", ""),
        ("InnerProduct", "inner_product_param { num_output: 5 transpose: true }"),
        ("BatchNorm", ""),
        ("Softmax", ""),
    )
    check(prototxt(*layers), (2, 3, 6, 5))


@pytest.mark.parametrize("activation", ["mish", "logistic", "tanh", "swish", "relu6", "gelu"])
def test_activations_hold_over_the_whole_range(activation):
    definition = cfg(f"conv filters=1 activation={activation}", net="width=8 height=8 channels=1")
    sizes = np.concatenate([np.linspace(0, 30, 3001), np.logspace(-8, 6, 200)])
    x = np.concatenate([-sizes, sizes, [np.nan]]).reshape(1, 1, 1, -1)
    results = []
    for engine in "native", "torch":
        net = darkroast.load(definition, engine=engine)
        net.params["0"] = [np.zeros(1), np.ones((1, 1, 1, 1))]
        results.append(net.forward(x)["0"].ravel())
    assert_close(results[0][:-1], results[1][:-1], 5e-7)
    assert np.isnan(results[0][-1])


def test_one_maps_infinities_do_not_leak_into_its_neighbour(monkeypatch):
    monkeypatch.setattr(winograd, "choose", lambda *_: Form(4, 3))
    sections = (
        "conv filters=10 activation=linear",
        "route layers=0 groups=2",
        "conv size=3 filters=4",
    )
    net = randomised(darkroast.load(cfg(*sections), engine="native"))
    expected = net.forward(noise(1, 3, 8, 8))["2"]
    net.params["0"][0] = np.where(np.arange(10) < 5, net.params["0"][0], np.inf)
    assert_close(net.forward(noise(1, 3, 8, 8))["2"], expected, 0)


def test_other_layers_take_turns_with_the_kernels():
    conv = "conv filters=8 size=3 pad=1 batch_normalize=1 activation=leaky"
    sections = (
        "activation activation=mish",
        conv,
        "reorg stride=2",
        conv,
        "l2norm",
        conv,
        "route layers=-1,3",
    )
    net = check(cfg(*sections), (2, 3, 8, 8), outputs=["0", "1", "6"])
    model = session_of(net)
    stages, _ = runner.split(model.graph, model.weights)
    assert [stage.is_native for stage in stages].count(True) == 3


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("shape", [(57, 83, 3), (1, 16, 1), (24, 37, 4), (300, 17, 2), (9, 3, 3)])
def test_resizing_gives_the_same_bits(lanes, shape, aligned):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)[..., ::-1]
    for size in (37, 24), (16, 1), (130, 99), (5, 40):
        ours, expected = (
            x.resize(pixels, size, aligned_corners=aligned) for x in (resizing, fitting)
        )
        assert_close(ours, expected, 0)


def large():
    """Enough work for `auto` to choose the kernels."""
    conv = "conv filters=48 size=3 pad=1 activation=leaky"
    return darkroast.load(
        cfg(conv, conv, net="width=64 height=64 channels=3"), saved("net.cfg"), threads=2
    )


def test_results_do_not_depend_on_threads_or_on_other_callers():
    net, inputs = large(), [noise(1, 3, 64, 64, seed=seed) for seed in range(24)]
    alone = darkroast.load("net.cfg", "net.weights", engine="native", threads=1)
    expected = [alone.forward(x)["1"] for x in inputs]
    net.forward(inputs[0])
    with ThreadPoolExecutor(4) as callers:
        for got, y in zip(callers.map(net.forward, inputs), expected):
            assert_close(got["1"], y, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_runs_on():
    net, x = large(), noise(1, 3, 64, 64)
    expected = net.forward(x)["1"]
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.save("child.npy", net.forward(x)["1"])
    )
    child.start()
    child.join(60)
    assert_close(np.load("child.npy"), expected, 0)


@pytest.mark.parametrize("size, is_native", [(1, False), (5, True)])
def test_auto_weighs_the_work_against_the_changes_of_layout(size, is_native):
    conv = f"conv filters=96 size={size} pad=1"
    definition = cfg(*[conv, "l2norm"] * 4, net="width=48 height=48 channels=3")
    auto, native = (
        darkroast.load(definition, engine=engine, seed=0).forward(noise(1, 3, 48, 48))["7"]
        for engine in ("auto", "native")
    )
    assert_close(auto, native, 1e-5)
    assert (auto == native).all() == is_native


def test_a_run_leaves_the_callers_arithmetic_as_it_was():
    large().forward(noise(1, 3, 64, 64))
    assert np.float32(1e-38) / np.float32(100) > 0


FORWARD = """
import sys, numpy, darkroast
sys.modules.update(dict.fromkeys(sys.argv[1:]))
numpy.save("y", darkroast.load("net.cfg", "net.weights").forward(numpy.load("x.npy"))["1"])
"""


def in_a_new_process(*absent):
    subprocess.run([sys.executable, "-c", FORWARD, *absent], check=True)
    return np.load("y.npy")


def test_kernels_are_kept_checked_and_optional():
    np.save("x", noise(1, 3, 64, 64))
    expected = large().forward(np.load("x.npy"))["1"]
    assert_close(in_a_new_process("onnxruntime"), expected, 0)
    kept = {path: path.stat() for path in Path(".cache").glob("**/kernel.o")}
    assert_close(in_a_new_process(), expected, 0)
    assert all(path.stat().st_mtime_ns == made.st_mtime_ns for path, made in kept.items())
    for path in kept:
        path.write_bytes(path.read_bytes()[:200])
    assert_close(in_a_new_process(), expected, 0)
    assert kept and all(path.stat().st_size > 200 for path in kept)
    assert_close(in_a_new_process("llvmlite"), expected, 2e-5)
