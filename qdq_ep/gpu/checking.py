"""A mode for tests, in which a kernel checks every index into a buffer or into workgroup memory.

WGSL lets an access out of bounds do anything that stays inside the buffers, or trap. The check is made on the rendered
source, so that no template can forget it.
"""

import re

import numpy as np
import wgpu

VARIABLE = "QDQ_EP_CHECK_BOUNDS"

_STORAGE = re.compile(r"var<storage, \w+> (\w+): array<")
_WORKGROUP = re.compile(r"var<workgroup> (\w+): (array<.*>);")
_LENGTH = re.compile(r", ([^,<>]+)>")
_MATRIX = re.compile(r"alias (\w+) = subgroup_matrix_\w+<[a-z](\d+), (\d+), (\d+)>")
_MATRIX_ACCESS = re.compile(
    r"(subgroupMatrix(?:Load|Store)<(?:(\w+), )?(row|col)_major>\(&(\w+)), ([^,]+), (.*?)([^,]+)\);"
)
_CHECK = """
@group(0) @binding({binding}) var<storage, read_write> stray_accesses: array<atomic<u32>>;

fn in_bounds(index: u32, length: u32) -> u32 {{
  if index >= length {{
    atomicAdd(&stray_accesses[0], 1u);
  }}
  return min(index, length - 1u);
}}
"""


def _closing(source: str, opening: int) -> int:
    depth = 0
    for bracket in re.compile(r"[\[\]]").finditer(source, opening):
        depth += 1 if bracket[0] == "[" else -1
        if not depth:
            return bracket.start()
    raise ValueError("a bracket is not closed")


def _checked(source: str, lengths: dict[str, list[str]]) -> str:
    pattern = re.compile(rf"(?<![\w.])({'|'.join(lengths)})(?=\[)")
    pieces, done = [], 0
    while found := pattern.search(source, done):
        pieces.append(source[done : found.end()])
        done = found.end()
        for length in lengths[found[1]]:
            if source[done] == "[":
                end = _closing(source, done)
                pieces.append(f"[in_bounds(u32({_checked(source[done + 1 : end], lengths)}), {length})]")
                done = end + 1
    return "".join(pieces) + source[done:]


def _with_checked_matrices(source: str, lengths: dict[str, list[str]]) -> str:
    """A matrix is checked by the last item that it reaches. See lib/matrices.wgsl.jinja for the names."""
    sizes = {name: tuple(map(int, numbers)) for name, *numbers in _MATRIX.findall(source)}

    def checked(access: re.Match[str]) -> str:
        start, kind, order, array, offset, stored, pitch = access.groups()
        bits, columns, rows = sizes[kind or "SumMatrix"]
        lines, length = (rows, columns) if order == "row" else (columns, rows)
        reach = f"({lines - 1}u * ({pitch}) + {length * bits}u * ITEMS_PER_VECTOR / 128u - 1u)"
        return f"{start}, in_bounds({offset} + {reach}, {lengths[array][0]}) - {reach}, {stored}{pitch});"

    source, count = _MATRIX_ACCESS.subn(checked, source)
    assert count == source.count("subgroupMatrixLoad") + source.count("subgroupMatrixStore")
    return source


def with_checks(source: str, binding: int) -> str:
    """The shader, counting its stray accesses in one more binding."""
    lengths = {name: [f"arrayLength(&{name})"] for name in _STORAGE.findall(source)}
    lengths |= {
        name: [f"u32({n})" for n in reversed(_LENGTH.findall(array))] for name, array in _WORKGROUP.findall(source)
    }
    return _with_checked_matrices(_checked(source, lengths), lengths) + _CHECK.format(binding=binding)


def assert_no_strays(queue: wgpu.GPUQueue, counter: wgpu.GPUBuffer, kernels: list[str]) -> None:
    if count := int(np.frombuffer(queue.read_buffer(counter), np.uint32)[0]):
        queue.write_buffer(counter, 0, bytes(4))
        raise AssertionError(f"{count} accesses were out of bounds, in one of {', '.join(dict.fromkeys(kernels))}")
