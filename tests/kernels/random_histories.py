"""Random graphs over a session's life: a sequence of shapes and fed values, with cuts and CPU islands forced on it."""

import re
import warnings
from unittest import mock

import numpy as np
import onnx_ir as ir
from random_graphs import RandomGraph
from support import f32, oracle

import qdq_ep
from qdq_ep.errors import Declined
from qdq_ep.graph.graph import is_op
from qdq_ep.lowering import claims
from qdq_ep.runtime import gpu_island
from qdq_ep.runtime.engine import Request
from qdq_ep.runtime.feeds import check_feed
from qdq_ep.tools.compare.verdict import verify

MS = "com.microsoft"
CHANNELS_LAST, CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
REFUSED = "it was refused at random"
# What may keep a claimed island from the GPU. Any other reason is a silent fallback.
RIGHTFUL = re.compile(
    "at random|int64|empty|nothing|no depth|larger than its input|ambiguous|wholly in the padding|scale its bias"
)


class RandomHistory(RandomGraph):
    """Adds the steps whose results depend on more than the values of one tensor."""

    def __init__(self, seed):
        self.fed, self.tapped = {}, []
        super().__init__(seed)
        self.model = self.net.model(*dict.fromkeys([*self.outputs, *self.tapped]))

    def feeds(self):
        """Some sizes come back, with other fed values; some are empty."""
        sizes = [(2, 6, 7)] * 3
        if not self.is_static:
            sizes = [tuple(self.rng.integers((1, 6, 7), (6, 11, 11))) for _ in range(2)]
            sizes += [(self.choose(0, 0, 1, 4), *sizes[0][1:]), sizes[0]]
        for batch, height, width in sizes:
            image = self.net.feed["input0"] = self.net.normal(int(batch), self.channels, int(height), int(width))
            image[:1] *= self.choose(1, 3)  # so that rows differ in range
            for name, draw in self.fed.items():
                self.net.feed[name] = draw()
            yield dict(self.net.feed)

    def feed(self, draw):
        name = self.net.input(draw())
        self.fed[name] = draw
        return name

    def size_of(self, x, axis):
        return self.net.op("Shape", x, start=axis, end=axis + 1)

    def codes(self, x, dtype=np.uint8):
        """As an operand of a QLinear op."""
        parameters = f32(self.rng.uniform(0.02, 0.08)), dtype(np.iinfo(dtype).min + self.rng.integers(90, 166))
        return self.net.q(x, *parameters), *parameters

    def sliding(self, x, count):
        """Takes `count` entries of an axis that has 8 more, from a place that changes between runs."""
        net = self.net
        if self.choose(True, False):
            start = self.feed(lambda: self.rng.integers(0, 9, 1))
            end = self.feed(lambda: net.feed[start] + count)
        else:
            start = net.op("Mod", self.size_of(x, self.choose(0, 2)), [9])
            end = net.op("Add", start, [count])
        return lambda values, axis=0: net.op("Slice", values, start, end, [axis])

    def step_rows_of_weights(self, x, channels, size):
        w = self.net.op("Slice", self.net.weights(96, 5, axis=1), [0], self.size_of(x, 3), [0])
        return self.net.op("MatMul", self.quantized(x), w), channels, self.new_size()

    def step_columns_of_weights(self, x, channels, size):
        part, last = self.sliding(x, 3), self.net.op("Transpose", self.quantized(x), perm=CHANNELS_LAST)
        y = self.net.op("MatMul", last, part(self.net.weights(channels, 11, axis=1, symmetric=False), 1))
        return self.net.op("Transpose", y, perm=CHANNELS_FIRST), 3, size

    def step_some_filters(self, x, channels, size):
        part, net = self.sliding(x, 4), self.net
        w = self.choose(part(net.weights(12, channels, 1, 1)), net.weights(4, channels, 1, 1))
        return net.op("Conv", self.quantized(x), w, part(net.normal(12))), 4, size

    def step_some_statistics(self, x, channels, size):
        part = self.sliding(x, channels)
        parameters = [part(abs(self.net.normal(channels + 8)) + f32(0.5)) for _ in range(4)]
        return self.net.op("BatchNormalization", x, *parameters), channels, size

    def step_fed_scale(self, x, channels, size):
        scale = self.feed(lambda: np.asarray(self.rng.uniform(0.02, 0.1), f32))
        return self.net.op("DequantizeLinear", self.net.op("QuantizeLinear", x, scale), scale), channels, size

    def step_fed_slice(self, x, channels, size):
        """It may leave nothing."""
        step = self.choose(1, 1, 2, -1)
        starts, ends = ((0, 0, 1, -2, 99), (2**63 - 1, 2**31 - 1, -1, 3))
        if step < 0:
            starts, ends = ((-1, 99, 3), (-(2**63), 2**63 - 1, 2**31 - 1, 0, 99))
        bounds = [self.feed(lambda options=options: np.int64([self.choose(*options)])) for options in (starts, ends)]
        return self.net.op("Slice", x, *bounds, [self.choose(0, 0, 2, 3)], [step]), channels, self.new_size()

    def step_shape_arithmetic(self, x, channels, size):
        net, number = self.net, self.size_of(x, self.choose(0, 0, 2))
        if self.choose(True, False, False):  # in int64 on the GPU
            total = net.op("Add", net.op("Cast", x, to=7), net.op("Mul", number, [self.choose(3, 10**9)]))
            return net.op("Mul", net.op("Sin", net.op("Cast", total, to=1)), x), channels, size
        for _ in range(self.rng.integers(1, 4)):
            number = self.choose(
                lambda n: net.op(self.choose("Add", "Sub", "Mul", "Div"), n, [self.choose(3, -2, 2**30, 2**62)]),
                lambda n: net.op("Cast", net.op("Cast", n, to=6), to=7),
                lambda n: net.op("Cast", net.op("Less", net.op("Sub", n, [3]), [0]), to=7),
                lambda n: net.op("Slice", net.op("Concat", n, [5], axis=0), [0], [2**63 - 1], [0], [-1]),
            )(number)
        return net.op("Add", x, net.op("Cast", net.op("Mod", number, [7]), to=1)), channels, size

    def step_qlinear(self, x, channels, size):
        net, dtype = self.net, self.choose(np.uint8, np.int8)
        operand, result = self.codes(x, dtype), (f32(0.047), dtype(np.iinfo(dtype).min + 120))
        op_type = self.choose("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool")
        attributes = {"kernel_shape": [3, 3], "pads": [1] * 4} if op_type == "AveragePool" else {}
        if op_type in ("Add", "Mul"):
            operand += self.codes(self.like(channels, size), dtype)
        elif op_type == "Softmax":
            attributes = {"opset": self.choose(11, 13)} | self.choose({}, {"axis": int(self.rng.integers(-3, 4))})
            result = f32(1 / 256), dtype(np.iinfo(dtype).min)
        return net.dq(net.op(f"QLinear{op_type}", *operand, *result, domain=MS, **attributes), *result), channels, size

    def step_contrib_product(self, x, channels, size):
        net, last, columns = self.net, self.net.op("Transpose", x, perm=CHANNELS_LAST), self.choose(3, 8)
        w, w_scale = net.codes((channels, columns)), f32(self.rng.uniform(0.002, 0.004, self.choose((), columns)))
        bias, w_zero = self.choose(None, net.normal(columns)), np.full(np.shape(w_scale), 128, np.uint8)
        match self.choose("dynamic", "dynamic", "to float", "gemm", "4 bits"):
            case "dynamic":
                y = net.op("DynamicQuantizeMatMul", last, w, w_scale, w_zero, bias, domain=MS)
            case "to float":
                codes, scale, zero = self.codes(last)
                scales = self.choose((scale, w_scale), (w_scale, scale))
                y = net.op("MatMulIntegerToFloat", codes, w, *scales, zero, w_zero, bias, domain=MS)
            case "gemm":
                result = self.choose((), (f32(0.5),), (f32(0.05), np.uint8(128)))
                rows = self.codes(net.op("Flatten", last, axis=3))
                y = net.op("QGemm", *rows, w, w_scale, w_zero, None, *result, domain=MS)
                shape = net.op("Concat", net.op("Shape", last, end=3), [columns], axis=0)
                y = net.op("Reshape", net.dq(y, *result) if result[1:] else y, shape, allowzero=1)
            case _:
                blocks = -(-channels // 16)
                operands = net.codes((columns, blocks, 8)), net.normal(columns * blocks) / 20, None, None, bias
                y = net.op("MatMulNBits", last, *operands, K=channels, N=columns, block_size=16, domain=MS)
        return net.op("Transpose", y, perm=CHANNELS_FIRST), columns, size

    step_contrib_product_again = step_contrib_product

    def step_masked_activation(self, x, channels, size):
        mask = np.where(self.net.normal(channels, 1, 1) > 0.5, np.finfo(f32).min, f32(0))
        op_type, domain = self.choose(("Gelu", ""), ("Gelu", MS), ("FastGelu", MS), ("QuickGelu", MS), ("Sigmoid", ""))
        return self.net.op(op_type, self.net.op("Add", x, mask), domain=domain), channels, size

    def step_odd_window(self, x, channels, size):
        if self.choose(True, False):
            scales = f32([1, 1, self.choose(1, 1.05, 1.3), 1.05])
            y = self.net.op("Resize", x, None, scales, mode=self.choose("nearest", "linear"))
        else:
            window = {"kernel_shape": [2, 1], "dilations": [self.choose(2, 7), 1], "pads": [1, 0, 1, 0]}
            codes, *parameters = self.codes(x, self.dtype)
            y = self.net.dq(self.net.op("MaxPool", codes, **window), *parameters)
        return y, channels, self.new_size()

    def step_gate_of_one_number(self, x, channels, size):
        """A unit on one value for each row."""
        mean = self.quantized(self.net.op("ReduceMean", x, [1, 2, 3]))
        gate = self.quantized(self.net.op(self.choose("Add", "Mul"), mean, mean))
        return self.net.op("Sub", x, gate), channels, size

    def step_tap_before_a_transpose(self, x, channels, size):
        self.tapped.append(y := self.net.op(self.choose("Hardmax", "Relu"), x))
        return self.quantized(self.net.op("Transpose", y, perm=[0, 1, 3, 2])), channels, self.new_size()


def are_close(ours, expected, tolerance=1e-4):
    assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
    return np.isclose(ours.astype(np.float64), expected.astype(np.float64), 1e-4, tolerance, equal_nan=True)


def assert_rows_apart(history, session, feed, outputs, expected):
    """A cut batch gives what its pieces give alone, and so does the oracle."""
    (step,) = session.engine.latest.steps
    inputs = {value.name: feed[value.name] for value in step.island.inputs}
    feeds = [feed | dict(piece.inputs) for piece in session.engine.gpu_island(step.island).prepare(inputs).pieces]
    with mock.patch.object(gpu_island, "_overlapped_pieces", lambda *_: 1):
        for ours, *parts in zip(outputs, *(session.run(None, part) for part in feeds)):
            np.testing.assert_array_equal(ours, np.concatenate(parts))
    for whole, *parts in zip(expected, *(oracle(history.model, part) for part in feeds)):
        assert are_close(np.concatenate(parts), whole).mean() > 0.9, "the rows of a cut batch interact"


def assert_cpu_islands_are_right(engine, feed):
    """onnxruntime's fused units may take a step, which cascades. So only what comes before a second one is judged."""
    graph, values = engine.graph, check_feed(engine.graph.inputs, feed)
    for step in engine.latest.steps:
        island = step.island
        if engine.run_island(island, Request(values))[0].run:
            continue
        literal = engine.oracle(island.nodes, {value: values[value] for value in island.inputs}, island.outputs)
        for value, expected in zip(island.outputs, literal):
            earlier = graph.ancestors([value], lambda v: v not in island.inputs)  # noqa: B023
            rounding = [node for node in earlier if re.search("^Q|DynamicQ|Cast", node.op_type)]
            is_codes = rounding == [value.producer()] and is_op(value.producer(), "QuantizeLinear")
            is_close = are_close(values[value], expected, 1 if is_codes else 1e-4)
            assert is_close.all() or (rounding and not is_codes), f"{value.name} is wrong on the CPU"


def check_run(history, session, feed):
    """Whether the model takes this feed at all."""
    try:
        expected = oracle(history.model, feed)
    except qdq_ep.InputError:
        return False  # such as a window that is larger than what a Slice left
    outputs = session.run(None, feed)
    steps = session.engine.latest.steps
    reasons = [*session.engine.latest.refused.values(), *(step.reason for step in steps if step.reason)]
    if any(reason.text == REFUSED for reason in reasons):  # a DequantizeLinear may take a table or a Conv along
        reasons = [reason for reason in reasons if not re.search("do not reach it|has no kernel", reason.text)]
    assert [reason for reason in reasons if not RIGHTFUL.search(reason.text)] == []
    if all(are_close(*pair).all() for pair in [*zip(outputs, expected, strict=True)]):
        return True
    if len(steps) == 1 and steps[0].run and steps[0].run.pieces[1:]:
        assert_rows_apart(history, session, feed, outputs, expected)
    with mock.patch.object(gpu_island, "_overlapped_pieces", lambda *_: 1):
        failed = [check for check in verify(session.engine, feed).checks if not check.passed]
        assert not failed, failed
        assert_cpu_islands_are_right(session.engine, feed)
    if session.engine.graph.if_numbers:  # the verdict takes the choice of branches as given
        literal = oracle(ir.serde.serialize_model(session.engine.graph.model), feed)
        assert all(are_close(*pair).mean() > 0.9 for pair in zip(literal, expected) if pair[0].size)
    return True


def check_random_history(seed):
    history = RandomHistory(seed)
    share, pieces = history.choose((0, 1), (0, 2), (0, 3), (0.15, 1), (0.5, 1), (1, 1))
    barred = {node.name for node in history.net.nodes if history.rng.random() < share}
    check_kernel = claims.check_kernel

    def check_unless_barred(graph, node):
        if node.name in barred:
            raise Declined("it was handed to the CPU at random")
        check_kernel(graph, node)

    def count_pieces(plan, inputs):
        return pieces if len(session.engine.islands) == 1 else 1

    with warnings.catch_warnings(action="error", category=qdq_ep.FallbackWarning):
        with mock.patch.object(claims, "check_kernel", check_unless_barred):
            session = qdq_ep.InferenceSession(history.model, placement="all")
        with mock.patch.object(gpu_island, "_overlapped_pieces", count_pieces):
            for feed in history.feeds():
                check_run(history, session, feed)
