"""The compiler's integer logic against plain integers, on seeded random cases."""

import itertools
import operator

import numpy as np
import pytest

from qdq_ep import dtypes
from qdq_ep.compiler import dims, layout
from qdq_ep.compiler.address import Space, locate, span
from qdq_ep.compiler.buffers import Input, Temporary
from qdq_ep.compiler.dims import Dim, Symbols, hint
from qdq_ep.compiler.kernel import Kernel
from qdq_ep.compiler.program import Output, Program
from qdq_ep.compiler.schedule.map import Map
from qdq_ep.compiler.shader import Shader
from qdq_ep.compiler.spec import Numbers
from qdq_ep.compiler.target import Target
from qdq_ep.compiler.tensor import View

pytestmark = pytest.mark.parametrize("seed", range(10))

ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, dims.ceil_div, min, max)
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def pick(rng, options):
    return options[rng.integers(len(options))]


def compute(recipe, free):
    """The same code on symbols or on integers. A comparison is a branch, as in a lowering."""
    values = [*free, 1, 2, 4, 6, -3]
    for function, left, right in recipe:
        left, right = values[left], values[right]
        values.append(
            (left if function(left, right) else right + 1) if function in COMPARISONS else function(left, right)
        )
    return values


def traced_cases(rng, count):
    """Traced values, each with the plain values for some other sizes that pass its guards."""
    for _ in range(count):
        recipe = [(pick(rng, ARITHMETIC * 2 + COMPARISONS), *rng.integers(7 + step, size=2)) for step in range(6)]
        symbols, first = Symbols(), rng.integers(1, 9, 2).tolist()
        try:
            traced = compute(recipe, [*map(symbols.free, first)])
        except ZeroDivisionError:
            continue
        evaluate = symbols.compile(traced)
        assert evaluate(*first) == compute(recipe, first) == [*map(hint, traced)]
        for free in itertools.product(range(1, 9), repeat=2):
            if (found := evaluate(*free)) is not None:
                yield traced, found, compute(recipe, free)


def test_sizes_that_pass_the_guards_get_what_integers_give(seed):
    cases = list(traced_cases(np.random.default_rng(seed), 100))
    assert len(cases) > 1000
    assert [found for _, found, _ in cases] == [plain for _, _, plain in cases]


def test_what_is_proved_of_sizes_holds_for_all(seed):
    proofs = 0
    for traced, _, plain in traced_cases(np.random.default_rng(seed), 15):
        for (left, x), (right, y) in itertools.combinations(zip(traced, plain), 2):
            assert not dims.same(left, right) or x == y
            assert not dims.multiple_of(right, 4) or y % 4 == 0
            assert not (isinstance(right, Dim) and right.exceeds(left)) or y > x
            if isinstance(left, Dim) and x and dims.quotient(right, left) is not None:
                assert y % x == 0
                proofs += 1
    assert proofs


def test_a_bucket_is_the_least_power_of_two_that_bounds_a_varying_size(seed):
    for size in np.random.default_rng(seed).integers(1, 1100, 50).tolist():
        assert Numbers({"n": size}, ["n"]).bucket("n", 16) == min(2**k for k in range(4, 12) if 2**k >= size)
        assert Numbers({"n": size}, []).bucket("n", 16) == size


