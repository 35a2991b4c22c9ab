"""InferenceSession: onnxruntime's class of this name, with the quantized work on the GPU."""

import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

import onnxruntime

from .binding import IOBinding, OrtValue
from .cpu.ort import saturates, save_optimized
from .cpu.replacements import Adapters, Replacements
from .errors import InputError, ModelError, one_line
from .gpu.adapters import list_adapters
from .gpu.edges import Kept
from .gpu.runner import NONE_KEPT
from .graph.declared import ModelMetadata, NodeArg
from .graph.load import Loaded, ModelSource, read
from .graph.tensors import slots
from .graph.weights import return_freed_memory, take_checksums
from .ort.opening import OrtError
from .ort.options import safe_options
from .runtime.engine import Engine
from .runtime.explain import NodeRecord, explain
from .runtime.feeds import unknown_name
from .runtime.profiling import Profiler
from .runtime.providers import PROVIDER, ProviderOptions, Providers, split_providers
from .runtime.repeats import Repeat
from .runtime.settings import Settings
from .runtime.shortcuts import Shortcuts
from .runtime.variants import Variants

_ASYNC_THREADS = 4


def get_available_providers() -> list[str]:
    return [PROVIDER] * bool(list_adapters()) + onnxruntime.get_available_providers()


class InferenceSession:
    """Runs a model as onnxruntime's class of this name does. Any number of threads may share one."""

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Providers | None = None,
        placement: str | ProviderOptions | None = "auto",
        adapter: int | str | None = None,
        *,
        provider_options: ProviderOptions | None = None,
        disabled_optimizers: Collection[str] | None = None,
        enable_fallback: bool = True,
    ) -> None:
        """`providers` serve the CPU islands, and do not keep work off the GPU."""
        if not isinstance(placement, str):  # onnxruntime's fourth argument
            provider_options = provider_options if placement is None else placement
            placement = "auto"
        self._source = path_or_bytes
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._options = sess_options
        self._replacements = Replacements(sess_options) if sess_options else None
        for_islands = self._replacements.island_options() if self._replacements else None
        self._settings = Settings(
            placement, adapter, for_islands, disabled_optimizers=disabled_optimizers or (), fallback=enable_fallback
        )
        if sess_options and sess_options.enable_profiling:
            self._settings.profiler = Profiler(sess_options.profile_file_prefix)
        self._lock = threading.Lock()
        self._workers = ThreadPoolExecutor(_ASYNC_THREADS, "qdq_ep.run_async")
        self._open(providers, provider_options)
        if sess_options and sess_options.optimized_model_filepath:
            try:
                save_optimized(path_or_bytes, safe_options(sess_options, saturates()), self._settings.providers)
            except OrtError as error:
                raise ModelError(f"{self.engine.graph.label}: the optimized model cannot be saved: {error}") from error

    def _read(self) -> Loaded:
        replacements = self._replacements
        return read(self._source, replacements.data_folder, replacements.apply) if replacements else read(self._source)

    def _open(self, providers: Providers | None, provider_options: ProviderOptions | None) -> None:
        own, others = split_providers(providers, provider_options)
        settings, loaded = replace(self._settings, providers=list(others.items()), **own), self._read()
        tensors = [slot.tensor for slot in slots(loaded.model)]
        self.variants = Variants(loaded._replace(options=settings.options), settings)
        self.engine = self._default = self.variants.default  # `engine` is that of the latest run
        self._shortcuts = Shortcuts(self._default)
        take_checksums(tensors)  # last, since the CPU islands have read their own
        self._settings = settings
        self._adapters: Adapters | None = None
        self._outputs = {str(value.name) for value in self.engine.graph.outputs}

    def engine_for(self, feed: Mapping[str, Any]) -> Engine:
        self.engine, _ = self.variants.engine_for(feed)
        return self.engine

    def _check_outputs(self, names: Sequence[str] | None) -> None:
        if isinstance(names, str):
            raise InputError(f"output_names is a list, such as [{names!r}]")
        for name in names or ():
            if name not in self._outputs:
                raise unknown_name("output", name, (str(value.name) for value in self._default.graph.outputs))

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: onnxruntime.RunOptions | None,
        kept: Kept = NONE_KEPT,
    ) -> list[Any]:
        self._check_outputs(names)
        if run_options and self.variants.overridable and not run_options.terminate:
            self._adapters = self._adapters or Adapters(self._default.graph.overridable)
            if weights := self._adapters.weights(run_options):
                feed, run_options = {**feed, **weights}, None  # onnxruntime would feed them to every island again
        engine, inputs = self.variants.engine_for(feed)
        self.engine = engine
        return engine.run(inputs, names, run_options, kept)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: onnxruntime.RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all. No other is computed. They belong to the caller: no later run changes them."""
        may_carry_weights = run_options and self.variants.overridable
        if not may_carry_weights and (results := self._shortcuts.run(output_names, input_feed, run_options)):
            self.engine = self._default
            return results
        results = self._run(output_names, input_feed, run_options)
        if not self.variants.chooses_branches:
            self._shortcuts.learn(output_names, input_feed)
        return results

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: onnxruntime.RunOptions | None = None,
    ) -> None:
        """Runs on another thread, then calls `callback(outputs, user_data, error)`. `error` is empty on success."""

        def report(future: Future) -> None:
            error = future.exception()
            callback([] if error else future.result(), user_data, one_line(error) if error else "")

        self._default.check_usable()
        self._workers.submit(self.run, output_names, dict(input_feed), run_options).add_done_callback(report)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: onnxruntime.RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(result) for result in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: onnxruntime.RunOptions | None = None) -> None:
        if iobinding.session is not self:
            raise InputError("the IOBinding belongs to another session")
        if not run_options and iobinding.run_again(self._default):
            self.engine = self._default
        else:
            iobinding.run(lambda names, feed, kept: self._run(names, feed, run_options, kept), self._repeat)

    def _repeat(self, names: Sequence[str], feed: Mapping[str, Any], kept: Kept) -> Repeat | None:
        engine = self._default
        is_plain = not self.variants.chooses_branches and feed.keys() == {value.name for value in engine.graph.inputs}
        return (
            Repeat.of(engine, engine.latest, names, feed, kept)
            if is_plain and engine.latest and engine.latest.steps
            else None
        )

    def explain(self) -> list[NodeRecord]:
        """A record for each node of the model as given, for the latest run."""
        return explain(self.engine)

    def get_inputs(self) -> list[NodeArg]:
        graph = self._default.graph
        return [*map(graph.declared.node_arg, graph.inputs)]

    def get_outputs(self) -> list[NodeArg]:
        graph = self._default.graph
        return [*map(graph.declared.node_arg, graph.outputs)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        graph = self._default.graph
        return [*map(graph.declared.node_arg, graph.overridable)]

    def get_modelmeta(self) -> ModelMetadata:
        return self._default.graph.declared.metadata

    def get_session_options(self) -> onnxruntime.SessionOptions:
        return self._options or onnxruntime.SessionOptions()

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        own = {"placement": self._settings.placement, "adapter": str(self._default.adapter)}
        return ({PROVIDER: own} if self._default.device else {}) | dict(self._settings.providers)

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Opens the model again."""
        self._default.check_usable()
        with self._lock:
            self._open(providers, provider_options)

    def disable_fallback(self) -> None:
        """From now on a failure of the GPU raises AdapterError, in place of moving the work to the CPU."""
        self._settings.fallback = False

    def enable_fallback(self) -> None:
        self._settings.fallback = True

    def get_profiling_start_time_ns(self) -> int:
        return self._settings.profiler.start_ns if self._settings.profiler else 0

    def end_profiling(self) -> str:
        """The path of the Chrome trace; empty unless the options enabled profiling."""
        profiler, self._settings.profiler = self._settings.profiler, None
        islands = {island for engine in self.variants.engines for island in engine.cpu_islands.opened}
        return profiler.write(session for island in islands for session in island.ort_sessions) if profiler else ""

    def trim(self) -> None:
        """Free the activations on the GPU, and keep the weights."""
        for engine in self.variants.engines:
            engine.trim()

    def close(self) -> None:
        """Free the model's memory, on the GPU and on the host. Outputs stay valid, those on the GPU too."""
        self.end_profiling()
        self._shortcuts.clear()
        self.variants.close()
        self._workers.shutdown(wait=False)
        self._source = b""
        return_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
