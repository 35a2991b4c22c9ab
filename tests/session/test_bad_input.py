"""Each fault is a typed exception of one line that names the file or input, and odd but sound input just works."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support import Net, assert_identical, assert_on_gpu, f32, kernels

from qdq_ep import InferenceSession, InputError, ModelError

# `auto` leaves a tiny model to onnxruntime, so the two cover both routes.
PLACEMENTS = pytest.mark.parametrize("placement", ["all", "auto"])
pytestmark = pytest.mark.filterwarnings("ignore:qdq_ep runs everything on the CPU")


def assert_refused(path, cause, placement="all"):
    with pytest.raises(ModelError, match=cause) as caught:
        InferenceSession(path, placement=placement)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)


@pytest.fixture
def path(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    return folder / "réseau 1.onnx"


def save_external(model, path, location="data.bin"):
    """Returns the data's path. The model then names `location`, whether or not the data is there."""
    onnx.save(onnx.load_from_string(model), path, save_as_external_data=True, size_threshold=0, location="data.bin")
    proto = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(proto.SerializeToString())
    return path.with_name("data.bin")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>Not found</title>", "not an ONNX model"),
        (b"\x14\0\0\0ORTM\0\0", r"\.ort format"),
    ],
)
def test_files_that_are_no_model(path, content, cause):
    path.write_bytes(content)
    assert_refused(path, cause)


def test_a_missing_file_and_a_folder(path):
    assert_refused(path, "No such file")
    assert_refused(path.parent, "directory|denied")


def test_a_file_that_is_cut_anywhere(two_islands, path):
    for length in range(1, len(two_islands)):
        path.write_bytes(two_islands[:length])
        assert_refused(path, "cut short")


def test_external_data_that_is_missing_or_cut(two_islands, path):
    data = save_external(two_islands, path)
    with pytest.raises(ModelError, match="only if the model is given by its path"):
        InferenceSession(path.read_bytes())
    data.write_bytes(data.read_bytes()[:-1])
    assert_refused(path, "'data.bin' is cut short")
    data.unlink()
    assert_refused(path, "'data.bin' is missing")


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_models_folder(two_islands, path, tmp_path, way):
    outside = tmp_path / "outside.bin"
    location = {"relative": "../outside.bin", "absolute": str(outside), "link": "link.bin"}[way]
    save_external(two_islands, path, location).rename(outside)
    path.with_name("link.bin").symlink_to(outside)
    assert_refused(path, "outside the model's folder")


def test_a_hugging_face_cache_with_spaces_and_accents(two_islands, path, tmp_path, net, assert_right):
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    for index, file in enumerate([save_external(two_islands, path), path]):
        file.symlink_to(file.rename(blobs / f"{index:064x}"))
    session = InferenceSession(str(path), placement="all")
    assert_right(session.run(None, net.feed), net.feed["x"])
    assert kernels(session)


def test_a_model_over_2_gb(net, path):
    """The file is sparse, and only its last rows are read."""
    rows, width = 2**19 + 8, 4096
    table = TensorProto(
        name="table", data_type=TensorProto.UINT8, dims=[rows, width], data_location=TensorProto.EXTERNAL
    )
    table.external_data.add(key="location", value="table.bin")
    net.initializers.append(table)
    last = net.codes((2, width))
    with path.with_name("table.bin").open("wb") as file:
        file.seek((rows - 2) * width)
        file.write(last.tobytes())
    path.write_bytes(net.model(net.dq(net.op("BitwiseNot", net.op("Gather", "table", net.input([-2, -1]))), 1, None)))
    session = InferenceSession(path, placement="all")
    assert_identical(session.run(None, net.feed)[0], (~last).astype(f32))
    assert kernels(session)


def broken(fault):
    net = Net(onnx.defs.onnx_opset_version() + 1 if fault == "opset" else 21)
    x = net.input(net.normal(2, 6), ["n", 6])
    y = {
        "scale": lambda: net.q(x, [1, 2, 3], None),
        "weight scale": lambda: net.dq(net.codes((4, 6)), [1, 2, 3], None, axis=0),
        "blocks": lambda: net.q(x, np.ones((2, 2)), None, block_size=2),
        "scale rank": lambda: net.q(net.op("Relu", x), np.ones((2, 3)), None),
        "axis": lambda: net.q(x, np.ones(6), None, axis=2),
        "zero point": lambda: net.q(x, np.ones(6), net.codes(2)),
        "cycle": lambda: net.op("Relu", net.op("Add", x, "value1_0")),
        "dangling": lambda: net.q("nowhere"),
        "op": lambda: net.op("Frobnicate", net.qdq(x)),
        "types": lambda: net.op("Add", net.qdq(x), np.int64(1)),
        "operands": lambda: net.op("QuantizeLinear", x),
    }.get(fault, lambda: net.q(x))()
    if fault == "tensor":
        net.initializers[0].raw_data = b"\0"
    return net.model(y)


