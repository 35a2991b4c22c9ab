"""`tune`, and a cache that can never do harm."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import Net, assert_identical, oracle

import qdq_ep
from qdq_ep.compiler import library, tuning
from qdq_ep.gpu.trials import Trials


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def last_is_fastest(monkeypatch):
    monkeypatch.setattr(
        Trials, "time", lambda _, index, candidates, *how: [1 / (1 + n) for n in range(len(candidates))]
    )


@pytest.fixture
def model(net):
    """A pool that writes a part of a concatenation, so that trying it must not spoil the rest."""
    x = net.input(net.codes((1, 8, 12, 12)), name="x")
    pools = [net.op("MaxPool", x, kernel_shape=[size] * 2, pads=[size // 2] * 4) for size in (3, 5)]
    return net.model(net.op("MaxPool", net.op("Concat", *pools, axis=1), kernel_shape=[2, 2]))


def pool_threads(model, feed):
    session = qdq_ep.InferenceSession(model, placement="all")
    assert_identical(session.run(None, feed)[0], oracle(model, feed)[0])
    return {d.config.threads for d in session.engine.latest.steps[0].run.dispatches if d.variant == "pool.max"}


def entries(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


def test_the_command_times_every_candidate(command, saved, model):
    outcome = command("tune", saved(model), "--json")
    kernels = json.loads(outcome.out)["kernels"]
    assert outcome.code == 0 and sum(kernel["kernel"] == "pool.max" for kernel in kernels) == 3
    assert all(
        k["candidates"] > 1 and 0 < k["winner_seconds"] <= k["default_seconds"] and not k["wrong"] for k in kernels
    )
    assert "got a faster configuration" in command("tune", saved(model)).out


def test_nothing_is_tuned_unasked_and_later_sessions_use_the_winners(model, net, cache, last_is_fastest, monkeypatch):
    assert pool_threads(model, net.feed) == {256} and not cache.exists()
    qdq_ep.tune(model, net.feed)
    assert pool_threads(model, net.feed) == {128}
    monkeypatch.setattr(Trials, "time", lambda _, index, candidates, *how: [1] * len(candidates))
    qdq_ep.tune(model, net.feed)
    assert pool_threads(model, net.feed) == {256} and not entries(cache)


def test_a_fast_candidate_with_wrong_results_never_wins(model, net, last_is_fastest, monkeypatch):
    render = library.render

    def spoilt(template, **context):
        source = render(template, **context)
        return source.replace("store(", "if thread != 7u { store(").replace(")));\n", "))); }\n") if (
            template.startswith("pool/") and context["threads"] == 128
        ) else source  # fmt: skip

    monkeypatch.setattr(library, "render", spoilt)
    result = qdq_ep.tune(model, net.feed)
    assert [kernel.wrong for kernel in result.kernels if kernel.kernel == "pool.max"] == [["threads=128"]] * 3
    assert pool_threads(model, net.feed) == {64}


@pytest.mark.parametrize("damage", [b"", b"\xff\x00" * 9999, b"Threads(threads=12", b"Threads(threads=7)", None])
def test_a_damaged_entry_is_no_entry(model, net, cache, last_is_fastest, damage):
    qdq_ep.tune(model, net.feed)
    for path in entries(cache):
        path.unlink()
        path.mkdir() if damage is None else path.write_bytes(damage)
    assert pool_threads(model, net.feed) == {256}


@pytest.mark.parametrize("change", ["kernels", "driver"])
def test_winners_are_for_one_driver_and_one_source(model, net, last_is_fastest, monkeypatch, change):
    session = qdq_ep.InferenceSession(model, placement="all")
    qdq_ep.tune(session, net.feed)
    if change == "kernels":
        monkeypatch.setattr(library, "version", lambda: "later")
    else:
        monkeypatch.setitem(session.engine.device.handle.adapter.info, "description", "later")
    assert pool_threads(model, net.feed) == {256}


def test_a_cache_that_cannot_be_written_is_reported_and_no_error(command, saved, model, net, cache, last_is_fastest):
    cache.write_text("a file, where a folder should be")
    outcome = command("tune", saved(model))
    assert outcome.code == 0 and "nowhere" in outcome.out
    assert pool_threads(model, net.feed) == {256}


def test_tuning_and_running_at_the_same_time(model, net, last_is_fastest):
    with ThreadPoolExecutor(4) as pool:
        tuned = [pool.submit(qdq_ep.tune, model, net.feed) for _ in range(2)]
        assert set().union(*pool.map(pool_threads, [model] * 6, [net.feed] * 6)) <= {128, 256}
    assert [job.result().unsaved for job in tuned] == [None, None]
    assert pool_threads(model, net.feed) == {128}


def test_a_tuned_float_sum_still_equals_its_stages(last_is_fastest):
    net = Net()
    product = net.op("MatMul", net.input(net.normal(40, 600)), net.normal(600, 24))
    model = net.model(net.q(net.op("Sigmoid", net.qdq(product, 1e-3, np.int16(0))), 1 / 256))
    assert any(kernel.winner != kernel.default for kernel in qdq_ep.tune(model, net.feed).kernels)
    assert qdq_ep.compare(model, net.feed).passed


def test_with_nothing_on_the_gpu_it_says_so(net):
    model = net.model(net.op("Det", net.input(net.normal(3, 3))))
    with pytest.raises(qdq_ep.AdapterError, match="nothing to tune: no node ran on the GPU"):
        qdq_ep.tune(model, net.feed)
