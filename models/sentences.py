"""English sentences, for calibrating and checking text models."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from models import Feed

MINILM = "Xenova/all-MiniLM-L6-v2"

# Neighbours come in pairs of like meaning, so that a test can check an embedding's nearest neighbour.
SENTENCES = (
    "The cat is asleep on the sofa.",
    "A kitten naps on the couch.",
    "Heavy rain is expected along the coast tomorrow morning.",
    "The forecast warns of storms by the sea early tomorrow.",
    "How do I reset my password?",
    "I forgot my login and cannot get into my account.",
    "The central bank raised interest rates by half a point to slow inflation.",
    "Borrowing became more expensive as policymakers fought rising prices.",
    "Knead the dough for ten minutes, then let it rise until it has doubled.",
    "Good bread needs flour, water, salt, yeast and time.",
    "The striker scored twice in the last five minutes, and the visitors won 3-2.",
    "Two late goals decided the football match.",
    "The rocket lifted off at dawn, carrying three satellites into low orbit.",
    "A spacecraft was launched this morning.",
    "Storing weights as 8-bit integers makes a neural network four times smaller.",
    "Quantization shrinks deep learning models.",
    "The train to the airport leaves from platform 4 every twenty minutes.",
    "Where can I catch a rail connection to my flight?",
    "Take one tablet twice a day with food, and see a doctor if the fever lasts.",
    "This medicine should be swallowed at meals.",
    "The orchestra played the symphony so softly that the hall, full to the last seat, seemed to hold its breath "
    "until the final chord had faded.",
    "It was a wonderful classical concert!",
    "Plants turn sunlight, water and carbon dioxide into sugar and oxygen.",
    "What is photosynthesis?",
)

# Ids in the uncased BERT vocabulary, which MiniLM and DistilBERT share.
PADDING, START, END = 0, 101, 102
WORDS = range(2000, 30522)


def tokenize(sentences: Sequence[str] = SENTENCES, *, seeded: bool = False) -> Feed:
    """MiniLM's feed, padded to the longest sentence. `seeded` hashes the words to ids, and so needs no hub."""
    rows = _hashed_ids(sentences) if seeded else _vocabulary_ids(sentences)
    ids = np.full((len(rows), max(map(len, rows))), PADDING, np.int64)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    return {"input_ids": ids, "attention_mask": (ids != PADDING).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def _vocabulary_ids(sentences: Sequence[str]) -> list[list[int]]:
    tokenizer: Any = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 encodes only once compiled; transformers still installs 0.x.
        tokenizer = tokenizer.compile()
    # The published tokenizer pads to a fixed length.
    return [[token for token in row.ids if token != PADDING] for row in tokenizer.encode_batch(list(sentences))]


def _hashed_ids(sentences: Sequence[str]) -> list[list[int]]:
    split = (re.findall(r"\w+|\S", sentence.lower()) for sentence in sentences)
    return [[START, *(WORDS[zlib.crc32(word.encode()) % len(WORDS)] for word in words), END] for words in split]
