import hashlib
import json
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import Net, assert_identical, oracle

import qdq_ep
from qdq_ep.cli.output import staged
from qdq_ep.compiler import library

HOSTILE = "[bold red]x[/]\x1b]0;title\x07\x1b[2J\x9b31m\n"


@pytest.fixture
def folder(tmp_path, split_model, monkeypatch):
    """The working directory, with a model and inputs both good and bad."""
    model, feed = split_model()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(model)
    (tmp_path / "cut.onnx").write_bytes(model[:100])
    np.save("é x.npy", feed["x"])
    np.savez("feed.npz", **feed)
    onnx.save_tensor(numpy_helper.from_array(feed["x"]), "x.pb")
    np.save("doubles.npy", np.ones((1, 32)))
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    np.savez("objects.npz", x=np.array([{}]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(feed["x"]))
    for name in ("é x.npy", "feed.npz", "x.pb"):
        (tmp_path / f"cut{(tmp_path / name).suffix}").write_bytes((tmp_path / name).read_bytes()[:200])
    (tmp_path / "empty").mkdir()
    return tmp_path


@pytest.mark.parametrize("inputs", [("--input", "x=é x.npy"), ("--input", "x=x.pb"), ("--inputs", "feed.npz")])
def test_run_writes_the_outputs(command, folder, split_model, inputs):
    outcome = command("run", "model.onnx", *inputs, "--placement", "all", "--output", "out", "--json")
    (expected,), (summary,) = oracle(*split_model()), json.loads(outcome.out)
    assert outcome.code == 0 and (summary["shape"], summary["highest"]) == ([4, 16], expected.max())
    assert_identical(np.load("out")[summary["name"]], expected)


def test_narrow_types_pass_through_files(command, saved, tmp_path):
    net = Net()
    codes = net.q(net.input(net.normal(9), name="x"), 0.5, np.zeros((), ml_dtypes.int4))
    np.savez(tmp_path / "x.npz", **net.feed)
    command("run", saved(net.model(codes)), "--inputs", tmp_path / "x.npz", "--output", tmp_path / "codes.npz")
    (expected,) = oracle(net.model(codes), net.feed)

    back = Net()
    back.op("DequantizeLinear", back.input(expected, name=codes), np.float32(1))
    y = back.nodes[0].output[0] = "y"
    command("run", saved(back.model(y)), "--inputs", tmp_path / "codes.npz", "--output", tmp_path / "y.npz")
    assert_identical(np.load(tmp_path / "y.npz")[y], expected.astype(np.float32))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run missing.onnx", "missing.onnx: No such file"),
        ("explain cut.onnx", "cut.onnx: not an ONNX model"),
        ("bench cut.onnx", "cut.onnx: not an ONNX model"),
        ("compare model.onnx --inputs feed.npz --float cut.onnx", "cut.onnx: not an ONNX model"),
        ("run model.onnx --input x=missing.npy", "missing.npy: No such file"),
        ("run model.onnx --input x=objects.npy", "objects.npy: cannot be read: it holds pickled objects"),
        ("run model.onnx --inputs objects.npz", "objects.npz: cannot be read: it holds pickled objects"),
        ("run model.onnx --input x=pickle.npy", "pickle.npy: it holds pickled objects"),
        ("run model.onnx --input x=cut.npy", "cut.npy: cannot be read"),
        ("run model.onnx --input x=cut.pb", "cut.pb: cannot be read"),
        ("run model.onnx --inputs cut.npz", "cut.npz: cannot be read"),
        ("run model.onnx --inputs empty", "empty: it has no .npz"),
        ("run model.onnx --input x=doubles.npy", "input 'x' has type float64"),
        ("compare model.onnx --inputs doubles.npy", "doubles.npy: input 'x' has type float64"),
        ("run model.onnx --input y=x.pb", "no input 'y'"),
        ("run model.onnx --input x.pb", "the form --input NAME=FILE"),
        ("run model.onnx --inputs feed.npz --dim batch=2", "cannot go with"),
        ("run model.onnx --dim bacth=2", "did you mean 'batch'?"),
        ("run model.onnx --dim batch=-1", "the form --dim NAME=N"),
        ("run model.onnx --dim batch=1000000000000", "input 'x' of shape [1000000000000, 32]"),
        ("profile model.onnx --shape x=2,31", "input 'x' has shape [2, 31]"),
        ("run model.onnx --placement gpu", "placement is 'gpu'"),
        ("run model.onnx --adapter none-such", "no adapter matches 'none-such'"),
        ("explain model.onnx --html missing/page.html", "its folder does not exist"),
        ("profile model.onnx --trace empty", "not a regular file"),
        ("compare model.onnx --save-case .", "not an empty folder"),
        ("kernels none-such", "no kernel package"),
        ("kernels --wgsl conv.none_such", "conv.none_such"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, folder, arguments, words):
    before = set(folder.rglob("*"))
    extra = "--output out.npz" if arguments.startswith("run") else ""
    tool, *rest = arguments.split()
    placement = ["--placement", "all"] if tool == "run" else []
    outcome = command(tool, *placement, *rest, *extra.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err.count("\n") == 1 and words in outcome.err
    assert set(folder.rglob("*")) == before


def test_a_failed_write_keeps_the_old_file(command, saved, tmp_path):
    net = Net()
    x = net.qdq(net.input(net.normal(4)))
    model, old = saved(net.model(x, net.op("SequenceConstruct", x))), saved(b"old", "out.npz")
    outcome = command("run", model, "--output", old)
    assert outcome.code == 2 and "is not a tensor" in outcome.err
    assert old.read_bytes() == b"old" and set(tmp_path.iterdir()) == {model, old}


@pytest.mark.parametrize("tool", ["explain", "profile", "compare"])
def test_names_stay_text_in_the_terminal(command, saved, split_model, tool):
    printed = command(tool, saved(split_model(HOSTILE + "1", HOSTILE + "2")[0]), "--placement", "all").out
    assert r"[bold red]x[/]\x1b]0;title\x07\x1b[2J\x9b31m\n" in printed
    assert not set(printed) & set("\x1b\x07\x9b")


def test_names_stay_text_in_errors(command):
    error = command("run", HOSTILE).err
    assert error.startswith(r"qdq-ep: [bold red]x[/]\x1b]0") and error[:-1].isprintable()


def test_kernels_lists_each_variant_and_hashes_each_file(command):
    packages = json.loads(command("kernels", "--json").out)
    files = {path: digest for package in packages for path, digest in package["files"].items()}
    assert all(hashlib.sha256((library.ROOT / path).read_bytes()).hexdigest() == files[path] for path in files)
    for variant in (variant for name in library.packages() for variant in library.variants(name)):
        assert any(variant.full_name in package["variants"] for package in packages)
        assert set(variant.templates) <= set(files)
    assert files["pool/manifest.json"] in command("kernels", "pool").out
    assert "@compute" in command("kernels", "--wgsl", "pool.max").out


def test_adapters(command):
    first = json.loads(command("adapters", "--json").out)[0]
    assert first["index"] == 0 and first["name"] in command("adapters").out


def test_every_public_name_can_be_imported():
    assert [name for name in qdq_ep.__all__ if not hasattr(qdq_ep, name)] == []


def test_help_imports_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "qdq_ep", "--help"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "compare" in done.stdout and "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "wgpu", "jinja2", "rich.console"}


@pytest.mark.parametrize(
    "arguments",
    [
        "explain m.onnx --html m.onnx",
        "explain m.onnx --html link.onnx",
        "profile m.onnx --trace ./m.data",
        "run m.onnx --inputs feeds/x.npy --output feeds/x.npy",
        "run m.onnx --input x=feeds/x.npy --output feeds/../feeds/x.npy",
        "compare m.onnx --inputs feeds --html feeds/x.npy",
        "compare m.onnx --float f.onnx --html f.data",
        "profile m.onnx --html out --trace out",
    ],
)
def test_no_output_replaces_an_input(command, split_model, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    model, feed = split_model()
    for name in "mf":
        how = {"save_as_external_data": True, "location": f"{name}.data", "size_threshold": 100}
        onnx.save(onnx.load_from_string(model), f"{name}.onnx", **how)
    Path("link.onnx").symlink_to("m.onnx")
    Path("feeds").mkdir()
    np.save("feeds/x.npy", feed["x"])

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before, outcome = contents(), command(*arguments.split())
    assert outcome.code == 2 and ("it is an input" in outcome.err or "one name" in outcome.err)
    assert contents() == before


def test_a_folder_is_not_renamed_onto_another(tmp_path, monkeypatch):
    """Windows refuses that, even where the other is empty."""
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda self, to: pytest.fail() if to.is_dir() else replace(self, to))
    (target := tmp_path / "case").mkdir()
    with staged(target) as draft:
        (draft / "inner").mkdir(parents=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["case", "inner"]
