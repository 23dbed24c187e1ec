from scripts import operator_table
from tests.ops.test_gradients import ONLY_ONCE


def test_the_table_in_the_docs_is_fresh():
    assert operator_table.table() in operator_table.PAGE.read_text("utf-8"), "Run python -m scripts.operator_table"


def test_the_table_claims_the_derivatives_that_are_checked():
    rows = [line.strip("| ").split(" | ") for line in operator_table.table().splitlines() if "| first order |" in line]
    assert {op for family, _, ops in rows if family != "vendor" for op in ops.split(", ")} == ONLY_ONCE
