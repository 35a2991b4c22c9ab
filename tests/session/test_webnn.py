import json

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_identical, assert_on_gpu, kernels

from qdq_ep.cpu.ort import OrtSession
from qdq_ep.errors import OperandError
from qdq_ep.webnn import MLContext, MLGraphBuilder
from qdq_ep.webnn.operand import DATA_TYPES

# The input's shape, the scale's, and the ONNX form: its scale's shape and its attributes.
FORMS = {
    "rank 0": ((), (), (), {}),
    "per tensor, odd size": ((5,), (1,), (), {}),
    "per tensor, rank 4": ((1, 1, 2, 2), (1, 1, 1, 1), (), {}),
    "per element, rank 1": ((4,), (4,), (4,), {"axis": 0}),
    "last axis": ((3, 2), (1, 2), (2,), {"axis": 1}),
    "inner axis": ((2, 1, 3, 2), (1, 1, 3, 1), (3,), {"axis": 2}),
    "per element, rank 4": ((1, 1, 2, 3), (1, 1, 2, 3), (1, 1, 2, 3), {"axis": 3, "block_size": 1}),
    "blocks, rank 1": ((6,), (2,), (2,), {"axis": 0, "block_size": 3}),
    "blocks on an inner axis": ((1, 4, 1), (1, 2, 1), (1, 2, 1), {"axis": 1, "block_size": 2}),
    "blocks on the last axis": ((3, 8), (3, 2), (3, 2), {"axis": 1, "block_size": 4}),
    "broadcast on one axis": ((2, 3, 5), (2, 3, 1), (2, 3, 1), {"axis": 2, "block_size": 5}),
    "blocks and broadcast": ((3, 4), (1, 2), (1, 4), {"axis": 0, "block_size": 3}),
    "blocks on two axes": ((6, 4), (2, 2), (2, 4), {"axis": 0, "block_size": 3}),
    "blocks in rank 5": ((2, 1, 4, 3, 6), (1, 1, 2, 3, 2), (2, 1, 4, 3, 2), {"axis": 4, "block_size": 3}),
}
CODES = ["int8", "uint8", "int4", "uint4", "int32", "uint32"]


class Case:
    def __init__(self):
        self.builder, self.feed, self.rng = MLGraphBuilder(MLContext("all")), {}, np.random.default_rng(0)

    def operand(self, array, is_constant=False):
        descriptor = {"dataType": array.dtype.name, "shape": array.shape}
        if is_constant:
            return self.builder.constant(descriptor, array)
        name = f"input{len(self.feed)}"
        self.feed[name] = array
        return self.builder.input(name, descriptor)

    def codes(self, shape, data_type):
        limits = ml_dtypes.iinfo(DATA_TYPES[data_type])
        return np.asarray(self.rng.integers(int(limits.min), int(limits.max) + 1, shape)).astype(DATA_TYPES[data_type])

    def scales(self, shape, data_type):
        return np.asarray(self.rng.uniform(0.2, 2, shape) * self.rng.choice([-1, 1], shape), data_type)

    def check(self, output, expected):
        """The result is right here, and in onnxruntime alone with all its optimizations."""
        graph = self.builder.build({"y": output})
        onnx.checker.check_model(graph.model, full_check=True)
        assert (output.dataType, output.shape) == (expected.dtype.name, expected.shape)
        assert_identical(graph.compute(self.feed)["y"], expected)
        assert_identical(OrtSession(graph.model, onnxruntime.SessionOptions()).run(self.feed)[0], expected)
        return graph


