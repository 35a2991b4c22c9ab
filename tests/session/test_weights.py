"""Large weights: how they reach onnxruntime, what the host holds of them, and files or options that change them."""

import gc
import io
import os
import tempfile
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper
from support import Net, assert_identical, assert_on_gpu, check, check_exact, f32, kernels, oracle, weight_bytes

from qdq_ep import InferenceSession, ModelError, RunOptions, SessionOptions
from qdq_ep.cpu import ort, saturation
from qdq_ep.graph import graph as graph_module
from qdq_ep.graph import weights, wire
from qdq_ep.ort.options import DATA_FOLDER
from qdq_ep.runtime.engine import Engine
from qdq_ep.runtime.settings import Settings

WIDTH = 1024  # so that a matrix is large enough for a temporary file
pytestmark = pytest.mark.filterwarnings("ignore:.*software adapter")
PLACEMENTS = pytest.mark.parametrize("placement", ["auto", "all", "qdq"])


def layers(count=1, seed=0):
    """Exact in float32 and on any CPU. Its matrices are named w0, w1 and so on."""
    net = Net(seed=seed)
    x = net.input(np.eye(2, WIDTH, dtype=f32), name="x")
    for index in range(count):
        w = net.constant(net.rng.integers(-60, 61, (WIDTH, WIDTH), np.int8), f"w{index}")
        x = net.op("MatMul", net.qdq(x, 1), net.dq(w, 1, np.int8(0)))
    return net, net.model(x)


def save(model, folder, external=True):
    folder.mkdir(exist_ok=True)
    onnx.save(onnx.load_from_string(model), folder / "m.onnx", save_as_external_data=external, location="w.bin")
    return folder / "m.onnx"


def on_cpu(source):
    engine = Engine(graph_module.Graph(source), Settings(cpu_only="under test"))
    engine.open_cpu_islands()
    return engine


def test_weights_of_any_size_are_constants_to_onnxruntime(tmp_path):
    """As inputs they would not be prepacked, and float16 MatMulNBits would take another, less exact, path."""
    net = Net()
    inputs = net.codes((4096, 32, 16)), (net.normal(4096 * 32) / 50).astype(np.float16)
    x = net.input(net.normal(3, WIDTH).astype(np.float16))
    y = net.op("MatMulNBits", x, *inputs, K=WIDTH, N=4096, block_size=32, accuracy_level=4, domain="com.microsoft")
    path = save(net.model(y), tmp_path)
    engine = on_cpu(path)
    assert_identical(engine.run(net.feed)[0], onnxruntime.InferenceSession(path).run(None, net.feed)[0])
    assert [edge.name for edge in engine.cpu_islands.opened[0].sessions[0].get_inputs()] == [x]


def test_large_weights_of_a_subgraph_and_of_narrow_types():
    inner, net = Net(), Net()
    table = inner.constant(inner.rng.integers(-8, 8, (3001, 777)).astype(ml_dtypes.int4), "table")
    branch = onnx.load_from_string(inner.model(inner.dq(table, 0.5, None))).graph
    branch.node[0].output[0] = branch.output[0].name = "inner"
    model = net.model(net.op("Neg", net.op("If", net.input(True), then_branch=branch, else_branch=branch)))
    (y,) = on_cpu(model).run(net.feed)
    assert_identical(y, -(numpy_helper.to_array(inner.initializers[0]).astype(f32) * f32(0.5)))


def test_no_temporary_file_is_left_and_none_is_needed(tmp_path, monkeypatch):
    net, model = layers(2)
    for folder in (tmp_path, tmp_path / "missing"):
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        assert_identical(on_cpu(model).run(net.feed)[0], oracle(model, net.feed)[0])
        assert list(tmp_path.iterdir()) == []


def test_weights_that_would_saturate_are_handed_over_unsigned(monkeypatch):
    monkeypatch.setattr(ort, "saturates", lambda: True)
    net, weights = Net(), np.full((WIDTH, 256), 127, np.int8)
    x = net.input(np.full((2, WIDTH), 255, np.uint8))
    products = (
        net.op("MatMulInteger", x, weights),
        net.op("MatMul", net.dq(x, 1, None), net.dq(weights, [1] * 256, None)),
    )
    engine = on_cpu(net.model(*products))
    assert len(saturation.shifted_weights(engine.graph, engine.graph.nodes)) == 2
    assert all((result == 255 * 127 * WIDTH).all() for result in engine.run(net.feed))
    kept = [engine.graph.constant(value) for value in saturation.shifted_weights(engine.graph, engine.graph.nodes)]
    assert all(np.array_equal(array, weights) for array in kept)
    assert saturation.may_saturate(engine.graph) and not saturation.may_saturate(graph_module.Graph(layers()[1]))