def addresses(view):
    index = np.indices(view.shape)
    return view.offset + sum(index[axis] // view.block(axis) * view.strides[axis] for axis in range(view.rank))


def random_view(rng):
    """A view after some movements, each checked against numpy's."""
    shape = tuple(pick(rng, (1, 2, 3, 4, 8)) for _ in range(rng.integers(1, 5)))
    view = layout.allocate(dtypes.FLOAT, shape, pick(rng, (None, tuple(rng.permutation(len(shape)).tolist()))))
    for _ in range(rng.integers(4)):
        before, axis = addresses(view), int(rng.integers(view.rank))
        order, start, step = (
            rng.permutation(view.rank).tolist(),
            int(rng.integers(view.shape[axis])),
            pick(rng, (1, 2, -1)),
        )
        taken = np.arange(view.shape[axis])[start::step]
        merged = pick(rng, [(-1,), (view.shape[0], -1), (-1, view.shape[-1]), (1, -1)])
        moved, expected = pick(rng, [
            (layout.transpose(view, order), before.transpose(order)),
            (layout.window(view, axis, start, len(taken), step), before.take(taken, axis)),
            (layout.reshape(view, before.reshape(merged).shape), before.reshape(merged)),
            (layout.broadcast(view, (3, *view.shape)), np.stack([before] * 3)),
        ])  # fmt: skip
        if moved:
            np.testing.assert_array_equal(addresses(moved), expected)
            view = moved
    if rng.random() < 0.3:
        blocks = tuple(pick(rng, (1, 1, 2, 3, 4)) for _ in view.shape)
        shape = tuple(size * block - int(rng.integers(block)) for size, block in zip(view.shape, blocks))
        view = View(view.dtype, shape, view.buffer, view.strides, view.offset, blocks)
    return view


def located(address, row, col):
    total = np.full(np.broadcast(row, col).shape, address.offset)
    for counter, divisor, extent, block, stride in address.terms:
        steps = {"row": row, "col": col}[counter] // divisor
        total += (steps % extent if extent else steps) // block * stride
    return total


def test_an_address_finds_each_element_and_its_access_is_as_it_says(seed):
    rng, accesses = np.random.default_rng(seed), set()
    for _ in range(300):
        view = random_view(rng)
        order, split = rng.permutation(view.rank).tolist(), int(rng.integers(view.rank))
        space = Space(view.shape, tuple(order[:split]), tuple(order[split:]), padded=pick(rng, (True, False)))
        address = locate(view, space)
        spare = [(0, space.extent(axis) - view.shape[axis]) for axis in order]
        expected = np.pad(addresses(view).transpose(order), spare, constant_values=-1).reshape(space.rows, -1)
        expected = np.pad(expected, [(0, 0), (0, -space.cols % 4)], constant_values=-1)
        found, live = located(address, *np.indices(expected.shape)), expected >= 0
        assert (found == expected)[live].all()
        quads, live = found.reshape(-1, 4), live.reshape(-1, 4)
        first, last = quads[:, :1], quads[:, 3:]
        promise = {
            "vector": (quads == first + np.arange(4)) & (first % 4 == 0),
            "splat": quads == first,
            "straddle": (quads == first) | (quads == last) | bool(view.blocks),
            "lanes": live,
        }[address.access]
        assert promise[live].all()
        accesses.add(address.access)
    assert accesses >= {"vector", "splat", "lanes"}


def test_a_span_is_the_lowest_and_highest_element_read(seed):
    rng = np.random.default_rng(seed)
    for _ in range(300):
        view = random_view(rng)
        space = Space(view.shape, (), tuple(rng.permutation(view.rank).tolist()), padded=pick(rng, (True, False)))
        address, (first, last) = locate(view, space), sorted(rng.integers(space.cols, size=2).tolist())
        read = located(address, 0, np.arange(first, last + 1))
        assert span(address, first, last) == (read.min(), read.max())


def test_no_buffer_is_overwritten_while_it_is_needed(seed):
    rng, shared = np.random.default_rng(seed), 0
    for _ in range(100):
        buffers, kernels = [Input(int(rng.integers(1, 99)), f"x{i}") for i in range(rng.integers(1, 4))], []
        for _ in range(rng.integers(1, 12)):
            read = {pick(rng, buffers) for _ in range(rng.integers(3))}
            # A Concat writes one buffer from several dispatches.
            written = (
                buffers[-1] if rng.random() < 0.2 and buffers[-1] not in read else Temporary(int(rng.integers(1, 99)))
            )
            shader = Shader(Target())
            for buffer in (*read, written):
                shader.bind(buffer, "u32", writable=buffer is written)
            kernels.append(Kernel(Map(4, 1), shader))
            buffers.append(written)
        outputs = {f"y{i}": Output(pick(rng, buffers), dtypes.FLOAT, ()) for i in range(2)}
        program = Program(Symbols(), kernels, outputs, Target())
        slots, held, seen = program.slots, {}, set()
        steps = [[(buffer, True) for buffer in program.inputs.values()], *(k.bindings for k in kernels)]
        for step in [*steps, [(output.buffer, False) for output in outputs.values()]]:
            for buffer, writes, *_ in step:
                if writes and buffer not in seen:
                    held[slots[buffer]] = buffer
                    seen.add(buffer)
            assert all(held[slots[buffer]] is buffer for buffer, *_ in step)
        assert all(program.plan([]).slot_bytes()[slot] >= buffer.nbytes for buffer, slot in slots.items())
        shared += len(slots) - len(set(slots.values()))
    assert shared > 100
