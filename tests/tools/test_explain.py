import json

import numpy as np
from support import Net

import qdq_ep


def test_an_unsupported_op_is_the_cause_of_two_islands(split_model):
    result = qdq_ep.explain(*split_model(), placement="all")
    assert [island.provider for island in result.islands] == ["wgpu", "cpu", "wgpu"]
    assert result.islands[1].causes == ["LpNormalization has no kernel"]
    (refusal,) = result.refusals
    assert (refusal.cause, refusal.nodes, refusal.splits) == ("LpNormalization has no kernel", ["blocker"], [(0, 2)])
    assert "ops that have kernels" in refusal.remedy


def test_the_bytes_at_each_edge(split_model):
    crossings = qdq_ep.explain(*split_model(), placement="all").crossings
    found = {(crossing.island, crossing.direction): crossing.bytes for crossing in crossings}
    assert found == {(0, "upload"): 512, (0, "readback"): 256, (2, "upload"): 256, (2, "readback"): 256}
    assert [crossing.node for crossing in crossings if crossing.direction == "upload"] == [None, "blocker"]


def test_a_node_that_cannot_be_planned_is_told_from_those_it_takes_along():
    net = Net()
    x = net.qdq(net.input(net.normal(1, 1, 4, 4)))
    x = net.op("Resize", x, None, np.float32([1, 1, 2, 2]), mode="cubic", name="resize")
    result = qdq_ep.explain(net.model(net.qdq(x)), net.feed, placement="all")
    assert result.refusals[0].nodes == ["resize"]
    assert [refusal.is_consequence for refusal in result.refusals[1:]] == [True] * (len(result.refusals) - 1)


def test_a_session_keeps_its_placement(split_model):
    model, feed = split_model()
    result = qdq_ep.explain(qdq_ep.InferenceSession(model, placement="qdq"), feed)
    assert result.placement == "qdq"
    assert [record.name for record in result.blocking] == ["product", "blocker"]


def test_require_gpu_lists_every_blocking_node(command, saved, tmp_path):
    net = Net()
    x = net.qdq(net.input(net.normal(8)))
    clean = saved(net.model(x), "clean.onnx")
    for index in range(30):
        x = net.op("LpNormalization", x, axis=0, name=f"blocker{index}.")
    for tool in (["explain", "--json"], ["run", "--output", tmp_path / "out.npz"]):
        outcome = command(*tool, saved(net.model(x)), "--placement", "all", "--require-gpu")
        assert outcome.code == 1 and not (tmp_path / "out.npz").exists()
        assert all(f"blocker{index}." in outcome.err for index in range(30))
        assert command(*tool, clean, "--placement", "all", "--require-gpu").code == 0


def test_every_node_has_its_provider_and_kernel(command, saved, split_model):
    arguments = "explain", saved(split_model()[0]), "--placement", "all"
    nodes = {node["name"]: node for node in json.loads(command(*arguments, "--json").out)["nodes"]}
    assert nodes["product"]["kernel"].startswith("matmul.") and nodes["blocker"]["provider"] == "cpu"
    printed = command(*arguments, "--nodes", "--top", 1).out
    assert all(name in printed for name in nodes)
