"""The operations a second of a square MatMulInteger whose operands and result stay on the GPU.

    python -m benchmarks.large_product --size 4096

A right operand that varies is packed on every run, and unsigned codes on the left also need its columns' sums.
"""

import argparse

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import qdq_ep
from qdq_ep.ort.opening import make_model
from qdq_ep.tools.stopwatch import WARM_UP_SECONDS, repeat

_RUNS_TO_A_WAIT = 50


def _operations_a_second(size: int, left: type, is_right_constant: bool, seconds: float) -> float:
    shape, random = (size, size), np.random.default_rng(0)
    a, b = random.integers(0, 256, (2, *shape), np.uint8)
    fed: dict[str, np.ndarray] = {"a": a.view(left), "b": b.view(np.int8)}
    constants = [numpy_helper.from_array(fed.pop("b"), "b")] if is_right_constant else []
    inputs = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), shape) for n, x in fed.items()]
    output = helper.make_tensor_value_info("y", TensorProto.INT32, shape)
    product = helper.make_node("MatMulInteger", ["a", "b"], ["y"])
    model = make_model(helper.make_graph([product], "product", inputs, [output], constants), {"": 21})
    session = qdq_ep.InferenceSession(model.SerializeToString(), placement="all")
    device, binding = session.engine.device, session.io_binding()
    assert device
    for name, array in fed.items():
        binding.bind_ortvalue_input(name, qdq_ep.OrtValue.ortvalue_from_numpy(array, "wgpu"))
    binding.bind_ortvalue_output("y", qdq_ep.OrtValue.ortvalue_from_shape_and_type(shape, np.int32, "wgpu"))

    def runs() -> None:
        for _ in range(_RUNS_TO_A_WAIT):
            session.run_with_iobinding(binding)
        device.wait()

    runs()
    repeat(runs, 1, WARM_UP_SECONDS)
    return 2 * size**3 * _RUNS_TO_A_WAIT / float(np.median(repeat(runs, 3, seconds)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=0.5)
    arguments = parser.parse_args()
    for left in np.int8, np.uint8:
        for is_constant in True, False:
            rate = _operations_a_second(arguments.size, left, is_constant, arguments.seconds)
            print(f"{left.__name__} by {'constant' if is_constant else 'varying'} int8: {rate / 1e12:.0f} TOP/s")


if __name__ == "__main__":
    main()
