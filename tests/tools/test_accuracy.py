import json
import runpy
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from support import Net

import qdq_ep
from qdq_ep.tools.accuracy.noise import Noise

EXAMPLE = Path(__file__).parents[2] / "examples" / "find_sensitive_layers.py"


def with_smaller_scale(path, node):
    """The model with the scale of a node's result, or of an initializer, made 20 times too small."""
    model = onnx.load(path)
    name = next((n.output[0] for n in model.graph.node if n.name == node), node)
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == f"{name}_scale")
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) / np.float32(20), scale.name))
    return model


@pytest.mark.parametrize("layer", ["conv0", "conv1", "conv2"])
def test_a_scale_made_too_small_ranks_its_layer_first(cnn, layer):
    result = qdq_ep.measure_accuracy(with_smaller_scale(cnn.quantized, layer), cnn.feeds, cnn.original)
    assert result.layers[0].node == layer
    assert result.layers[0].share > 0.9 and result.layers[0].clipped > 0.1
    assert result.nodes_to_exclude == [layer, f"relu{layer[-1]}", f"conv{int(layer[-1]) + 1}"]


def test_a_weight_scale_made_too_small_ranks_its_layer_first(cnn):
    result = qdq_ep.measure_accuracy(with_smaller_scale(cnn.quantized, "weights2"), cnn.feeds, cnn.original)
    assert (result.layers[0].node, result.weights[0].node, result.weights[0].tensor) == ("conv2", "conv2", "weights2")


def test_excluding_the_named_nodes_helps(cnn):
    before = qdq_ep.measure_accuracy(cnn.quantized, cnn.feeds, cnn.original)
    again = cnn.quantize("excluded", nodes_to_exclude=before.nodes_to_exclude)
    after = qdq_ep.measure_accuracy(again, cnn.feeds, cnn.original)
    assert max(after.output_sqnr.values()) > max(before.output_sqnr.values())


