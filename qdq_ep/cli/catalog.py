"""What `kernels` and `adapters` list."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from ..compiler import library
from ..errors import InputError
from ..gpu.adapters import Adapter
from ..tools.kernels.timing import KernelTiming
from . import text
from .report import Column, Fact, Report, Table


@dataclass(frozen=True)
class Package:
    """A folder of kernels. One that holds only shared templates has no variants."""

    name: str
    variants: dict[str, str]  # kernel: description
    files: dict[str, str]  # path: sha256


def packages(only: str | None) -> list[Package]:
    names = sorted({*library.packages(), *(file.parent.name for file in library.ROOT.glob("*/*.jinja"))})
    if only is not None and only not in names:
        raise InputError(f"there is no kernel package {only!r}; there are {', '.join(names)}")
    found = []
    for name in [only] if only else names:
        variants = library.variants(name) if name in library.packages() else []
        files = sorted(file for file in (library.ROOT / name).iterdir() if file.suffix in (".json", ".jinja"))
        digests = {f"{name}/{file.name}": hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
        found.append(Package(name, {variant.full_name: variant.description for variant in variants}, digests))
    return found


def packages_report(found: Sequence[Package]) -> Report:
    variants = [row for package in found for row in package.variants.items()]
    files = [row for package in found for row in package.files.items()]
    return Report(
        f"{text.plural(len(variants), 'variant')} in {text.plural(sum(bool(p.variants) for p in found), 'package')}",
        tables=[
            Table("Variants", [Column("kernel"), Column("for")], variants),
            Table("Files", [Column("file"), Column("sha256")], files),
        ],
    )


def timings_report(timings: Sequence[KernelTiming]) -> Report:
    columns = [Column("case"), Column("kernel"), Column("time", text.seconds), Column("memory", text.bandwidth)]
    columns += [Column("of a copy", text.share), Column("arithmetic", text.throughput)]
    columns += [Column("configuration")]
    rows = [
        (
            t.case,
            t.kernel,
            t.seconds,
            t.bytes_per_second,
            t.share_of_copy,
            t.operations_per_second or None,
            t.configuration,
        )
        for t in timings
    ]
    return Report(text.plural(len(rows), "benchmark"), tables=[Table("GPU time of each case", columns, rows)])


def adapters_report(adapters: Sequence[Adapter], default: Adapter | None) -> Report:
    columns = [Column("index", str), *map(Column, ("name", "back end", "implementation", "kind", "features"))]
    rows = [
        (a.index, a.name, a.backend, a.implementation, a.kind, ", ".join(a.features) or "none", a.binding_bytes)
        for a in adapters
    ]
    return Report(
        text.plural(len(rows), "adapter"),
        facts=[Fact("Default", f"{default.index}: {default}")] if default else [],
        tables=[Table("Best first, for each implementation", [*columns, Column("largest binding", text.size)], rows)],
        notes=[] if rows else ["Install the GPU's driver, or a software one such as Debian's mesa-vulkan-drivers."],
    )
