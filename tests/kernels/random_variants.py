"""Random histories with Ifs, in which each run asks for other outputs, keeps some on the GPU, or meets refusals."""

import itertools
import warnings
from unittest import mock

from random_histories import REFUSED, RandomHistory, are_close, check_run
from support import assert_identical, f32

import qdq_ep
from qdq_ep.errors import Declined
from qdq_ep.lowering import tracer


class RandomBranches(RandomHistory):
    def __init__(self, seed):
        self._sizes, self._depth = itertools.count(1), 0
        super().__init__(seed)

    def new_size(self):
        return next(self._sizes)

    def condition(self, x):
        net, axis = self.net, self.choose(0, 2, 3)
        return self.choose(
            lambda: self.feed(lambda: self.rng.random(1) < 0.5),
            lambda: net.op("Less", self.feed(lambda: self.rng.integers(0, 4, 1)), [2]),
            lambda: net.op("Equal", net.op("Mod", self.size_of(x, axis), [2]), [0]),
            lambda: net.op("Greater", net.op("Size", x), self.rng.integers(0, 900, ())),
            lambda: net.constant(self.rng.random(1) < 0.5),
        )()

    def step_if(self, x, channels, size):
        """Both branches keep the shape."""
        steps = [self.step_binary, self.step_activation, self.step_normalize, self.step_attention, self.step_qlinear]
        steps += [self.step_some_statistics, self.step_without_kernel, *[self.step_if] * (self._depth < 2)]

        def branch():
            self._depth += 1
            y, *_ = self.choose(*steps)(x, channels, size)
            self._depth -= 1
            return self.choose(self.quantized, lambda y: self.net.op("Mul", y, f32(0.5)))(y)

        return self.net.choose(self.condition(x), branch, branch), channels, size

    step_if_2 = step_if_3 = step_if_4 = step_if_5 = step_if_6 = step_if_7 = step_if


def check_selection(history, session, feed):
    """Some outputs, from values on the GPU to values on the GPU, are those of a plain run."""
    names = [output.name for output in session.get_outputs() if history.rng.random() < 0.6] or history.outputs[:1]
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, qdq_ep.OrtValue.ortvalue_from_numpy(array, history.choose("cpu", "wgpu")))
    for name in names:
        binding.bind_output(name, history.choose("cpu", "wgpu", "wgpu"))
    plain = session.run(names, feed)
    for _ in range(2):
        session.run_with_iobinding(binding)
        for name, value, expected in zip(names, binding.get_outputs(), plain, strict=True):
            assert_identical(value.numpy(), expected)
            if value.is_resident:
                binding.bind_ortvalue_output(name, value)
    whole = dict(zip((output.name for output in session.get_outputs()), session.run(None, feed)))
    # A value that is no output may fuse with its reader, which can move a near tie by a step.
    assert all(are_close(result, whole[name], 0.2).mean() > 0.8 for name, result in zip(names, plain) if result.size)


def check_random_variants(seed):
    history = RandomBranches(seed)
    share, call = history.choose(0, 0, 0.05, 0.3), tracer._Trace._call
    refused = {node.name for node in history.net.nodes if history.rng.random() < share}

    def call_unless_refused(trace, step):
        if step.node.name in refused:
            raise Declined(REFUSED)
        return call(trace, step)

    with warnings.catch_warnings(action="error", category=qdq_ep.FallbackWarning):
        session = qdq_ep.InferenceSession(history.model, placement="all")
        with mock.patch.object(tracer._Trace, "_call", call_unless_refused):
            for feed in history.feeds():
                if check_run(history, session, feed):
                    check_selection(history, session, feed)
