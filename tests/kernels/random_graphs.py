"""Random quantized graphs, with nodes that have no kernel among them, and several input shapes for each."""

import numpy as np
from support import Net, f32, oracle

import qdq_ep
from qdq_ep.tools.compare.verdict import verify


class RandomGraph:
    """Each step applies an op to an earlier 4-D float value, and usually quantizes the result.

    A value's shape is known for the smallest feed; batch, height and width grow in the others.
    """

    quantized_share = 0.8

    def __init__(self, seed, net=None):
        self.net = net = net or Net(seed=seed)
        self.rng = net.rng
        self.channels, self.dtype = self.choose(1, 3, 4, 5, 8, 16), self.choose(np.uint8, np.int8)
        self.is_static = self.rng.random() < 0.3
        dims = None if self.is_static else ["batch", self.channels, "height", "width"]
        x = net.input(net.normal(2, self.channels, 6, 7), dims)
        # value -> (channels, a tag that values of one spatial size share)
        self.values = {self.quantized(x): (self.channels, 0)}
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.rng.integers(1, 9)):
            x = self.choose(*list(self.values)[-3:])
            y, *shape = self.choose(*steps)(x, *self.values[x])
            self.values[self.quantized(y) if self.rng.random() < self.quantized_share else y] = tuple(shape)
        *earlier, last = self.values
        self.outputs = [last, *(value for value in earlier if self.rng.random() < 0.25)]
        self.model = net.model(*self.outputs)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def new_size(self):
        return len(self.net.nodes)

    def quantized(self, x):
        zero = self.dtype(np.iinfo(self.dtype).min + self.rng.integers(90, 166))
        return self.net.qdq(x, self.choose(0.03125, 0.05, self.rng.uniform(0.02, 0.08)), zero)

    def like(self, channels, size):
        """An earlier value of this spatial size, and of these channels unless they are None."""
        return self.choose(*(v for v, (c, s) in self.values.items() if s == size and channels in (c, None)))

    def feeds(self):
        sizes = [(2, 6, 7)] + [self.rng.integers((1, 6, 7), (4, 13, 13)) for _ in range(not self.is_static)]
        return [{"input0": self.net.normal(int(n), self.channels, int(h), int(w))} for n, h, w in sizes]

    def step_conv(self, x, channels, size):
        groups = self.choose(1, 1, channels, 2 - channels % 2)
        outputs, kernel, stride = groups * self.choose(1, 2, 4, 5), self.choose(1, 1, 3), self.choose(1, 1, 2)
        w = self.net.weights(outputs, channels // groups, kernel, kernel, symmetric=self.choose(True, True, False))
        bias = self.choose(None, self.net.normal(outputs))
        y = self.net.op("Conv", x, w, bias, group=groups, strides=[stride] * 2, pads=[kernel // 2] * 4)
        return y, outputs, size if stride == 1 else self.new_size()

    step_conv_again = step_conv

    def step_conv_transpose(self, x, channels, size):
        w = self.net.weights(channels, 3, 2, 2, axis=1)
        return self.net.op("ConvTranspose", x, w, strides=[self.choose(1, 2), 1]), 3, self.new_size()

    def step_matmul(self, x, channels, size):
        outputs, last = self.choose(3, 8), self.net.op("Transpose", x, perm=[0, 2, 3, 1])
        if self.choose(True, False):
            y = self.net.op("MatMul", last, self.net.weights(channels, outputs, axis=1))
        else:
            codes, scale, zero = self.net.op("DynamicQuantizeLinear", last, outputs=3)
            sums = self.net.op("MatMulInteger", codes, self.net.codes((channels, outputs), np.int8), zero)
            y = self.net.op("Mul", self.net.op("Cast", sums, to=1), self.net.op("Mul", scale, f32(0.005)))
        return self.net.op("Transpose", y, perm=[0, 3, 1, 2]), outputs, size

    def step_attention(self, x, channels, size):
        scores = self.net.op("MatMul", x, self.net.op("Transpose", self.like(channels, size), perm=[0, 1, 3, 2]))
        return self.net.op("MatMul", self.quantized(self.net.op("Softmax", scores)), x), channels, size

    def step_binary(self, x, channels, size):
        other = self.choose(self.like(channels, size), self.like(channels, size), self.net.normal(channels, 1, 1))
        return self.net.op(self.choose("Add", "Sub", "Mul", "Max"), x, other), channels, size

    def step_activation(self, x, channels, size):
        op_type = self.choose("Relu", "Sigmoid", "HardSwish", "Tanh", "LeakyRelu", "Softplus", "Gelu", "Abs")
        return self.net.op(op_type, x), channels, size

    def step_without_kernel(self, x, channels, size):
        return self.net.op("LRN", x, size=3) if self.choose(True, False) else self.net.op("Hardmax", x), channels, size

    def step_batch_normalization(self, x, channels, size):
        parameters = [self.net.normal(channels) for _ in range(3)] + [abs(self.net.normal(channels)) + f32(0.5)]
        return self.net.op("BatchNormalization", x, *parameters), channels, size

    def step_squeeze_and_excite(self, x, channels, size):
        pooled = self.net.op(self.choose("GlobalAveragePool", "GlobalMaxPool"), x)
        return self.net.op("Mul", x, self.net.op("HardSigmoid", self.quantized(pooled))), channels, size

    def step_normalize(self, x, channels, size):
        axis = int(self.rng.integers(4))
        if self.choose(True, False):
            return self.net.op("Softmax", x, axis=axis), channels, size
        return self.net.op("Sub", x, self.net.op("ReduceMean", x, [axis])), channels, size

    def step_pool(self, x, channels, size):
        stride = self.choose(1, 2)
        y = self.net.op(
            self.choose("MaxPool", "AveragePool"), x, kernel_shape=[3, 3], strides=[stride] * 2, pads=[1] * 4
        )
        return y, channels, size if stride == 1 else self.new_size()

    def step_concat(self, x, channels, size):
        if self.choose(True, False, False):
            return (
                self.net.op("Concat", x, self.like(channels, size), axis=self.choose(2, 3)),
                channels,
                self.new_size(),
            )
        other = self.like(None, size)
        return self.net.op("Concat", x, other, axis=1), channels + self.values[other][0], size

    def step_channels(self, x, channels, size):
        start = int(self.rng.integers(channels))
        if self.choose(True, False):
            return self.net.op("Slice", x, [start], [channels], [1]), channels - start, size
        return self.net.op("Gather", x, self.rng.integers(-channels, channels, start + 1), axis=1), start + 1, size

    def step_rearrange(self, x, channels, size):
        if self.choose(True, False):
            return self.net.op("Transpose", x, perm=[0, 1, 3, 2]), channels, self.new_size()
        flat = self.net.op("Reshape", x, self.choose([0, -1], [0, channels, -1], [-1]))
        return self.net.op("Reshape", self.quantized(flat), self.net.op("Shape", x)), channels, size

    def step_resize(self, x, channels, size):
        if self.choose(True, False):
            return (
                self.net.op("Pad", x, [0, 0, 1, 0, 0, 0, 2, 1], mode=self.choose("constant", "edge")),
                channels,
                self.new_size(),
            )
        y = self.net.op("Resize", x, None, f32([1, 1, 2, 1.5]), mode=self.choose("nearest", "linear"))
        return y, channels, self.new_size()


def check_random_graph(seed, thorough, kind=RandomGraph):
    """Where the outputs differ from the oracle's at all, or if `thorough`, every kernel must pass the verdict."""
    graph = kind(seed)
    session = qdq_ep.InferenceSession(graph.model, placement="qdq" if seed % 8 == 0 else "all")
    for feed in graph.feeds():  # so that the last shape may meet a program that was traced for another
        outputs = session.run(None, feed)
        assert any(step.run for step in session.engine.latest.steps)
        assert [step.reason for step in session.engine.latest.steps if step.reason] == []
        assert not session.engine.latest.refused
    for ours, expected in zip(outputs, oracle(graph.model, feed), strict=True):
        assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
        thorough |= not np.allclose(ours, expected, rtol=1e-6, atol=1e-6)
    if thorough:
        checks = verify(session.engine, feed).checks
        assert checks
        assert [check for check in checks if not check.passed] == []
