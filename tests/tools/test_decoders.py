"""`generate`, and the other commands on a decoder with no inputs given."""

import json

import decoders
import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import qdq_ep

WORDS = [f"w{index}" for index in range(decoders.VOCABULARY)]
TEMPLATE = "{{ bos_token }} {% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %} w9"


def with_tokenizer(root, words=WORDS, template=TEMPLATE):
    decoders.folder(root, "genai")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(root / "tokenizer.json"))
    (root / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "w1"}, "chat_template": template}))
    return root


@pytest.mark.parametrize(("options", "prompt"), [((), [1, 5, 7, 9]), (("--raw",), [5, 7])])
def test_generate_streams_the_answer_and_its_speed(command, tmp_path, options, prompt):
    outcome = command(
        "generate", with_tokenizer(tmp_path), "w5 w7", "--max-new-tokens", 6, "--placement", "all", *options
    )
    expected = [WORDS[token] for token in qdq_ep.Generator(tmp_path, "all").stream(prompt, 6)]
    assert (outcome.code, outcome.out.split()) == (0, expected)
    assert outcome.err.startswith("6 tokens") and outcome.err.endswith("tokens a second\n")


def test_a_tokenizers_own_padding_and_truncation_leave_the_prompt_whole(command, tmp_path):
    arguments = "generate", with_tokenizer(tmp_path), "w5 w7 w3", "--max-new-tokens", 4
    plain, file = command(*arguments), tmp_path / "tokenizer.json"
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 16}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "w0"}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"truncation": truncation, "padding": padding}))
    outcome = command(*arguments)
    assert outcome.out == plain.out and "with a prompt of 5" in outcome.err


def test_a_models_words_cannot_steer_the_terminal(command, tmp_path):
    outcome = command("generate", with_tokenizer(tmp_path, [f"\x1b[2J\x9b{word}" for word in WORDS]), "hello")
    assert "\\x1b[2J\\x9b" in outcome.out and not {"\x1b", "\x9b"} & set(outcome.out)


@pytest.mark.parametrize(
    ("template", "prompt", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "w5", "its chat template fails: access to attribute '__class__'"),
        ("{{ raise_exception('no users') }}", "w5", "no users"),
        (TEMPLATE, "", "the prompt is empty"),
        (TEMPLATE, "w5 " * 1500, "past the model's limit of 1,400"),
    ],
    ids=["sandbox", "refusal", "empty", "long"],
)
def test_generate_names_what_is_wrong_in_one_line(command, tmp_path, template, prompt, message):
    outcome = command("generate", with_tokenizer(tmp_path, template=template), prompt, "--placement", "all")
    assert outcome.code == 2 and message in outcome.err and outcome.err.count("\n") == 1


@pytest.mark.parametrize("form", ["genai", "optimum"])
@pytest.mark.parametrize(("options", "tokens", "total"), [(("--dim", "length=12"), 12, 12), (("--context", 40), 1, 41)])
def test_the_tools_make_a_prompt_or_a_step(command, tmp_path, form, options, tokens, total):
    given = decoders.folder(tmp_path, form, np.float16), *options, "--placement", "all"
    logits, present, *_ = json.loads(command("run", *given, "--json").out)
    assert (logits["shape"][1], present["shape"]) == (tokens, [1, decoders.KEY_HEADS, total, decoders.HEAD])
    for name, *more in (["explain", "--require-gpu"], ["compare"], ["profile", "--runs", 1]):
        assert command(name, *given, *more).code == 0


def test_bench_takes_a_step(command, tmp_path):
    outcome = command(
        "bench", decoders.folder(tmp_path, "genai"), "--context", 9, "--seconds", 0, "--no-webgpu", "--json"
    )
    assert all(contestant["runs"] for contestant in json.loads(outcome.out)["contestants"])


def test_a_context_needs_a_decoder_that_can_hold_it(command, tmp_path, saved, split_model):
    assert "past the model's limit" in command("run", decoders.folder(tmp_path, "genai"), "--context", 1400).err
    assert "not a decoder" in command("run", saved(split_model()[0]), "--context", 4).err
