"""Find the passages nearest in meaning to a question, with a quantized MiniLM.

    python examples/semantic_search.py "why is the sky blue?" --passages notes.txt

Needs huggingface_hub and tokenizers. The first run downloads the model (23 MB).
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import qdq_ep

MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH = 32
PASSAGES = (
    "Air scatters short wavelengths of sunlight far more than long ones.",
    "Sourdough rises slowly, because wild yeast ferments it.",
    "Storing weights as 8-bit integers makes a neural network four times smaller.",
    "The moon's gravity pulls the sea up the shore twice a day.",
    "To reset a forgotten password, follow the link on the sign-in page.",
    "Bees dance to tell each other where the flowers are.",
)


class Embedder:
    def __init__(self, placement: str) -> None:
        self.session = qdq_ep.InferenceSession(hf_hub_download(MODEL, "onnx/model_quantized.onnx"), placement=placement)
        tokenizer: Any = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from tokenizers 1.0

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """A unit vector for each text."""
        return np.concatenate([self._embed(texts[start : start + BATCH]) for start in range(0, len(texts), BATCH)])

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        # The tokenizer pads to 128 tokens with id 0. The session takes any length, so keep only the longest text's.
        ids = np.array([encoding.ids for encoding in self._tokenizer.encode_batch(list(texts))], np.int64)
        ids = ids[:, ids.any(axis=0)]
        mask = (ids != 0).astype(np.int64)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (tokens,) = self.session.run(["last_hidden_state"], feed)
        sums = (tokens * mask[..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="What causes the tides?")
    parser.add_argument("--passages", type=Path, help="a text file with one passage a line")
    parser.add_argument("--top", type=int, default=3)
    parser.add_argument("--placement", choices=["auto", "all", "qdq"], default="auto")
    arguments = parser.parse_args()
    lines = arguments.passages.read_text(encoding="utf-8").splitlines() if arguments.passages else PASSAGES
    passages = [line for line in lines if line.strip()]
    if not passages:
        parser.error(f"{arguments.passages} has no passages")

    embed = Embedder(arguments.placement)
    scores = embed(passages) @ embed([arguments.question])[0]
    for index in np.argsort(-scores)[: arguments.top]:
        print(f"{scores[index]:.2f}  {passages[index]}")
    providers = [record.provider for record in embed.session.explain()]
    print(f"{providers.count('wgpu')} nodes ran on the GPU and {providers.count('cpu')} on the CPU.")


if __name__ == "__main__":
    main()