def test_unsigned_weights_leave_nothing_for_onnxruntime_to_warn_of(monkeypatch, capfd):
    monkeypatch.setattr(ort, "saturates", lambda: True)
    net, weights = Net(), np.full((WIDTH, 256), 127, np.int8)
    y = net.op("MatMulInteger", net.input(np.full((2, WIDTH), 255, np.uint8)), weights, None, np.int8(1))
    engine = Engine(graph_module.Graph(net.model(y)), Settings(options=SessionOptions(), cpu_only="under test"))
    assert (engine.run(net.feed)[0] == 255 * 126 * WIDTH).all()
    assert capfd.readouterr().err == ""


def traced_peak(work):
    """The most bytes that Python and numpy held at once, and those that they still hold."""
    gc.collect()
    tracemalloc.start()
    try:
        kept = work()  # noqa: F841
        held, peak = tracemalloc.get_traced_memory()
        return peak, held
    finally:
        tracemalloc.stop()


@PLACEMENTS
@pytest.mark.parametrize("external", [False, True])
def test_the_host_holds_one_copy_at_most_and_none_once_closed(tmp_path, monkeypatch, placement, external):
    monkeypatch.setattr(graph_module, "_FOLDED_BYTES", 0)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    net, model = layers(24)
    path = save(model, tmp_path, external)

    def open_run_and_close():
        with InferenceSession(path, placement=placement) as session:
            session.run(None, net.feed)
        return session

    open_run_and_close()  # so that the imports and shaders are not counted
    peak, held = traced_peak(open_run_and_close)
    assert peak < (0.45 if external else 1.45) * len(model)
    assert held < 0.15 * len(model)


@pytest.mark.parametrize("placement", ["all", "qdq"])
def test_large_folded_weights_are_computed_when_read(monkeypatch, placement):
    monkeypatch.setattr(graph_module, "_FOLDED_BYTES", 0)
    net = Net()
    w = net.qdq(net.op("Transpose", net.op("Mul", net.normal(300, 200), net.op("Neg", f32(2)))), 1, np.int8(0))
    model = net.model(net.op("MatMul", net.dq(net.input(np.eye(2, 200, dtype=np.uint8)), 1, None), w))
    session = InferenceSession(model, placement=placement)
    assert len(session.engine.graph.deferred) >= 2
    assert_identical(session.run(None, net.feed)[0], oracle(model, net.feed)[0])
    if placement == "all":
        assert_on_gpu(session)


