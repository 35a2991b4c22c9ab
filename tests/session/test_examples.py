"""Each example runs as a user would run it. They skip only without their optional packages, or without the hub."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
MINILM = "Xenova/all-MiniLM-L6-v2"


def output_of(example, *arguments):
    command = [sys.executable, EXAMPLES / example, "--placement", "all", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_all_on_the_gpu(output):
    assert re.search(r"^[1-9]\d* nodes ran on the GPU and 0 on the CPU", output, re.MULTILINE)


@pytest.fixture(scope="module")
def minilm():
    pytest.importorskip("tokenizers")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")


def test_semantic_search(minilm, tmp_path):
    passages = tmp_path / "passages.txt"
    passages.write_text("Taxes are due in April.\n\nPuppies need a walk every day.\nThe bridge is closed.\n")
    output = output_of("semantic_search.py", "How often should I exercise my dog?", "--passages", passages)
    assert output.splitlines()[0].endswith("Puppies need a walk every day.")
    assert_all_on_the_gpu(output)


def test_fastembed_runs_unchanged(minilm, tmp_path):
    pytest.importorskip("fastembed")
    assert_all_on_the_gpu(output_of("with_fastembed.py", "--save", tmp_path / "embeddings.npz"))
    ours, theirs = np.load(tmp_path / "embeddings.npz").values()
    # One flipped step cascades, so the verdict is the task's: each sentence is itself, and then its twin.
    assert np.argsort(-ours @ theirs.T)[:, :2].tolist() == [[0, 1], [1, 0], [2, 3], [3, 2]]


def test_ray_data_equals_a_plain_loop(monkeypatch):
    pytest.importorskip("ray.data")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    output = output_of("ray_data.py")
    assert "360 of 360 images were scored on the GPU." in output
    assert "The results equal a plain loop's." in output