def test_figures_agree_with_onnxruntime(cnn, tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    ours = qdq_ep.measure_accuracy(cnn.quantized, cnn.feeds, cnn.original)
    theirs = example["onnxruntime_figures"](cnn.original, cnn.quantized, cnn.feeds, tmp_path)
    gaps = dict(example["disagreements"](ours, theirs))
    assert {kind: len(found) for kind, found in gaps.items()} == {"local": 5, "accumulated": 5, "weight": 8}
    assert max(map(max, gaps.values())) < 0.01


def test_the_example_runs(cnn, tmp_path, monkeypatch, capsys):
    np.savez(tmp_path / "inputs.npz", **cnn.feeds[0])
    paths = map(str, (EXAMPLE, cnn.original, cnn.quantized, tmp_path / "inputs.npz"))
    monkeypatch.setattr(sys, "argv", [*paths, "--trials", "1"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.count("dB excluding") == 3


@pytest.mark.parametrize("has_float", [True, False])
def test_the_work_of_a_removed_relu_is_not_clipping(cnn, has_float):
    result = qdq_ep.measure_accuracy(cnn.quantized, cnn.feeds, cnn.original if has_float else None)
    (tensor,) = [tensor for tensor in result.tensors if tensor.node == "conv1"]
    assert tensor.clipped < 0.01 and tensor.range_used > 0.95
    assert tensor.raw_local_sqnr < 10 < 35 < tensor.local_sqnr
    assert (tensor.accumulated_sqnr is not None) == bool(result.layers) == has_float


def test_clipping_and_range_use_need_no_float_model():
    net = Net()
    x = net.input(np.array([[-9, -1, 0, 1], [0, 1, 2, 9]], np.float32))
    per_row = net.q(x, [1, 0.01], np.zeros(2, np.int8), axis=0)
    tensors = qdq_ep.measure_accuracy(net.model(net.q(x, 1, np.int8(0)), per_row), net.feed).tensors
    found = {(tensor.clipped, round(tensor.range_used * 255)) for tensor in tensors}
    assert found == {(0, 18), (2 / 8, 127 + 9)}


def test_qoperator_models_are_ranked_too(cnn):
    model = cnn.quantize("qoperator", quant_format=quantization.QuantFormat.QOperator)
    result = qdq_ep.measure_accuracy(model, cnn.feeds, cnn.original)
    assert {layer.node for layer in result.layers} >= {"conv0", "conv1", "conv2", "conv3"}
    assert all(tensor.accumulated_sqnr > 25 for tensor in result.tensors)
    assert len(result.weights) == 4 and all(weight.sqnr > 40 for weight in result.weights)


def test_dynamic_and_four_bit_models_are_ranked_too(tmp_path):
    net = Net()
    x = net.input(net.normal(2, 5, 32), name="x")
    weights = net.constant((np.arange(32 * 8).reshape(32, 8) % 15 - 7).astype(np.float32), "w")
    (tmp_path / "float.onnx").write_bytes(net.model(net.op("MatMul", x, weights, name="product")))
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "dynamic.onnx", per_channel=True)
    dynamic = qdq_ep.measure_accuracy(tmp_path / "dynamic.onnx", net.feed, tmp_path / "float.onnx")
    assert [tensor.tensor for tensor in dynamic.tensors] == ["x"] and 40 < dynamic.weights[0].sqnr < 70
    assert dynamic.nodes_to_exclude == ["product"]

    packed = Net()
    codes = (np.arange(32 * 8).reshape(32, 8) % 15 + 1).astype(np.uint8).T
    operands = packed.constant((codes[:, ::2] | codes[:, 1::2] << 4)[:, None], "w_Q4"), np.full(8, 1.1, np.float32)
    shape = {"K": 32, "N": 8, "bits": 4, "block_size": 32}
    y = packed.op("MatMulNBits", packed.input(net.feed["x"], name="x"), *operands, domain="com.microsoft", **shape)
    four_bit = qdq_ep.measure_accuracy(packed.model(y), net.feed, tmp_path / "float.onnx")
    assert [four_bit.weights[0].sqnr, four_bit.layers[0].output_sqnr] == pytest.approx([20, 20], abs=1e-3)


def test_memory_does_not_grow_with_the_number_of_inputs(tmp_path):
    net = Net()
    model = net.model(net.qdq(net.input(net.normal(1 << 16), name="x")))
    peaks = []
    for count in (2, 40):
        for index in range(count):
            np.save(tmp_path / f"{index}.npy", net.feed["x"])
        tracemalloc.start()
        assert qdq_ep.measure_accuracy(model, tmp_path, model).feeds == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2 * net.feed["x"].nbytes


def test_masks_do_not_overflow_the_sums():
    reference = np.array([-np.inf, np.nan, -3e38, 1], np.float32)
    assert Noise().add(reference, reference).sqnr == np.inf
    assert Noise().add(reference, reference * np.float32(0.9)).sqnr == pytest.approx(20, abs=1e-3)
    assert Noise().add(np.ones(2), np.array([1, np.nan])).sqnr == -np.inf


def test_the_command_takes_a_folder_and_prints_the_list(cnn, command, tmp_path):
    for index, feed in enumerate(cnn.feeds):
        np.savez(tmp_path / f"{index}.npz", **feed)
    arguments = "compare", cnn.quantized, "--float", cnn.original, "--inputs", tmp_path
    accuracy = json.loads(command(*arguments, "--json").out)["accuracy"]
    assert accuracy["feeds"] == len(cnn.feeds)
    assert f"nodes_to_exclude = {accuracy['nodes_to_exclude']}" in command(*arguments).out


def test_an_unrelated_float_model_is_refused(cnn, split_model):
    with pytest.raises(qdq_ep.InputError, match="the float model does not take the same inputs"):
        qdq_ep.measure_accuracy(cnn.quantized, cnn.feeds, split_model()[0])