def spread(parameter, shape):
    for axis, length in enumerate(shape):
        parameter = parameter.repeat(length // parameter.shape[axis], axis)
    return parameter


def quantized(x, scale, zero):
    limits = ml_dtypes.iinfo(zero.dtype)
    steps = np.rint(x.astype(np.float32) / spread(scale, x.shape).astype(np.float32)).astype(np.float64)
    codes = np.clip(steps + spread(zero, x.shape).astype(np.float64), int(limits.min), int(limits.max))
    return np.asarray(codes).astype(np.int64).astype(zero.dtype)


def dequantized(x, scale, zero):
    steps = (x.astype(np.int64) - spread(zero, x.shape).astype(np.int64)).astype(np.float32)
    with np.errstate(over="ignore"):
        return np.asarray(steps * spread(scale, x.shape).astype(np.float32)).astype(scale.dtype)


def linear(method, form, real, codes, constants=True):
    case, (shape, sizes, *_) = Case(), FORMS[form]
    scale, zero = case.scales(sizes, real), case.codes(sizes, codes)
    if method == "quantizeLinear":
        x = np.asarray(case.rng.normal(0, 6, shape), real)
        expected = quantized(x, scale, zero)
    else:
        x = case.codes(shape, codes)
        expected = dequantized(x, scale, zero)
    operands = case.operand(x), case.operand(scale, constants), case.operand(zero, constants)
    return case.check(getattr(case.builder, method)(*operands), expected)


METHODS = pytest.mark.parametrize("method", ["quantizeLinear", "dequantizeLinear"])


@METHODS
@pytest.mark.parametrize("form", FORMS)
def test_the_scales_shape_picks_the_onnx_form(method, form):
    graph = linear(method, form, "float32", "int8")
    (node,) = graph.model.graph.node
    scale = next(tensor for tensor in graph.model.graph.initializer if tensor.name == node.input[1])
    assert (tuple(scale.dims), {a.name: a.i for a in node.attribute}) == FORMS[form][2:]
    assert_on_gpu(graph.session)


@METHODS
@pytest.mark.parametrize("real", ["float32", "float16"])
@pytest.mark.parametrize("codes", CODES)
def test_every_type(method, real, codes):
    for form in ("rank 0", "per tensor, odd size", "inner axis", "blocks, rank 1", "blocks on two axes"):
        graph = linear(method, form, real, codes)
        if "32" not in codes:
            assert_on_gpu(graph.session)


@METHODS
@pytest.mark.parametrize("codes", ["uint8", "int4", "int32"])
@pytest.mark.parametrize("form", ["per tensor, rank 4", "inner axis", "blocks on two axes"])
def test_scale_and_zero_point_may_be_inputs(method, form, codes):
    records = linear(method, form, "float32", codes, constants=False).session.explain()
    assert codes == "int32" or records[-1].provider == "wgpu"


def test_quantizing_to_int32_saturates_and_rounds_to_even():
    case = Case()
    x = np.array([0.5, 1.5, -2.5, 3e9, -3e9, np.inf, -np.inf, np.nan], np.float32)
    parameters = case.operand(np.ones(1, np.float32), True), case.operand(np.array([2**24 + 1], np.int32), True)
    low, high = -(2**31), 2**31 - 1
    expected = np.array([2**24 + 1, 2**24 + 3, 2**24 - 1, high, low, high, low, low], np.int32)
    case.check(case.builder.quantizeLinear(case.operand(x), *parameters), expected)


def test_an_int32_bias_with_zero_for_its_zero_point_runs_on_the_gpu():
    case = Case()
    x, scale, zero = case.codes(6, "int32"), case.scales(6, "float32"), np.zeros(6, np.int32)
    y = case.builder.dequantizeLinear(case.operand(x), case.operand(scale, True), case.operand(zero, True))
    assert_on_gpu(case.check(y, dequantized(x, scale, zero)).session)


@pytest.mark.parametrize(("method", "function"), [("add", np.add), ("sub", np.subtract), ("mul", np.multiply)])
@pytest.mark.parametrize(
    ("codes", "other", "sizes", "is_constant"),
    [
        ("int8", (2, 3, 4), (1, 1, 1), True),
        ("uint8", (2, 3, 4), (1, 3, 1), False),
        ("int8", (1, 3, 1), (1, 1, 1), False),
    ],
)
def test_a_quantized_binary_op_is_one_dispatch(method, function, codes, other, sizes, is_constant):
    case = Case()
    b, arrays, operands = case.builder, [], []
    for shape, fixed in (((2, 3, 4), False), (other, is_constant)):
        x, scale, zero = case.codes(shape, codes), abs(case.scales(sizes, "float32")) / 50, case.codes(sizes, codes)
        arrays.append(dequantized(x, scale, zero))
        operands.append(b.dequantizeLinear(case.operand(x, fixed), case.operand(scale, True), case.operand(zero, True)))
    scale, zero = np.full(sizes, 0.11, np.float32), case.codes(sizes, codes)
    y = b.quantizeLinear(getattr(b, method)(*operands), case.operand(scale, True), case.operand(zero, True))
    graph = case.check(y, quantized(function(*arrays), scale, zero))
    assert_on_gpu(graph.session)
    assert len(kernels(graph.session)) == 1


@pytest.mark.parametrize("method", ["add", "sub", "mul"])
def test_a_subgraph_from_floats_to_floats(method):
    case = Case()
    b, scale, zero = case.builder, np.full((1, 1), 1 / 255, np.float32), np.full((1, 1), -128, np.int8)
    parameters = case.operand(scale, True), case.operand(zero, True)
    x, codes = case.rng.random((2, 3), np.float32), case.codes((2, 3), "int8")
    left = b.dequantizeLinear(b.quantizeLinear(case.operand(x), *parameters), *parameters)
    result = getattr(b, method)(left, b.dequantizeLinear(case.operand(codes, True), *parameters))
    function = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[method]
    exact = function(dequantized(quantized(x, scale, zero), scale, zero), dequantized(codes, scale, zero))
    y = b.dequantizeLinear(b.quantizeLinear(result, *parameters), *parameters)
    assert_on_gpu(case.check(y, dequantized(quantized(exact, scale, zero), scale, zero)).session)


@pytest.mark.parametrize("data_type", [name for name in DATA_TYPES if "int4" not in name])
def test_binary_ops_take_every_number_type(data_type):
    case = Case()
    left, right = np.array([[5], [7]], data_type), np.array([1, 2, 3], data_type)
    b, x, y = case.builder, case.operand(left), case.operand(right)
    case.check(b.mul(b.sub(x, y), b.add(x, y)), (left - right) * (left + right))


@pytest.mark.parametrize(("shape", "axis"), [((6,), 0), ((3, 5), 0), ((2, 3, 4), 1), ((2, 3, 4, 5), 2), ((2, 3, 4), 2)])
def test_batch_normalization_on_any_axis(shape, axis):
    case = Case()
    # Small integers and powers of two keep every step exact.
    x, mean, bias = (case.codes(size, "int8").astype(np.float32) for size in (shape, shape[axis], shape[axis]))
    variance = (4.0 ** case.rng.integers(0, 3, shape[axis])).astype(np.float32)
    options = {"bias": case.operand(bias, True), "axis": axis, "epsilon": 0}
    y = case.builder.batchNormalization(case.operand(x), *(case.operand(p, True) for p in (mean, variance)), options)
    expected = np.moveaxis((np.moveaxis(x, axis, -1) - mean) / np.sqrt(variance) + bias, -1, axis)
    assert_on_gpu(case.check(y, expected).session)


@pytest.mark.parametrize("index", range(24))
def test_web_platform_tests_of_batch_normalization(shared, index):
    test = json.loads((shared / "wpt/batch_normalization.json").read_text())["tests"][index]["graph"]

    def array(entry):
        return np.array(entry["data"], entry["descriptor"]["dataType"]).reshape(entry["descriptor"]["shape"])

    case, (operator,) = Case(), test["operators"]
    arguments = {key: value for argument in operator["arguments"] for key, value in argument.items()}
    # A constant input would be folded at load, and no kernel would run.
    operands = {
        name: case.operand(array(entry), entry.get("constant") and name != arguments["input"])
        for name, entry in test["inputs"].items()
    }
    options = {key: operands.get(value, value) for key, value in arguments.pop("options", {}).items()}
    y = case.builder.batchNormalization(**{key: operands[name] for key, name in arguments.items()}, options=options)
    graph = case.builder.build({"y": y})
    np.testing.assert_array_max_ulp(
        graph.compute(case.feed)["y"], array(test["expectedOutputs"][operator["outputs"]]), 6
    )
    assert_on_gpu(graph.session)
    assert [name.split(".")[0] for name in kernels(graph.session)] == ["batch_normalization"]


def test_constants_come_from_lists_packed_bytes_and_scalars_and_are_copied():
    b = MLGraphBuilder(MLContext("all"))
    scales = np.array([2, 2, 4], np.float32)
    codes = b.constant({"dataType": "int4", "shape": [3]}, b"\x8f\x07")
    parameters = b.constant({"dataType": "float32", "shape": [3]}, scales)
    scales[:] = 0
    x = b.dequantizeLinear(codes, parameters, b.constant({"dataType": "int4", "shape": [3]}, [0, 0, 1]))
    assert b.build({"y": b.add(x, b.constant("float32", 0.5))}).compute({})["y"].tolist() == [-1.5, -15.5, 24.5]


def test_names_and_labels_reach_the_model_and_unused_operands_do_not():
    b = MLGraphBuilder(MLContext("all"))
    x, unused = (b.input(name, {"dataType": "float32", "shape": [2]}) for name in ("operand0", "unused"))
    b.mul(x, unused)
    y = b.add(b.add(x, x, {"label": "sum"}), x, {"label": "sum"})
    graph = b.build({"operand1": y, "again": y})
    results = graph.compute({"operand0": np.array([1, 2], np.float32)})
    assert {name: result.tolist() for name, result in results.items()} == {"operand1": [3, 6], "again": [3, 6]}
    assert [record.name for record in graph.session.explain()][:2] == ["sum", "sum_1"]
    with pytest.raises(OperandError, match="already built"):
        b.add(x, x)


def foreign():
    return MLGraphBuilder().constant("float32", 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, o: b.quantizeLinear(o(4, 6), o(6), o(6, t="int8")), "ranks must be equal"),
        (lambda b, o: b.quantizeLinear(o(4, 6), o(1, 4), o(1, 4, t="int8")), "must divide"),
        (lambda b, o: b.quantizeLinear(o(4), o(2), o(1, t="int8"), {"label": "q"}), r"\[q\]: zeroPoint has shape"),
        (lambda b, o: b.quantizeLinear(o(4), o(1, t="float16"), o(1, t="int8")), "scale has type float16"),
        (lambda b, o: b.quantizeLinear(o(4), o(1), o(1)), "zeroPoint has type float32"),
        (lambda b, o: b.dequantizeLinear(o(4, t="int8"), o(1), o(1, t="uint8")), "zeroPoint has type uint8"),
        (lambda b, o: b.dequantizeLinear(o(4, t="int64"), o(1), o(1, t="int64")), "input has type int64"),
        (lambda b, o: b.batchNormalization(o(4), o(4), o(4)), "axis 1 is outside rank 1"),
        (lambda b, o: b.batchNormalization(o(2, 3), o(3), o(3), {"bias": o(2)}), r"bias has shape \[2\], not \[3\]"),
        (lambda b, o: b.batchNormalization(o(2, 3), o(3), o(3), {"eps": 1}), "no option 'eps'"),
        (lambda b, o: b.add(o(2, 3), o(2)), "do not broadcast"),
        (lambda b, o: b.sub(o(2), o(2, t="int32")), "b has type int32"),
        (lambda b, o: b.mul(o(2), foreign()), "not an operand of this builder"),
        (lambda b, o: o(2, 0), "positive integers"),
        (lambda b, o: o(2, t="float64"), "dataType is 'float64'"),
        (lambda b, o: b.input("", {"dataType": "int8", "shape": []}), "name is empty"),
        (lambda b, o: b.constant({"dataType": "int8", "shape": [3]}, [1, 2]), "2 values, not 3"),
        (lambda b, o: b.constant({"dataType": "int8", "shape": [1]}, [300]), "does not hold int8"),
        (lambda b, o: b.constant({"dataType": "int8", "shape": [1]}, np.ones(1)), "has type float64"),
        (lambda b, o: b.build({"y": o(2)}), "is an input or a constant"),
        (lambda b, o: b.build({}), "no outputs"),
    ],
)
def test_calls_that_break_the_rules_are_type_errors(call, message):
    builder, names = MLGraphBuilder(), iter("abcdefgh")
    with pytest.raises(TypeError, match=message) as caught:
        call(builder, lambda *shape, t="float32": builder.input(next(names), {"dataType": t, "shape": shape}))
    assert caught.type is OperandError
