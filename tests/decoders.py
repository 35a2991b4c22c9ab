"""Tiny seeded language models, laid out as genai's builder and Optimum write them."""

import json

import numpy as np
import onnx
from onnx import helper
from support import Net

MS = "com.microsoft"
LAYERS, WIDTH, HEADS, KEY_HEADS, HEAD, VOCABULARY, LONGEST, END = 2, 64, 4, 2, 16, 96, 1400, 2
CACHE = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


class _Llama(Net):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype
        self.ids = self.input(np.int64([[0]]), ["batch", "length"], "input_ids")
        self.mask = self.input(np.int64([[1]]), ["batch", "total"], "attention_mask")
        angles = np.arange(LONGEST)[:, None] * 0.4 ** np.arange(HEAD // 2)
        self.turns = [f(angles).astype(dtype) for f in (np.cos, np.sin)]

    def past(self, name, width=HEAD):
        empty = np.zeros((1, KEY_HEADS, 0, HEAD), self.dtype)
        return self.input(empty, ["batch", KEY_HEADS, "past", width], f"past_key_values.{name}")

    def product(self, x, depth, columns):
        scales = (self.normal(columns, depth // 32) / 5 / depth**0.5).astype(self.dtype)
        codes = self.codes((columns, depth // 32, 16))
        return self.op("MatMulNBits", x, codes, scales, K=depth, N=columns, bits=4, block_size=32, domain=MS)

    def norm(self, x):
        return self.op("SimplifiedLayerNormalization", x, np.ones(WIDTH, self.dtype), axis=-1)

    def named(self, value, name):
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [name if other == value else other for other in names]

    def build(self):
        x = self.op("Gather", self.normal(VOCABULARY, WIDTH).astype(self.dtype), self.ids)
        presents = []
        for names in zip(CACHE[::2], CACHE[1::2]):
            attended, *cache = self.attention(self.norm(x), names)
            x, presents = self.op("Add", x, self.product(attended, HEADS * HEAD, WIDTH)), presents + cache
            normal = self.norm(x)
            gate, up = (self.product(normal, WIDTH, 96) for _ in range(2))
            gated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
            x = self.op("Add", x, self.product(gated, 96, WIDTH))
        outputs = {"logits": self.product(self.norm(x), WIDTH, VOCABULARY)}
        outputs |= {f"present.{name}": value for name, value in zip(CACHE, presents)}
        for name, value in outputs.items():
            self.named(value, name)
        model = onnx.load_from_string(self.model(*outputs))
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        model.graph.output[0].CopyFrom(
            helper.make_tensor_value_info("logits", element, ["batch", "length", VOCABULARY])
        )
        return model.SerializeToString()


class _Genai(_Llama):
    def __init__(self, dtype):
        super().__init__(dtype)
        counts = self.op("ReduceSum", self.mask, np.int64([1]), keepdims=0)
        total = self.op("Gather", self.op("Shape", self.mask), np.int64(1))
        self.lengths = [self.op("Cast", x, to=6) for x in (self.op("Sub", counts, np.int64([1])), total)]
        self.turns = [*map(self.constant, self.turns)]

    def attention(self, x, names):
        packed = self.product(x, WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD)
        inputs = packed, None, None, *(self.past(name, "head") for name in names), *self.lengths, *self.turns
        heads = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS}
        return self.op("GroupQueryAttention", *inputs, outputs=3, do_rotary=1, domain=MS, **heads)


class _Optimum(_Llama):
    def __init__(self, dtype):
        super().__init__(dtype)
        positions = self.input(np.int64([[0]]), ["batch", "length"], "position_ids")
        rows = (self.op("Gather", np.tile(table, 2), positions) for table in self.turns)
        self.turns = [self.op("Unsqueeze", x, np.int64([1])) for x in rows]
        keys = self.op("Range", np.int64(0), self.op("Gather", self.op("Shape", self.mask), np.int64(1)), np.int64(1))
        is_seen = self.op("LessOrEqual", keys, self.op("Unsqueeze", positions, np.int64([1, 3])))
        self.offsets = self.op("Where", is_seen, dtype(0), np.finfo(dtype).min)

    def heads(self, x, count):
        split = self.op("Reshape", self.product(x, WIDTH, count * HEAD), np.int64([0, 0, count, HEAD]))
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def turned(self, x):
        first, second = (self.op("Slice", x, *np.int64([[at], [at + HEAD // 2], [3]])) for at in (0, HEAD // 2))
        partners = self.op("Concat", self.op("Neg", second), first, axis=-1)
        return self.op("Add", *(self.op("Mul", *pair) for pair in zip((x, partners), self.turns)))

    def repeated(self, x):
        copies = self.op("Expand", self.op("Unsqueeze", x, np.int64([2])), np.int64([HEADS // KEY_HEADS, 1, 1]))
        return self.op("Reshape", copies, np.int64([0, HEADS, -1, HEAD]))

    def attention(self, x, names):
        queries, keys, values = (self.heads(x, count) for count in (HEADS, KEY_HEADS, KEY_HEADS))
        cache = [self.op("Concat", self.past(n), new, axis=-2) for n, new in zip(names, (self.turned(keys), values))]
        scores = self.op(
            "MatMul", self.turned(queries), self.op("Transpose", self.repeated(cache[0]), perm=[0, 1, 3, 2])
        )
        weights = self.op("Softmax", self.op("Add", self.op("Mul", scores, self.dtype(HEAD**-0.5)), self.offsets))
        attended = self.op("Transpose", self.op("MatMul", weights, self.repeated(cache[1])), perm=[0, 2, 1, 3])
        return self.op("Reshape", attended, np.int64([0, 0, -1])), *cache


def model(form, dtype=np.float32):
    return {"genai": _Genai, "optimum": _Optimum}[form](dtype).build()


def folder(root, form, dtype=np.float32):
    """Gives the model's file."""
    if form == "genai":
        path, name = root / "tiny.onnx", "genai_config.json"
        settings = {"model": {"decoder": {"filename": path.name}, "eos_token_id": [END], "context_length": LONGEST}}
    else:
        path, name = root / "onnx" / "model_q4.onnx", "config.json"
        settings = {"eos_token_id": END, "max_position_embeddings": LONGEST}
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model(form, dtype))
    (root / name).write_text(json.dumps(settings))
    return path


def feed(form, tokens, context=0, mask_length=None):
    """All but the cache."""
    end = context + len(tokens)
    inputs = {"input_ids": np.int64([tokens]), "attention_mask": np.int64([np.arange(mask_length or end) < end])}
    return inputs | ({"position_ids": np.int64([range(context, end)])} if form == "optimum" else {})


def zeros(positions, dtype=np.float32):
    return {f"past_key_values.{name}": np.zeros((1, KEY_HEADS, positions, HEAD), dtype) for name in CACHE}
