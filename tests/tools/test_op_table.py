from pathlib import Path

from qdq_ep.tools.op_table import op_table


def test_the_docs_list_the_ops_that_the_code_has():
    assert (Path(__file__).parents[2] / "docs" / "ops.md").read_text() == op_table() + "\n"
