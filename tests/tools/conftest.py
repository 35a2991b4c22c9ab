from typing import NamedTuple

import pytest
from onnxruntime import quantization
from support import Net

from qdq_ep.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def saved(tmp_path):
    def save(model, name="model.onnx"):
        (tmp_path / name).write_bytes(model)
        return tmp_path / name

    return save


@pytest.fixture(scope="session")
def split_model():
    """Builds quantized work on both sides of an op that has no kernel. Returns the model and its feed."""

    def build(blocker="blocker", product="product"):
        net = Net()
        x = net.qdq(net.input(net.normal(4, 32), ["batch", 32], "x"))
        x = net.qdq(net.op("MatMul", x, net.weights(32, 16, axis=1), name=product))
        x = net.op("LpNormalization", x, axis=1, name=blocker)
        return net.model(net.qdq(x, 0.1)), net.feed

    return build


class Rows(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


class Cnn:
    """A small float CNN with Relus, some inputs, and onnxruntime's quantizer."""

    def __init__(self, folder):
        net = Net(opset=17)
        x = net.input(net.normal(1, 4, 8, 8), ["batch", 4, 8, 8], "image")
        for index in range(4):
            weights = net.constant(net.normal(4, 4, 3, 3) / 4, f"weights{index}")
            x = net.op("Conv", x, weights, net.normal(4) / 10, pads=[1] * 4, name=f"conv{index}")
            x = net.op("Relu", x, name=f"relu{index}") if index < 3 else x
        self.folder, self.original = folder, folder / "float.onnx"
        self.original.write_bytes(net.model(x))
        self.feeds = [{"image": net.normal(2, 4, 8, 8)} for _ in range(4)]
        self.quantized = self.quantize("qdq")

    def reader(self):
        return Rows(self.feeds)

    def quantize(self, name, **options):
        path = self.folder / f"{name}.onnx"
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8, **options}
        quantization.quantize_static(self.original, path, self.reader(), **options)
        return path


@pytest.fixture(scope="session")
def cnn(tmp_path_factory):
    return Cnn(tmp_path_factory.mktemp("cnn"))
