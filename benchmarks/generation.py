"""Times greedy generation for qdq_ep on each adapter and for onnxruntime-genai, each in a process of its own.

    python -m benchmarks.generation FOLDER --adapter dawn wgpu --genai FOLDER CAPTURED_FOLDER --prompt 512 8000

genai takes its provider, and whether to capture a graph, from each folder's genai_config.json.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import qdq_ep

type Stream = Callable[[list[int]], Iterator[int]]

NEW_TOKENS, ROUNDS = 64, 3
PROMPT_IDS = 3, 500  # within any vocabulary, and past the usual special tokens


def ours(folder: str, adapter: str, placement: str, longest: int) -> Stream:
    generator = qdq_ep.Generator(folder, placement, adapter)
    return functools.partial(generator.stream, max_new_tokens=NEW_TOKENS, stop=[])


def genai(folder: str, longest: int) -> Stream:
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"  # as in qdq_ep/cpu/peers.py
    import onnxruntime_ep_webgpu as plugin
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    og.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    model = og.Model(folder)

    def tokens(generator: og.Generator, prompt: list[int]) -> Iterator[int]:
        generator.append_tokens(prompt)
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def stream(prompt: list[int]) -> Iterator[int]:
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(do_sample=False, min_length=longest, max_length=longest)
        return tokens(og.Generator(model, parameters), prompt)

    return stream


def measure(open_stream: Callable[[int], Stream], length: int) -> str:
    """The first round is the warm-up. A token's time is the median of the best round."""
    prompt, opened = np.random.default_rng(0).integers(*PROMPT_IDS, length).tolist(), time.perf_counter()
    stream, rounds = open_stream(length + NEW_TOKENS), []
    for _ in range(1 + ROUNDS):
        tokens, start = stream(prompt), time.perf_counter()
        written, stamps = zip(*((token, time.perf_counter()) for token in itertools.islice(tokens, NEW_TOKENS)))
        rounds.append((stamps[0] - opened, stamps[0] - start, np.median(np.diff(stamps))))
        del tokens  # and its cache
    first, prompt_seconds, token_seconds = np.min(rounds, axis=0)
    return (
        f"{token_seconds * 1e3:.2f} ms a token, {prompt_seconds * 1e3:.1f} ms for the prompt, "
        f"the first token {first:.1f} s after the import began; it wrote {list(written[:4])}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--adapter", nargs="+", default=["dawn", "wgpu"])
    parser.add_argument("--placement", default="auto")
    parser.add_argument("--genai", nargs="+", default=[], metavar="FOLDER")
    parser.add_argument("--prompt", nargs="+", type=int, default=[512], metavar="TOKENS")
    arguments = parser.parse_args()
    contestants = {
        f"qdq_ep on {adapter}": functools.partial(ours, arguments.folder, adapter, arguments.placement)
        for adapter in arguments.adapter
    } | {f"genai on {folder}": functools.partial(genai, folder) for folder in arguments.genai}
    for length, (name, open_stream) in itertools.product(arguments.prompt, contestants.items()):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            timing = process.submit(measure, open_stream, length)
        print(f"{name}, a prompt of {length}: {timing.exception() or timing.result()}", flush=True)


if __name__ == "__main__":
    main()
