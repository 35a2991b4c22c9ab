"""`qdq-ep generate`: from text to tokens and back, with the folder's own tokenizer and chat template."""

import functools
import importlib
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import InputError, ModelError, one_line
from ..generation.folder import read_settings
from . import text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tabs and line feeds
_TRAINING_MARKS = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")  # a block of transformers' that only marks text


def open_tokenizer(root: Path) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError("generate needs a tokenizer: pip install 'qdq-ep[generate]'") from None
    try:
        tokenizer: Any = Tokenizer.from_file(str(root / "tokenizer.json"))
        if hasattr(tokenizer, "compile"):
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
    except Exception as error:  # it has no class of its own
        raise ModelError(f"{root / 'tokenizer.json'}: {one_line(error)}") from error
    tokenizer.no_truncation()  # tokenizers 0.x, which transformers requires
    tokenizer.no_padding()
    return tokenizer


def _piece_decoder(tokenizer: Any) -> Callable[[int], str | None]:
    """It gives None until a character is complete."""
    if hasattr(tokenizer, "decode_stream"):
        return tokenizer.decode_stream(skip_special_tokens=True).step
    decoders = importlib.import_module("tokenizers.decoders")  # of 0.x
    return functools.partial(decoders.DecodeStream(skip_special_tokens=True).step, tokenizer)


def _template(root: Path, settings: dict[str, Any]) -> Any:
    if (file := root / "chat_template.jinja").is_file():
        return file.read_text("utf-8-sig")
    stated = settings.get("chat_template")
    return {entry["name"]: entry["template"] for entry in stated}["default"] if isinstance(stated, list) else stated


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def as_chat(root: Path, prompt: str) -> str | None:
    """A user's turn, and the start of the answer. None if the model has no template."""
    settings = read_settings(root / "tokenizer_config.json")
    special = {
        name: x.get("content") if isinstance(x, dict) else x for name, x in settings.items() if name.endswith("_token")
    }
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    try:
        if not (template := _template(root, settings)):
            return None
        rendered = sandbox.from_string(_TRAINING_MARKS.sub(r"\1with\2", template))
        return rendered.render(messages=[{"role": "user", "content": prompt}], add_generation_prompt=True, **special)
    except Exception as error:  # a template is a program, and may fail in any way
        raise ModelError(f"{root}: its chat template fails: {one_line(error)}; --raw does without it") from error


def prompt_ids(tokenizer: Any, root: Path, prompt: str, is_raw: bool) -> list[int]:
    chat = None if is_raw else as_chat(root, prompt)
    return tokenizer.encode(chat or prompt, add_special_tokens=not chat).ids


def write(tokenizer: Any, prompt: list[int], tokens: Iterable[int]) -> str:
    """Prints the text as it comes, and gives a line on its speed."""
    decode, stamps = _piece_decoder(tokenizer), [time.perf_counter()]
    try:
        for token in tokens:
            stamps.append(time.perf_counter())
            piece = decode(token) or ""
            print(_CONTROLS.sub(lambda found: text.printable(found[0]), piece), end="", flush=True)
    finally:
        print(flush=True)
    if len(stamps) < 2:
        return "No token was written."
    first = f"the first after {text.seconds(stamps[1] - stamps[0])}, with a prompt of {text.count(len(prompt))}"
    # The second token waits for its kernels to compile.
    speed = f", {(len(stamps) - 3) / (stamps[-1] - stamps[2]):,.1f} tokens a second" if len(stamps) > 3 else ""
    return f"{text.plural(len(stamps) - 1, 'token')}, {first}{speed}"