def overwrite(file):
    """In place, with its size and times as they were."""
    before = file.stat()
    file.write_bytes(bytes(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {"overwritten": overwrite, "truncated": lambda file: file.write_bytes(b"")}


@PLACEMENTS
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("has_run", [False, True])
def test_external_data_that_changes(tmp_path, placement, change, has_run):
    net, model = layers()
    session = InferenceSession(save(model, tmp_path), placement=placement)
    for _ in range(2 * has_run):
        session.run(None, net.feed)
    CHANGES[change](tmp_path / "w.bin")
    try:
        assert_identical(session.run(None, net.feed)[0], oracle(model, net.feed)[0])
    except ModelError as error:
        assert not has_run and "'w.bin' has changed since the model was opened" in str(error)


@pytest.mark.parametrize("changed", [None, 0, 700_000, WIDTH * WIDTH - 1])
def test_threads_share_the_reading_of_a_large_tensor(tmp_path, monkeypatch, changed):
    monkeypatch.setattr(weights, "_PIECE", 10_000)
    net, model = layers()
    session = InferenceSession(save(model, tmp_path), placement="all")
    if changed is None:
        assert_identical(session.run(None, net.feed)[0], oracle(model, net.feed)[0])
        assert_on_gpu(session)
    else:
        np.memmap(tmp_path / "w.bin")[changed] ^= 1
        with pytest.raises(ModelError, match="has changed since the model was opened"):
            session.run(None, net.feed)


@pytest.mark.parametrize("change", CHANGES)
def test_a_table_that_onnxruntime_maps_is_a_copy(tmp_path, change):
    net = Net()
    table = net.normal(WIDTH, WIDTH)
    engine = on_cpu(save(net.model(net.op("Gather", table, net.input([7]))), tmp_path))
    CHANGES[change](tmp_path / "w.bin")
    assert_identical(engine.run(net.feed)[0], table[7:8])


@PLACEMENTS
@pytest.mark.parametrize("external", [False, True])
def test_the_files_may_be_deleted_and_the_models_own_overwritten(tmp_path, placement, external):
    net, model = layers()
    session = InferenceSession(path := save(model, tmp_path, external), placement=placement)
    overwrite(path)
    for file in tmp_path.iterdir():
        file.unlink()
    assert_identical(session.run(None, net.feed)[0], oracle(model, net.feed)[0])


def test_a_model_is_parsed_as_protobuf_parses_it():
    net, big = Net(), numpy_helper.from_array(np.arange(20_000, dtype=f32), "big")
    typed = helper.make_tensor("typed", TensorProto.FLOAT, [20_000], range(20_000))
    branch = helper.make_graph([], "branch", [], [], [big, typed])
    net.initializers.append(big)
    data = net.model(net.op("Constant", value=big), net.op("If", "c", then_branch=branch, alpha=1.5, axis=-1))
    proto, detached = wire.parse(io.BytesIO(data))
    inner = next(attribute.g for attribute in proto.graph.node[1].attribute if attribute.HasField("g"))
    for tensor in (proto.graph.initializer[0], proto.graph.node[0].attribute[0].t, inner.initializer[0]):
        tensor.raw_data = detached[int(tensor.external_data[1].value)].tobytes()
        tensor.ClearField("external_data"), tensor.ClearField("data_location")
    assert len(detached) == 3 and proto == onnx.load_from_string(data)
    for length in range(100, len(data) - 100, 4999):
        with pytest.raises(DecodeError):
            wire.parse(io.BytesIO(data[:length]))


def test_a_large_tensor_of_the_wrong_size_is_refused():
    proto = onnx.load_from_string(layers()[1])
    proto.graph.initializer[0].dims[0] += 1
    with pytest.raises(ModelError, match="tensor 'w0' is damaged"):
        InferenceSession(proto.SerializeToString(), placement="all")


class Replaced:
    """A model of two matrices, and its twin with another second one, given through the options in each way."""

    def __init__(self, folder):
        self.net, model = layers(2)
        self.path, twin = save(model, folder / "old"), onnx.load_from_string(model)
        self.new = self.net.rng.integers(-60, 61, (WIDTH, WIDTH), np.int8)
        next(t for t in twin.graph.initializer if t.name == "w1").raw_data = self.new.tobytes()
        self.folder = save(twin.SerializeToString(), folder / "new").parent
        (self.expected,) = oracle(twin.SerializeToString(), self.net.feed)
        assert (self.expected != oracle(model, self.net.feed)[0]).any()
        self.value, self.data = onnxruntime.OrtValue.ortvalue_from_numpy(self.new), (self.folder / "w.bin").read_bytes()

    def initializer(self, options):
        options.add_initializer("w1", self.value)

    def external(self, options):
        options.add_external_initializers(["w1"], [self.value])

    def in_memory(self, options):
        options.add_external_initializers_from_files_in_memory(["w.bin"], [self.data], [len(self.data)])
        self.path.with_name("w.bin").unlink()

    def in_folder(self, options):
        options.add_session_config_entry(DATA_FOLDER, str(self.folder))
        self.path = self.path.read_bytes()

    def external_beside_a_folder(self, options):
        self.external(options)
        options.add_session_config_entry(DATA_FOLDER, str(self.path.parent))


@PLACEMENTS
@pytest.mark.parametrize("way", ["initializer", "external", "in_memory", "in_folder", "external_beside_a_folder"])
def test_weights_that_the_options_replace(tmp_path, placement, way):
    replaced, options = Replaced(tmp_path), SessionOptions()
    options.intra_op_num_threads = 2
    getattr(replaced, way)(options)
    for _ in range(2):  # the options serve again
        session = InferenceSession(replaced.path, options, placement=placement)
        assert_identical(session.run(None, replaced.net.feed)[0], replaced.expected)
    assert session.get_session_options() is options
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert all(island.options.intra_op_num_threads == 2 for island in session.engine.cpu_islands.opened)
    if placement == "all":
        assert_on_gpu(session)


def test_a_replaced_scale(net):
    model, options = (
        net.model(net.op("DequantizeLinear", net.input(np.uint8([3])), net.constant(f32(1), "s"))),
        SessionOptions(),
    )
    options.add_initializer("s", value := onnxruntime.OrtValue.ortvalue_from_numpy(np.array(2, f32)))
    assert InferenceSession(model, options, placement="all").run(None, net.feed)[0] == 3 * value.numpy()


def test_an_external_replacement_that_onnxruntime_refuses_is_refused(tmp_path):
    replaced, options = Replaced(tmp_path), SessionOptions()
    options.add_external_initializers(["w9"], [replaced.value])
    with pytest.raises(ModelError, match="w9"):
        InferenceSession(replaced.path, options, placement="all")


@PLACEMENTS
@pytest.mark.parametrize("way", ["plain", "another name", "unused files", "unused folder"])
def test_options_that_replace_nothing(tmp_path, placement, way):
    (net, model), options = layers(), SessionOptions()
    value = onnxruntime.OrtValue.ortvalue_from_numpy(net.normal(2))
    if way == "another name":
        options.add_initializer("elsewhere", value)
    elif way == "unused files":
        options.add_external_initializers_from_files_in_memory(["other.bin"], [b"1234"], [4])
    elif way == "unused folder":
        options.add_session_config_entry(DATA_FOLDER, str(tmp_path))
    session = InferenceSession(model, options, placement=placement)
    assert_identical(session.run(None, net.feed)[0], oracle(model, net.feed)[0])


def test_the_cpu_fallback_may_be_forbidden_where_the_gpu_takes_everything():
    (net, model), options = layers(), SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = InferenceSession(model, options, placement="all")
    session.run(None, net.feed)
    assert_on_gpu(session)


@PLACEMENTS
def test_a_lora_adapter_in_the_run_options(tmp_path, net, placement):
    net.input(f32([0, 0]), name="lora")
    net.constant(net.feed.pop("lora"), "lora")
    model = net.model(net.op("Sin", net.op("Add", net.dq(net.input(np.uint8([1, 2])), 1, None), "lora")))
    file, adapter, run_options = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter(), RunOptions()
    file.set_parameters({"lora": onnxruntime.OrtValue.ortvalue_from_numpy(new := f32([3, 5]))})
    file.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    session = InferenceSession(model, placement=placement)
    np.testing.assert_allclose(session.run(None, net.feed, run_options)[0], np.sin([1, 2]), rtol=1e-6)
    run_options.add_active_adapter(adapter)
    np.testing.assert_allclose(session.run(None, net.feed, run_options)[0], np.sin([1, 2] + new), rtol=1e-6)


@pytest.mark.parametrize("use", ["two products", "equal copies", "tied in float", "tied in integers"])
def test_a_weight_that_two_nodes_share_is_on_the_gpu_once(use):
    net = Net()
    codes = net.codes((WIDTH, WIDTH))
    w, ids = net.constant(codes), net.input([3, 7])
    if use.startswith("tied"):
        rows, transposed = net.op("Gather", w, ids), net.op("Transpose", w)
        y = (
            net.op("MatMulInteger", rows, transposed)
            if "integers" in use
            else net.op("MatMul", net.op("Relu", net.dq(rows)), net.dq(transposed))
        )
    else:
        y = net.activations(2, WIDTH)
        for operand in (w, w if use == "two products" else codes):
            y = net.qdq(net.op("MatMul", y, net.dq(operand, 0.001)))
    session = check(net.model(y), net.feed)
    assert codes.size <= weight_bytes(*session.engine.gpu_islands) < 1.1 * codes.size


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_a_table_past_the_binding_limit_is_split(net, small_bindings, dtype):
    table = (net.normal(4001, 96) * 30).astype(dtype)
    ids = net.input(np.concatenate([net.rng.integers(-4001, 4001, 60), [0, -1, 4000, 596]]).reshape(2, -1))
    check_exact(net.model(net.op("Gather", table, ids)), net.feed)


def test_a_quantized_table_past_the_binding_limit_is_split(net, small_bindings):
    inputs = net.codes((3000, 64)), net.input(net.rng.integers(0, 3000, (2, 30))), net.normal(3000, 4)
    check_exact(net.model(net.op("GatherBlockQuantized", *inputs, block_size=32, domain="com.microsoft")), net.feed)


@pytest.mark.parametrize("form", ["float", "qdq", "integer", "blocked"])
def test_a_matrix_past_the_binding_limit_is_split(net, small_bindings, form):
    if form == "float":
        y = net.op("Gemm", net.input(net.normal(3, 70)), net.normal(1001, 70), net.normal(1001), transB=1)
    elif form == "qdq":
        y = net.q(net.op("Gemm", net.activations(3, 70), net.weights(70, 2001, axis=1), net.normal(2001)))
    elif form == "integer":
        y = net.op("MatMulInteger", net.input(net.codes((3, 70))), net.codes((70, 2001)), None, net.codes(2001))
    else:
        weights = net.op("DequantizeLinear", net.codes((96, 1501), np.int8), net.normal(3, 1501), axis=0, block_size=32)
        y = net.op("MatMul", net.input(net.normal(3, 96)), weights)
    assert sum(name.startswith("matmul") for name in kernels(check(net.model(y), net.feed))) > 2


def test_a_split_table_and_its_tied_product_share_their_parts(net, small_bindings):
    table = net.constant(values := net.normal(1000, 64))
    y = net.op("MatMul", net.op("Gather", table, net.input([3, 999])), net.op("Transpose", table))
    assert weight_bytes(*check(net.model(y), net.feed).engine.gpu_islands) == values.nbytes