@PLACEMENTS
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("opset", r"opset \d+ is newer than"),
        ("scale", r"node 'QuantizeLinear0': its scale has shape \[3\], but axis 1 needs \[6\]"),
        ("weight scale", r"axis 0 needs \[4\]"),
        ("blocks", r"blocks of 2 on axis 1 need \[\?, 3\]"),
        ("scale rank", r"its scale has shape \[2, 3\]"),
        ("axis", "axis 2 is outside"),
        ("zero point", r"its zero point has shape \[2\]"),
        ("cycle", "has a cycle"),
        ("dangling", "nothing produces the value 'nowhere'"),
        ("op", "Frobnicate"),
        ("types", "node 'Add2'"),
        ("operands", "node 'QuantizeLinear0'"),
        ("tensor", "tensor 'constant0' is damaged"),
    ],
)
def test_broken_graphs_are_refused_at_load(path, fault, cause, placement):
    path.write_bytes(broken(fault))
    assert_refused(path, cause, placement)


@PLACEMENTS
def test_a_scale_that_turns_out_wrong_at_run_time(net, placement):
    x = net.input(net.normal(2, 3), ["n", "c"], "x")
    session = InferenceSession(net.model(net.q(x, [1, 2, 3], None)), placement=placement)
    with pytest.raises(InputError, match="QuantizeLinear0.*scale"):
        session.run(None, {"x": net.normal(2, 4)})
    assert session.run(None, net.feed)[0].shape == (2, 3)


IMAGE = np.zeros((1, 3, 8, 8), f32)


@PLACEMENTS
@pytest.mark.parametrize(
    ("names", "feed", "cause"),
    [
        (None, {"images": IMAGE}, "no input 'images'; did you mean 'image'"),
        (None, {"image": IMAGE, "x": IMAGE}, "no input 'x'; it has 'image'"),
        (None, {}, "lacks input 'image'"),
        (None, IMAGE, "the feed is a dict"),
        (None, {"image": IMAGE.astype(float)}, "'image' has type float64, but the model takes float32"),
        (None, {"image": [["a"], 1]}, "'image' is not an array of float32"),
        (None, {"image": None}, "'image' is None"),
        (None, {"image": IMAGE[:, :2]}, r"'image' has shape \[1, 2, 8, 8\], but the model takes \[n, 3, 8, 8\]$"),
        (None, {"image": IMAGE.transpose(0, 2, 3, 1)}, "looks like NHWC"),
        (None, {"image": IMAGE[0]}, "lacks the batch axis"),
        (None, {"image": np.broadcast_to(IMAGE, (2**40, 3, 8, 8))}, "input 'image' .* needs 786,432 GiB"),
        (["logits"], {"image": IMAGE}, "no output 'logits'"),
        ("value0_0", {"image": IMAGE}, "output_names is a list"),
    ],
)
def test_wrong_feeds(net, names, feed, cause, placement):
    session = InferenceSession(net.model(net.q(net.input(IMAGE, ["n", 3, 8, 8], "image"))), placement=placement)
    session.run(None, net.feed)
    with pytest.raises(InputError, match=cause):
        session.run(names, feed)


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


LAYOUTS = {
    "strided": lambda x: x.repeat(2, 1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "Fortran": np.asfortranarray,
    "read-only": read_only,
    "unaligned": unaligned,
    "big-endian": lambda x: x.astype(">f4"),
    "list": np.ndarray.tolist,
}


@PLACEMENTS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_memory_layout_gives_the_same_result(net, layout, placement):
    x = net.input(net.normal(5, 4), name="x")
    session = InferenceSession(net.model(net.q(x)), placement=placement)
    (expected,) = session.run(None, net.feed)
    for _ in range(2):
        assert_identical(session.run(None, {"x": LAYOUTS[layout](net.feed["x"])})[0], expected)
    if placement == "all":
        assert_on_gpu(session)
