"""Each kernel package against its own manifest and cases."""

import pytest
from support import check, kernels

from qdq_ep.compiler import library
from qdq_ep.tools.kernels.cases import read_cases
from qdq_ep.tools.kernels.rendering import wgsl_of

VARIANTS = [variant for package in library.packages() for variant in library.variants(package)]
CASES = {
    f"{package}-{case.name}": case
    for package in library.packages()
    for case in read_cases(library.ROOT / package / "test.json")
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case_runs_its_kernels_correctly(case, adapter_for_case):
    model, feed = case.build()
    assert case.kernels
    assert set(case.kernels) <= set(kernels(check(model, feed)))


def test_every_variant_is_exercised():
    assert {variant.full_name for variant in VARIANTS} == {kernel for case in CASES.values() for kernel in case.kernels}


def test_manifests_name_templates_that_exist():
    assert [t for variant in VARIANTS for t in variant.templates if not (library.ROOT / t).is_file()] == []


@pytest.mark.parametrize("package", library.packages())
def test_benchmarks_name_real_variants(package):
    cases = read_cases(library.ROOT / package / "bench.json")
    assert cases
    assert {kernel for case in cases for kernel in case.kernels} <= {v.full_name for v in library.variants(package)}


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.full_name)
def test_variant_renders_without_an_adapter(variant):
    assert "fn main(" in wgsl_of(variant.full_name)
