import pickle
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import Net

from qdq_ep import InputError
from qdq_ep.graph.graph import Graph
from qdq_ep.tools.inputs.files import FeedFiles
from qdq_ep.tools.inputs.random import complete_feed


@pytest.fixture
def text_model():
    net = Net()
    ids, mask, kinds = (
        net.input(np.zeros((1, 1), np.int64), ["batch", "tokens"], name)
        for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    words = net.op("Gather", net.dq(net.codes((50, 4))), net.op("Identity", ids))
    return Graph(net.model(words, net.op("Identity", mask), net.op("Gather", net.normal(2, 4), kinds)))


def test_random_text_inputs_are_valid(text_model):
    feed = complete_feed(text_model, dims={"batch": 30})
    assert {array.shape for array in feed.values()} == {(30, 128)}
    assert set(feed["input_ids"].flat) == set(range(50))
    assert feed["attention_mask"].all() and not feed["token_type_ids"].any()


def test_the_seed_decides_the_values(text_model):
    first, again, other = (complete_feed(text_model, seed=seed)["input_ids"] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_random_inputs_take_their_sizes_from_given_ones(text_model):
    assert complete_feed(text_model, {"input_ids": np.ones((3, 7), np.int64)})["attention_mask"].shape == (3, 7)
    assert complete_feed(text_model, shapes={"token_type_ids": (2, 5)})["input_ids"].shape == (2, 5)


def test_random_codes_fill_their_range_and_scales_are_positive():
    net = Net()
    codes, scale = net.input(np.zeros((64, 8), ml_dtypes.int4), name="codes"), net.input(net.normal(8), name="s")
    feed = complete_feed(Graph(net.model(net.op("DequantizeLinear", codes, scale))))
    assert set(feed["codes"].astype(int).flat) == set(range(-8, 8)) and (feed["s"] > 0).all()


def test_a_folder_is_read_in_natural_order(tmp_path):
    net = Net()
    graph = Graph(net.model(net.qdq(net.input(net.normal(1), name="x"))))
    np.save(tmp_path / "2.npy", np.float32([2]))
    np.savez(tmp_path / "10.npz", x=np.float32([10]))
    (tmp_path / "11").mkdir()
    onnx.save_tensor(numpy_helper.from_array(np.float32([11])), tmp_path / "11" / "input_0.pb")
    (tmp_path / "labels.txt").write_text("not an input")
    with pytest.warns(UserWarning, match="skipping 'labels.txt'"):
        assert [feed["x"].item() for feed in FeedFiles(tmp_path, graph)] == [2, 10, 11]


@pytest.fixture
def one_input():
    net = Net()
    return Graph(net.model(net.qdq(net.input(net.normal(1), name="x"))))


@pytest.mark.filterwarnings("error")
def test_a_folder_as_other_systems_save_it(tmp_path, one_input):
    with (tmp_path / "a.npy").open("wb") as lower, (tmp_path / "B.NPY").open("wb") as upper:
        np.save(lower, np.float32([1])), np.save(upper, np.float32([2]))
    with zipfile.ZipFile(tmp_path / "c.NPZ", "w") as archive:
        archive.write(tmp_path / "B.NPY", "x.npy")
        archive.writestr("__MACOSX/._x.npy", b"\0\5\x16\7")
    (tmp_path / "d").mkdir()
    for file in ("d/INPUT_0.PB", "E.PB"):
        onnx.save_tensor(numpy_helper.from_array(np.float32([3])), tmp_path / file, "protobuf")
    for file in ("._a.npy", ".DS_Store", "d/._input_0.pb"):
        (tmp_path / file).write_bytes(b"\0\5\x16\7")
    assert [feed["x"].item() for feed in FeedFiles(tmp_path, one_input)] == [1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cat.png", b"\x89PNG\r\n\x1a\n", r"not a \.npy, \.npz or \.pb file; make an array"),
        ("rows.csv", b"1,2,3\n", r"not a \.npy, \.npz or \.pb file; make an array"),
        ("x.npy", pickle.dumps([1.0]), "pickled objects"),
    ],
)
def test_a_file_of_another_kind_is_called_what_it_is(tmp_path, one_input, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        FeedFiles(tmp_path / name, one_input)[0]
