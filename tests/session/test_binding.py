import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from support import Net, assert_identical, assert_on_gpu, f32, oracle

from qdq_ep import InferenceSession, InputError, OrtValue
from qdq_ep.gpu.device import Device
from qdq_ep.gpu.resident import GpuArray


def one_node(op, example):
    net = Net()
    model = net.model(getattr(net, op)(net.input(example, name="x")))
    return InferenceSession(model, placement="all"), model


def run_bound(session, value):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output(session.get_outputs()[0].name, "wgpu")
    session.run_with_iobinding(binding)
    assert_on_gpu(session)
    return binding.get_outputs()[0]


def test_values_pass_between_runs_and_models_without_crossing_the_bus(net, monkeypatch):
    x = net.normal(5, 3)
    (encoder, encoding), (decoder, decoding) = one_node("q", x), one_node("dq", net.codes((5, 3)))
    value = OrtValue.ortvalue_from_numpy(x, "wgpu")
    value = run_bound(decoder, run_bound(encoder, value))
    with monkeypatch.context() as patched:
        patched.setattr(GpuArray, "__array__", lambda *_, **__: pytest.fail("read back"))
        patched.setattr(Device, "write", lambda *_: pytest.fail("uploaded"))
        for _ in range(3):
            value = run_bound(decoder, run_bound(encoder, value))
    encoder.close(), decoder.close()
    assert value.is_resident
    assert (value.device_name(), value.shape(), value.data_type()) == ("wgpu", [5, 3], "tensor(float)")
    assert_identical(value.numpy(), oracle(decoding, {"x": oracle(encoding, {"x": x})[0]})[0])


def test_a_later_run_leaves_earlier_outputs_alone(session, net, assert_right):
    binding, feeds, results = session.io_binding(), [net.normal(rows, 4) for rows in (3, 3, 0, 7)], []
    binding.bind_output("codes", "cuda")
    binding.bind_output("flipped")
    for x in feeds:
        binding.bind_cpu_input("x", x)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert_right(binding.copy_outputs_to_cpu(), x)
        results.append(binding.get_outputs())
    for (codes, flipped), x in zip(results, feeds):
        assert (codes.is_resident, flipped.device_name()) == (True, "cpu")
        assert_right([codes.numpy(), flipped.numpy()], x)


@pytest.mark.parametrize("where", ["cpu", "wgpu"])
def test_values_that_are_bound_once_are_updated_in_place(session, net, assert_right, where):
    x = OrtValue.ortvalue_from_shape_and_type([3, 4], np.float32, where)
    codes, flipped = (OrtValue.ortvalue_from_shape_and_type([3, 4], np.uint8, where) for _ in range(2))
    binding = session.io_binding()
    binding.bind_input("x", x.device_name(), 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("codes", codes.device_name(), 0, codes.element_type(), codes.shape(), codes.data_ptr())
    binding.bind_ortvalue_output("flipped", flipped)
    for data in (net.normal(3, 4), net.normal(3, 4)):
        x.update_inplace(data)
        session.run_with_iobinding(binding)
        assert_right([codes.numpy(), flipped.numpy()], data)
    assert x.is_resident == codes.is_resident == (where == "wgpu")


def test_onnxruntimes_own_values_are_taken_too(session, net, assert_right):
    x = onnxruntime.OrtValue.ortvalue_from_numpy(net.feed["x"])
    outputs = [onnxruntime.OrtValue.ortvalue_from_shape_and_type([3, 4], np.uint8) for _ in range(2)]
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    for name, value in zip(["codes", "flipped"], outputs):
        binding.bind_ortvalue_output(name, value)
    session.run_with_iobinding(binding)
    assert_right([value.numpy() for value in outputs], net.feed["x"])
    assert_right([value.numpy() for value in session.run_with_ort_values(None, {"x": x})], net.feed["x"])


def test_run_takes_a_value_on_the_gpu_and_gives_arrays(net):
    x = net.input(net.normal(4), name="x")
    model = net.model(x, net.q(x), net.op("LpNormalization", x, axis=0))
    outputs = InferenceSession(model, placement="all").run(None, {x: OrtValue.ortvalue_from_numpy(net.feed[x], "wgpu")})
    for ours, expected in zip(outputs, oracle(model, net.feed), strict=True):
        assert type(ours) is np.ndarray
        assert_identical(ours, expected)


@pytest.mark.parametrize(
    ("array", "is_resident"),
    [
        (np.array([-8, 7, 1], ml_dtypes.int4), True),
        (np.array(1.5, ml_dtypes.bfloat16), True),
        (np.zeros((0, 2), f32), True),
        (np.arange(6, dtype=">i4").reshape(2, 3).T, True),
        (np.array([-5, 5]), True),
        (np.array([2**40]), False),
        (np.array([0.1]), False),
    ],
)
def test_a_value_for_the_gpu_is_an_exact_copy(array, is_resident):
    source = array.copy()
    value = OrtValue.ortvalue_from_numpy(source, "wgpu")
    source[...] = 0
    assert value.is_resident == is_resident
    assert (value.numpy().dtype.name, value.numpy().tolist()) == (array.dtype.name, array.tolist())


def test_a_value_frees_its_memory_with_its_last_reference(device):
    value = OrtValue.ortvalue_from_numpy(np.ones(1000, f32), "wgpu")
    before, size = device.allocated_bytes, value.tensor_size_in_bytes()
    value.data_ptr()
    del value
    assert device.allocated_bytes <= before - size == before - 4000


def test_misuse_is_a_clear_error(session, two_islands, net):
    binding = session.io_binding()
    small = OrtValue.ortvalue_from_shape_and_type([1, 4], np.uint8, "wgpu")

    def run_into_small():
        binding.bind_cpu_input("x", net.feed["x"])
        binding.bind_ortvalue_output("codes", small)
        session.run_with_iobinding(binding)

    for call, message in [
        (lambda: binding.bind_cpu_input("y", net.feed["x"]), "no input 'y'"),
        (lambda: binding.bind_output("code"), "did you mean 'codes'"),
        (lambda: binding.bind_output("codes", "tpu"), "device_type is 'tpu'"),
        (lambda: binding.bind_input("x", "cuda", 0, np.float32, [3, 4], 4096), "another library's GPU memory"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, [3, 4], 0), "null"),
        (binding.get_outputs, "until it has run"),
        (lambda: session.run_with_iobinding(binding), "no output is bound"),
        (lambda: InferenceSession(two_islands, placement="all").run_with_iobinding(binding), "another session"),
        (lambda: small.update_inplace(np.ones((1, 4), f32)), r"float32 \[1, 4\], not uint8"),
        (run_into_small, r"output 'codes' is uint8 \[3, 4\], not uint8 \[1, 4\]"),
        (lambda: OrtValue.ortvalue_from_shape_and_type([2**50], np.uint8), "GiB of memory"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
