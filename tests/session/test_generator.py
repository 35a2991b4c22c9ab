"""Generator against a plain loop over onnxruntime."""

import json

import decoders
import numpy as np
import onnx
import onnxruntime
import pytest
from decoders import END, LONGEST, VOCABULARY, feed, zeros
from support import assert_on_gpu, kernels

import qdq_ep
from qdq_ep.generation.sampling import Sampler

PROMPT = [5, 9, 30, 7, 7, 61, 12, 3, 44, 8, 20]
forms = pytest.mark.parametrize("form", ["genai", "optimum"])


def greedy(path, form, prompt, count):
    """With no cache at all."""
    session, tokens = onnxruntime.InferenceSession(path), list(prompt)
    for _ in range(count):
        tokens.append(int(session.run(["logits"], feed(form, tokens) | zeros(0))[0][0, -1].argmax()))
    return tokens[len(prompt) :]


@forms
def test_greedy_tokens_are_onnxruntimes(tmp_path, form):
    path = decoders.folder(tmp_path, form)
    with qdq_ep.Generator(tmp_path, placement="all") as generator:
        for prompt in (PROMPT, [4], np.array(PROMPT[:3])):
            assert list(generator.stream(prompt, 12, stop=[])) == greedy(path, form, prompt, 12)
            assert_on_gpu(generator.session)


@forms
@pytest.mark.parametrize("placement", ["auto", "qdq"])
def test_it_works_on_the_cpu(tmp_path, form, placement):
    path = decoders.folder(tmp_path, form)
    assert list(qdq_ep.Generator(path, placement).stream(PROMPT, 8, stop=[])) == greedy(path, form, PROMPT, 8)


@forms
def test_a_long_prompt_goes_in_pieces_and_only_its_last_logits_are_made(tmp_path, form):
    path, prompt = decoders.folder(tmp_path, form), np.random.default_rng(0).integers(0, VOCABULARY, 1100)
    generator = qdq_ep.Generator(tmp_path, placement="all")
    stream = generator.stream(prompt, 3, stop=[])
    tokens = [next(stream)]
    (plan, _), *_ = generator.session.engine.latest.steps[0].run.pieces
    assert plan.output_shapes["logits"] == (1, 1, VOCABULARY) and kernels(generator.session)[-1].endswith("few_rows")
    assert tokens + list(stream) == greedy(path, form, prompt, 3)
    assert "attention.one_query_merge" in kernels(generator.session)


def test_a_model_that_takes_its_length_from_the_masks_shape_gets_no_padding(tmp_path):
    path = decoders.folder(tmp_path, "genai")
    expected, model = greedy(path, "genai", PROMPT, 5), onnx.load(path)
    assert qdq_ep.Generator(path)._decoder.takes_room
    gather, subtract = (next(node for node in model.graph.node if node.op_type == name) for name in ("Gather", "Sub"))
    subtract.input[0] = gather.output[0]
    onnx.save(model, path)
    assert list(qdq_ep.Generator(path, "all").stream(PROMPT, 5, stop=[])) == expected


def test_a_cache_with_room_grows(tmp_path, monkeypatch):
    monkeypatch.setattr("qdq_ep.generation.context._BUCKET", 4)
    monkeypatch.setattr("qdq_ep.generation.context._MOST_AHEAD", 1)
    path = decoders.folder(tmp_path, "genai")
    assert list(qdq_ep.Generator(path, "all").stream(PROMPT, 20, stop=[])) == greedy(path, "genai", PROMPT, 20)


@forms
def test_streams_do_not_disturb_each_other(tmp_path, form):
    path = decoders.folder(tmp_path, form)
    generator, prompts = qdq_ep.Generator(tmp_path, placement="all"), [PROMPT, PROMPT[::-1]]
    assert next(generator.stream([1, 2, 3], stop=[])) >= 0
    together = zip(*zip(*(generator.stream(prompt, 6, stop=[]) for prompt in prompts)))
    assert [*map(list, together)] == [greedy(path, form, prompt, 6) for prompt in prompts]


def test_the_logits_inside_a_merged_decoder_are_cut_too(tmp_path):
    path = decoders.folder(tmp_path, "optimum")
    expected, model = greedy(path, "optimum", PROMPT, 4), onnx.load(path)
    graph = model.graph
    outputs = [onnx.ValueInfoProto(name=y.name, type=y.type) for y in graph.output]
    branches = {name: onnx.helper.make_graph(graph.node, name, [], outputs) for name in ("then_branch", "else_branch")}
    for branch in branches.values():
        for names in (*(side for node in branch.node for side in (node.input, node.output)),):
            names[:] = [f"inner/{name}" if name in [y.name for y in outputs] else name for name in names]
        for y in branch.output:
            y.name = f"inner/{y.name}"
    del graph.node[:]
    graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], [y.name for y in outputs], **branches))
    graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    onnx.save(model, path)
    generator = qdq_ep.Generator(path, placement="all")
    stream = generator.stream(PROMPT, 4, stop=[])
    tokens = [next(stream)]
    assert kernels(generator.session)[-1].endswith("few_rows")
    assert tokens + list(stream) == expected


