"""What the layout of the source promises."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
import textwrap
from pathlib import Path

import qdq_ep

ROOT = Path(qdq_ep.__file__).parent


def imports():
    """For each module, those of the package that it imports, wherever it does."""
    paths = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
    found = {}
    for module, path in paths.items():
        found[module] = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                found[module] |= {source, *(f"{source}.{alias.name}" for alias in node.names)} & paths.keys()
    return found


def test_no_modules_and_no_folders_import_each_other():
    modules, folders = imports(), {}
    for module, sources in modules.items():
        own = module.split(".")[1]
        folders.setdefault(own, set()).update({source.split(".")[1] for source in sources} - {own})
    for graph in (modules, folders):
        assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph) > 10


def test_the_tools_know_an_op_from_its_own_file_alone():
    """A pool under another name, so that nothing else in the source can know it."""
    script = """
        import numpy as np
        from support import Net
        import qdq_ep
        from qdq_ep.ops import pool, bounds
        from qdq_ep.ops.elementwise import call, multiply, real
        from qdq_ep.ops.registry import op
        from qdq_ep.runtime import cost
        from qdq_ep.tools.op_table import op_table

        @op("LpPool", bound=bounds.summed, cpu_passes=50)
        def lp_pool(b, x, *, kernel_shape, p=2):
            mean = pool.average_pool(b, multiply(b, x, x), kernel_shape=kernel_shape)
            return call(b, "square_root", multiply(b, mean, real(np.prod(kernel_shape))), exact=False)

        net = Net()
        model = net.model(net.op("LpPool", net.activations(1, 4, 90, 90), kernel_shape=[3, 3]))
        session = qdq_ep.InferenceSession(model, placement="all")
        result = qdq_ep.compare(session, net.feed)
        assert result.passed and ("LpPool", "within its terms' bound") in [(c.op_type, c.rule) for c in result.checks]
        assert "LpPool" in [kernel.op_type for kernel in qdq_ep.profile(session, net.feed, runs=1).kernels]
        assert cost.cpu_seconds(session.engine.latest.steps[0].run.pieces[0].plan, 1) > 50 * 88 * 88 * 4 / 1.5e9
        assert "LpPool" in op_table()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
