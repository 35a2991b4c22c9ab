"""Random graphs that are mostly float, half of them in float16, with attention, fused ops and glue."""

import ml_dtypes
import numpy as np
from random_graphs import RandomGraph
from support import Net, f32

MS = "com.microsoft"


class HalfNet(Net):
    """What would be float32 is float16."""

    def normal(self, *shape):
        return super().normal(*shape).astype(np.float16)

    def constant(self, value, name=None):
        value = np.asarray(value)
        return super().constant(value.astype(np.float16) if value.dtype == f32 else value, name)


class RandomFloatGraph(RandomGraph):
    quantized_share = 0.25

    def __init__(self, seed):
        super().__init__(seed, (HalfNet if seed % 2 else Net)(seed=seed))

    def quantized(self, x):
        kind = self.choose("byte", "byte", "word", "float8")
        if kind == "byte":
            return super().quantized(x)
        return self.net.qdq(x, *((0.002, np.uint16(30000)) if kind == "word" else (0.1, ml_dtypes.float8_e4m3fn(0))))

    def filters(self, *shape, axis=0):
        plain = self.net.normal(*shape) * f32(1 / np.sqrt(np.prod(shape) / shape[axis]))
        return self.choose(plain, plain, self.net.weights(*shape, axis=axis))

    def along_channels(self, x, build):
        y = build(self.net.op("Transpose", x, perm=[0, 2, 3, 1]))
        return self.net.op("Transpose", y, perm=[0, 3, 1, 2])

    def step_conv_again(self, x, channels, size):
        groups = self.choose(1, 1, channels, 2 - channels % 2)
        outputs, kernel, dilation = groups * self.choose(1, 3, 4), self.choose(1, 3), self.choose(1, 2)
        window = {"group": groups, "dilations": [dilation, 1], "pads": [kernel // 2 * dilation, kernel // 2] * 2}
        w, bias = self.filters(outputs, channels // groups, kernel, kernel), self.choose(None, self.net.normal(outputs))
        return self.net.op("Conv", x, w, bias, **window), outputs, size

    def step_conv_in_one_dimension(self, x, channels, size):
        line = self.net.op("Reshape", x, [0, 0, -1])
        y = self.net.op("Conv", line, self.filters(channels, channels, 5), pads=[3, 1])
        return self.net.op("Reshape", y, self.net.op("Shape", x)), channels, size

    def step_conv_transpose(self, x, channels, size):
        w = self.filters(channels, 3, self.choose(1, 2, 3), 3, axis=self.choose(0, 1))
        y = self.net.op("ConvTranspose", x, w, strides=[self.choose(1, 2), self.choose(1, 2)], pads=[0, 1, 0, 0])
        return y, 3, self.new_size()

    def step_matmul(self, x, channels, size):
        net, outputs, blocks = self.net, self.choose(3, 8), -(-channels // 16)
        packed = net.codes((outputs, blocks, 8)), net.normal(outputs, blocks) * f32(0.05)
        product = self.choose(
            lambda rows: net.op("MatMul", rows, self.filters(channels, outputs, axis=1)),
            lambda rows: net.op("MatMulNBits", rows, *packed, K=channels, N=outputs, block_size=16, domain=MS),
        )
        return self.along_channels(x, product), outputs, size

    def step_masked_attention(self, x, channels, size):
        net = self.net
        queries, keys, values = (
            net.op("Reshape", y, [0, 0, -1]) for y in (x, self.like(channels, size), self.like(channels, size))
        )
        scores = net.op("Mul", net.op("MatMul", net.op("Transpose", queries, perm=[0, 2, 1]), keys), f32(0.1))
        marks = net.op("ReduceMean", keys, [1])
        mask = self.choose("none", "added", "chosen")
        if mask == "added":
            scores = net.op("Add", scores, marks)
        elif mask == "chosen":
            scores = net.op("Where", net.op("Less", marks, f32(0)), f32(-1e4), scores)
        mixed = net.op("MatMul", net.op("Softmax", scores), net.op("Transpose", values, perm=[0, 2, 1]))
        return net.op("Reshape", net.op("Transpose", mixed, perm=[0, 2, 1]), net.op("Shape", x)), channels, size

    def step_fused_normalization(self, x, channels, size):
        net, gain, bias = self.net, self.net.normal(channels), self.net.normal(channels)
        if self.choose(True, False):
            return net.op("InstanceNormalization", x, gain, bias, epsilon=0.01), channels, size
        op_type = self.choose("SimplifiedLayerNormalization", "LayerNormalization")
        return self.along_channels(x, lambda rows: net.op(op_type, rows, gain, axis=-1, epsilon=0.01)), channels, size

    def step_glue(self, x, channels, size):
        net, axis = self.net, int(self.rng.integers(1, 4))
        build = self.choose(
            lambda: net.op(self.choose("Sin", "Cos", "Elu", "Mish", "Atan"), x),
            lambda: net.op("CumSum", x, np.int64(axis), reverse=self.choose(0, 1), exclusive=self.choose(0, 1)),
            lambda: net.op("Trilu", x, np.int64(self.choose(-1, 0, 2)), upper=self.choose(0, 1)),
            lambda: net.op("Sub", x, net.op("GatherElements", x, net.op("ArgMax", x, axis=axis), axis=axis)),
        )
        return build(), channels, size

    def step_resize(self, x, channels, size):
        return self.net.op("Tile", x, [1, 1, self.choose(1, 2), 2]), channels, self.new_size()
