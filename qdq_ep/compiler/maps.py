"""The two kernels that need no anchor: an elementwise map, and a map over rows with their reductions."""

from .. import dtypes
from . import library
from .address import Space
from .dims import Size, bucket, ceil_div, multiple_of, same
from .layout import QUAD
from .shader import Shader
from .tensor import Apply, RowReduction, Tensor, View, walk

THREADS = 256
# From here on the GPU is full, and a thread needs several loads in flight to reach the memory's bandwidth.
_LARGE_MAP = 1 << 21
_ROW_THREADS = 128
_ROW_QUADS_PER_THREAD = 4
_ARITHMETIC = {"elementwise.add", "elementwise.subtract", "elementwise.multiply"}


def _map_variant(shader: Shader, root: Tensor, count: Size) -> library.Variant:
    """The variant follows from what the expression holds and from how its parameters are reached."""
    parts = walk(root)
    calls = [part for part in parts if isinstance(part, Apply) and not part.function.startswith("lib.")]
    packages = [call.function.split(".")[0] for call in calls]
    quantized = "quantize_linear" in packages and "dequantize_linear" in packages

    def access(parameter: Tensor) -> tuple[str, View]:
        view = next(part for part in reversed(walk(parameter)) if isinstance(part, View))
        return shader.accesses[view], view

    if packages in (["quantize_linear"], ["dequantize_linear"]):
        how, scale = access(calls[0].arguments[1])
        return library.choose(
            packages[0],
            access=how,
            blocked=scale.blocks is not None,
            zero_point=len(calls[0].arguments) > 2,
            tail=not multiple_of(count, QUAD),
        )
    if "batch_normalization" in packages:
        how, _ = access(calls[len(packages) - 1 - packages[::-1].index("batch_normalization")].arguments[1])
        return library.choose("batch_normalization", access=how, quantized=quantized)
    functions = {call.function.removesuffix("_ieee") for call in calls}
    return library.choose(
        "elementwise",
        table="elementwise.table_index" in functions,
        gather=any(isinstance(part, View) and part.picks for part in parts),
        quantized_arithmetic=quantized and bool(functions & _ARITHMETIC),
        copy=not calls,
    )


def emit_map(shader: Shader, root: Tensor, destination: View, space: Space, columns: range | None) -> None:
    shader.result(root, destination, space)
    count = len(columns) if columns else space.cols
    quads_per_word = max(1, 8 // dtypes.storage_bits(destination.dtype))
    repeats = 4 // quads_per_word if count >= _LARGE_MAP else 1
    shader.launch(
        _map_variant(shader, root, count),
        ceil_div(count, QUAD * quads_per_word * repeats * THREADS),
        {},
        first=shader.uniform(columns.start) if columns else "0u",
        end=shader.uniform(columns.stop if columns else count),
        threads=THREADS,
        repeats=repeats,
        quads_per_word=quads_per_word,
    )


def emit_rows(shader: Shader, root: Tensor, destination: View, reductions: list[RowReduction]) -> None:
    shape, axis = reductions[0].source.shape, reductions[0].axis
    space = Space.along(shape, axis)
    given: dict[Tensor, str] = {}
    for index, reduction in enumerate(reductions):
        shader.function(f"term{index}", reduction.source, space, given)
        given[reduction] = f"reduced{index}"
    shader.result(root, destination, Space.along(root.shape, axis), given)

    quads = -(-bucket(shape[axis]) // QUAD)
    row_threads = min(THREADS, 1 << (-(-quads // _ROW_QUADS_PER_THREAD) - 1).bit_length())
    threads = max(_ROW_THREADS, row_threads)
    whole_rows = same(root.shape[axis], shape[axis])
    shader.launch(
        library.choose("reduce", rows=True, whole_rows=whole_rows),
        ceil_div(space.rows, threads // row_threads),
        {"rows": space.rows, "length": shape[axis]},
        kinds=tuple(reduction.kind for reduction in reductions),
        threads=threads,
        row_threads=row_threads,
        passes=-(-quads // row_threads),
        ragged=not multiple_of(shape[axis], QUAD),
        whole_rows=whole_rows,
    )
