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


def require_download(repository, file):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(repository, file)
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")


@pytest.fixture(scope="module")
def minilm():
    pytest.importorskip("tokenizers")
    require_download(MINILM, "onnx/model_quantized.onnx")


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


def test_whisper_hears_what_onnxruntime_hears():
    """A LibriVox reading, from Debian's pocketsphinx-testdata."""
    speech = Path("/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0920.wav")
    if not speech.exists():
        pytest.skip("the package pocketsphinx-testdata is not installed")
    for module in ("soundfile", "soxr", "transformers"):
        pytest.importorskip(module)
    require_download("Xenova/whisper-tiny", "onnx/decoder_model_merged_quantized.onnx")
    output = output_of("transcribe.py", speech, "--beside-onnxruntime")
    assert_all_on_the_gpu(output)
    # Where two tokens nearly tie, one flipped step decides. So the verdict is on the words with a clear margin.
    assert output.count("he might have been made still more respectable than he was") == 2


def test_ray_data_equals_a_plain_loop(monkeypatch):
    pytest.importorskip("ray.data")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    output = output_of("ray_data.py")
    assert "360 of 360 images were scored on the GPU." in output
    assert "The results equal a plain loop's." in output