@forms
def test_it_stops_at_the_models_end_token_or_the_callers(tmp_path, form):
    decoders.folder(tmp_path, form)
    generator = qdq_ep.Generator(tmp_path)
    tokens = list(generator.stream(PROMPT, 600, temperature=5, seed=1, stop=[]))
    assert list(generator.stream(PROMPT, 600, temperature=5, seed=1)) == tokens[: tokens.index(END)]
    assert (
        list(generator.stream(PROMPT, 9, temperature=5, seed=1, stop=tokens[4:5])) == tokens[: tokens.index(tokens[4])]
    )
    assert list(generator.stream(PROMPT, 9, temperature=5, seed=2, stop=[])) != tokens[:9]
    assert list(generator.stream(PROMPT, 0)) == []


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ((1, None, None), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, None, None), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ((1, 2, None), [0, 4 / 7, 0, 3 / 7]),
        ((1, None, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        ((1, 3, 0.75), [0, 4 / 7, 0, 3 / 7]),
        ((1e-320, 9, 1), [0, 1, 0, 0]),
        ((0, None, None), [0, 1, 0, 0]),
    ],
)
def test_draws_have_the_right_shares(settings, shares):
    choose, logits = Sampler(*settings, seed=0), np.log(np.float16([0.1, 0.4, 0.2, 0.3]))
    drawn = np.bincount([choose(logits) for _ in range(3000)], minlength=4) / 3000
    assert (drawn > 0).tolist() == [share > 0 for share in shares]
    np.testing.assert_allclose(drawn, shares, atol=0.03)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("temperature", [0, 1])
def test_no_token_is_chosen_beside_a_nan_of_either_sign(dtype, temperature):
    choose = Sampler(temperature, None, None, 0)
    for logits in [1, np.nan, 2], [1, -np.nan, 2], [-1, -np.nan, -2], [1, np.inf, 2], [-np.inf] * 3:
        with pytest.raises(qdq_ep.ModelError, match="largest logit"):
            choose(np.array(logits, dtype))
    assert [choose(np.array([-np.inf, finite, -np.inf], dtype)) for finite in (-3, -0.0, 3)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"token_ids": []}, "the prompt is empty"),
        ({"token_ids": [1, VOCABULARY]}, "token id 96 is outside the model's vocabulary of 96"),
        ({"token_ids": [-1]}, "token id -1 is outside"),
        ({"token_ids": "text"}, "not a flat list of token ids"),
        ({"token_ids": [[1, 2]]}, "not a flat list of token ids"),
        ({"token_ids": [1] * (LONGEST + 1)}, "a context of 1,401 tokens is past the model's limit of 1,400"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_k": 0}, "top_k is 0"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"max_new_tokens": -1}, "max_new_tokens is -1"),
        ({"stop": 2}, "stop is not a flat list"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(tmp_path, arguments, message):
    generator = qdq_ep.Generator(decoders.folder(tmp_path, "genai"))
    with pytest.raises(qdq_ep.InputError, match=message):
        generator.stream(**{"token_ids": PROMPT} | arguments)


def test_a_stream_that_reaches_the_limit_says_so(tmp_path):
    decoders.folder(tmp_path, "optimum")
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": len(PROMPT) + 2}), "utf-16")
    tokens = []
    with pytest.raises(qdq_ep.InputError, match="past the model's limit of 13"):
        tokens.extend(qdq_ep.Generator(tmp_path).stream(PROMPT))
    assert len(tokens) == 3


def test_what_is_no_decoder_is_named(tmp_path, net):
    with pytest.raises(qdq_ep.ModelError, match="holds no .onnx file"):
        qdq_ep.Generator(tmp_path)
    for name in ("a", "b"):
        (tmp_path / f"{name}.onnx").write_bytes(net.model(net.op("Relu", net.input(net.normal(2)))))
    with pytest.raises(qdq_ep.ModelError, match="several models; give one of a.onnx, b.onnx"):
        qdq_ep.Generator(tmp_path)
    with pytest.raises(qdq_ep.ModelError, match="not a decoder that can generate text: it lacks the input 'input_ids'"):
        qdq_ep.Generator(tmp_path / "a.onnx")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(qdq_ep.ModelError, match="config.json: cannot be read as JSON"):
        qdq_ep.Generator(tmp_path / "a.onnx")
