"""fastembed, a library written for onnxruntime, on the GPU. Only the class that it finds is changed.

    python examples/with_fastembed.py

Needs fastembed. The first run downloads the model (23 MB).
"""

import argparse
import functools
from pathlib import Path
from unittest import mock

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import snapshot_download

import qdq_ep

MODEL = "Xenova/all-MiniLM-L6-v2"
FILE = "onnx/model_quantized.onnx"
SENTENCES = [
    "The ferry leaves the harbour at noon.",
    "A boat sails from the port at twelve o'clock.",
    "Simmer the lentils until they are soft.",
    "Cook the beans slowly in water.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--placement", choices=["auto", "all", "qdq"], default="auto")
    parser.add_argument("--save", type=Path, help="an .npz file for both sets of embeddings")
    arguments = parser.parse_args()

    folder = snapshot_download(MODEL, allow_patterns=["*.json", FILE])
    TextEmbedding.add_custom_model(MODEL, PoolingType.MEAN, True, ModelSource(hf=MODEL), dim=384, model_file=FILE)
    plain = TextEmbedding(MODEL, specific_model_path=folder)
    session_class = functools.partial(qdq_ep.InferenceSession, placement=arguments.placement)
    with mock.patch("onnxruntime.InferenceSession", session_class):
        accelerated = TextEmbedding(MODEL, specific_model_path=folder)

    ours, theirs = (np.array(list(model.embed(SENTENCES))) for model in (accelerated, plain))
    for sentence, similarities, agreement in zip(SENTENCES, ours @ ours.T, (ours * theirs).sum(axis=1)):
        nearest = SENTENCES[np.argsort(-similarities)[1]]
        print(f"{sentence!r} is nearest to {nearest!r}; cosine to onnxruntime's embedding: {agreement:.4f}")
    providers = [record.provider for record in accelerated.model.model.explain()]
    print(f"{providers.count('wgpu')} nodes ran on the GPU and {providers.count('cpu')} on the CPU.")
    if arguments.save:
        np.savez(arguments.save, ours=ours, theirs=theirs)


if __name__ == "__main__":
    main()
