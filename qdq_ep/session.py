"""InferenceSession."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime

from .graph.graph import Graph
from .graph.load import ModelSource
from .runtime.engine import Engine, Settings
from .runtime.explain import NodeRecord, explain
from .runtime.feeds import unknown_name


class InferenceSession:
    """Runs a model as onnxruntime's class of this name does, with its quantized work on the GPU."""

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        placement: str = "auto",
        adapter: int | str | None = None,
    ) -> None:
        self._source = path_or_bytes
        self._settings = Settings(placement, adapter, sess_options)
        self.engine = self._default = Engine(Graph(path_or_bytes), self._settings)
        self._overridable = frozenset(str(value.name) for value in self.engine.graph.overridable)
        self._engines = {frozenset[str](): self.engine}
        self._outputs = {str(value.name): index for index, value in enumerate(self.engine.graph.outputs)}

    def engine_for(self, feed: Mapping[str, Any]) -> Engine:
        """Initializers are folded and packed as constants, so a feed that overrides some needs its own engine."""
        overridden = self._overridable.intersection(feed)
        if overridden not in self._engines:
            self._engines[overridden] = Engine(Graph(self._source, overridden), self._settings)
        self.engine = self._engines[overridden]
        return self.engine

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: onnxruntime.RunOptions | None = None,
    ) -> list[Any]:
        for name in output_names or ():
            if name not in self._outputs:
                raise unknown_name("output", name, self._outputs)
        results = self.engine_for(input_feed).run(input_feed, run_options)
        return [results[self._outputs[name]] for name in output_names] if output_names else results

    def explain(self) -> list[NodeRecord]:
        """A record for each node of the model as given, for the latest run."""
        return explain(self.engine)
