"""Asserting that a recorded case ran on the engine that its test names."""

import pkgutil
from contextlib import contextmanager
from unittest import mock

import pytest
from native_runs import native_runs

# The cases that an engine leaves wholly to ONNX Runtime.
HANDED_OVER = {
    "native": """
        accuracy bias_two_bottoms crop deconv_basic deconv_group_dilation dropout_test embed
        fork_interp fork_permute fork_psroi_pooling fork_roi_pooling legacy_input_dim loss_hinge
        loss_multinomial loss_sigmoid_cross_entropy loss_softmax loss_softmax_axis_all_ignored
        loss_softmax_normalization lstm_unit parameter pool_mask_ties reshape_flatten slice softmax
        threshold tile_split_silence
    """,
    "openvino": """
        fork_detection_output fork_detection_output_per_class fork_proposal fork_roi_pooling
        fork_ssd_head lstm_basic lstm_state lstm_static rnn_basic rnn_state rnn_static
        forward_conv_lstm forward_crnn forward_gru forward_lstm forward_pj_crnn forward_pj_recurrent
        forward_rnn
    """,
}


def compilations(name):
    function = f"darkroast.engines.{name}.compile_{name}"
    return mock.patch(function, wraps=pkgutil.resolve_name(function))


@contextmanager
def running_on(options, case):
    """After the block's own checks, skip a case that is known to be handed over."""
    name = options.get("engine", "torch")
    with (
        native_runs()
        if name == "native"
        else compilations(name.replace("torch", "onnxruntime")) as calls
    ):
        yield
    if name == "torch":
        assert not calls.called, "ONNX Runtime ran in its place"
    elif not calls.called:
        assert case.folder.name in HANDED_OVER[name].split(), f"{name} did not run"
        pytest.skip(f"right, but computed by ONNX Runtime: {name} hands it over")
