import json
import os
import textwrap

import pytest

import qdq_ep


def test_the_ratio_is_over_the_faster_peer(command, saved, split_model):
    outcome = command("bench", saved(split_model()[0]), "--placement", "all", "--seconds", 0, "--no-webgpu", "--json")
    result = json.loads(outcome.out)
    ours, peer = result["contestants"]
    assert outcome.code == 0 and (ours["name"], peer["name"]) == ("qdq_ep", result["fastest_peer"])
    assert result["speedup"] == pytest.approx(peer["median"] / ours["median"])
    assert all(0 < c["p10"] <= c["median"] <= c["p90"] and c["first_result"] and c["runs"] == 3 for c in (ours, peer))


def test_a_peer_that_dies_is_reported(command, saved, split_model, tmp_path, monkeypatch):
    plugin = """
        import os, sys
        print("the driver gave up", file=sys.stderr, flush=True)
        os._exit(9)
    """
    (tmp_path / "onnxruntime_ep_webgpu.py").write_text(textwrap.dedent(plugin))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    outcome = command("bench", saved(split_model()[0]), "--seconds", 0)
    assert outcome.code == 0 and "the speed of onnxruntime CPU" in outcome.out
    assert "unavailable: its process ended with status 9: the driver gave up" in outcome.out


def test_a_wrong_feed_raises_in_the_caller(split_model):
    with pytest.raises(qdq_ep.InputError, match="lacks input 'x'"):
        qdq_ep.bench(split_model()[0], {}, seconds=0)
