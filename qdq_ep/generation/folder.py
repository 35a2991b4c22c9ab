"""Finds a language model and its settings, as genai's builder and the hub lay them out."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ModelError

_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx")


def read_settings(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise ModelError(f"{path}: cannot be read as JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ModelError(f"{path}: it holds no JSON object")
    return settings


def _setting(settings: Any, *keys: str) -> Any:
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def _only_model(root: Path) -> Path:
    files = sorted([*root.glob("*.onnx"), *root.glob("onnx/*.onnx")])
    usual = [file for name in _USUAL_NAMES for file in files if file.name == name]
    if not files:
        raise ModelError(f"{root}: it holds no .onnx file, nor does a folder onnx in it")
    if len(files) > 1 and not usual:
        raise ModelError(f"{root}: it holds several models; give one of {', '.join(file.name for file in files)}")
    return (usual or files)[0]


class Folder(NamedTuple):
    root: Path  # where the settings and the tokenizer are
    model: Path
    end_tokens: frozenset[int]
    longest: int | None  # context

    @classmethod
    def of(cls, folder_or_file: str | os.PathLike) -> Folder:
        given = Path(folder_or_file)
        root = given if given.is_dir() else given.parent
        if root.absolute().name == "onnx" and not any(root.glob("*config.json")):
            root = root.absolute().parent
        genai, generation, config = (
            read_settings(root / f"{name}.json") for name in ("genai_config", "generation_config", "config")
        )
        name = _setting(genai, "model", "decoder", "filename")
        model = given if not given.is_dir() else root / name if isinstance(name, str) else _only_model(given)
        ends = (_setting(settings, "eos_token_id") for settings in (genai.get("model"), generation, config))
        end: Any = next((stated for stated in ends if stated is not None), [])
        end_tokens = end if isinstance(end, list) else [end]
        if not all(isinstance(token, int) for token in end_tokens):
            raise ModelError(f"{root}: its eos_token_id is {end!r}, not a token's number or a list of them")
        limits = (
            _setting(genai, "model", "context_length"),
            *map(config.get, ("max_position_embeddings", "n_positions")),
        )
        return cls(root, model, frozenset(end_tokens), next((n for n in limits if isinstance(n, int)), None))
