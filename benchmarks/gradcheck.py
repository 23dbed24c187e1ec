"""How `wb.check_gradients` grows with the number of a node's operands.

python -m benchmarks.gradcheck
"""

from threadpoolctl import threadpool_limits

import workbench as wb
from benchmarks.timing import Ratio, Work, best_of_each, print_ratios


def check_a_sum(operands: int) -> Work:
    b = wb.Builder()
    graph = b.build(b.Sum(*(b.input(f"x{n}", (4,)) for n in range(operands))))
    return lambda: wb.check_gradients(graph)


if __name__ == "__main__":
    with threadpool_limits(1):
        large, small = best_of_each([check_a_sum(300), check_a_sum(30)], repeats=3)
    print_ratios("Growth of check_gradients", [Ratio("a Sum of 300 inputs", large, "30 inputs", small, 15)])
