"""For each exercise of each lesson: what the reader is to change, its solution, and then some likely mistakes."""

_WIDE_B, _NARROW_A = 'wide_b = b.MatMul(x, up_b, name="wide_b")', 'narrow_a = b.MatMul(wide_a, down_a, name="narrow_a")'
_SLICES = "slices = {}  # Change these.\nneeds_a_sum = {}  # And these.\nneeds_zeros = {}"
_LOG = '"sum2", "wide2", "sum1", "wide3", "sum1", "sum3", "total"'

ATTEMPTS = {
    "01": [("[1, 1, 1]", "[0.25, 1, 4]", "[1, 4, 16]", "[-1, 1, 4]")],
    "02": [
        ("4, 6", "5, 5", "5, 4", "4, 4", "5, 6", "6, 5"),
        ("ready[0]", 'min(ready, key=lambda node: node.op != "ReduceSum")', "min(ready, key=lambda node: node.op)"),
        (
            _LOG,
            '"wide2", "sum2", "sum1", "wide3", "sum3", "total"',
            '"wide2", "sum2", "sum1", "wide3", "sum1", "sum3", "total"',
            '"sum2", "wide2", "sum1", "wide3", "sum3", "total"',
            '"sum1"',
        ),
    ],
    "03": [("[0, 1, 2, 3, 4]", "[1, 4, 0, 2, 3]", "[2, 0, 3, 4, 1]", "[1, 1, 0, 2, 3]")],
    "04": [
        (
            _SLICES.format([(0, 2), (2, 4), (4, 6)], False, False),
            _SLICES.format([(0, 3), (1, 4), (2, 4)], True, True),
            _SLICES.format([(0, 3), (1, 4), (2, 4)], True, False),
            _SLICES.format([(0, 3), (1, 4), (2, 3), (3, 4)], True, True),
        )
    ],
    "05": [("1.0", "(2 / (1 + 0.5**2)) ** 0.5", "2**0.5")],
    "06": [("safe = p", "safe = b.Where(p > 0, p, 1.0)", "safe = p + 0.1", "safe = b.Where(p > 0, p, 0.0)")],
    "07": [
        (
            f"{_WIDE_B}\n{_NARROW_A}",
            f"{_NARROW_A}\n{_WIDE_B}",
            f"{_NARROW_A}\n{_WIDE_B.replace('up_b', 'up_a')}",
        )
    ],
    "08": [("dy, dy", "dy * a / np.hypot(a, b), dy * b / np.hypot(a, b)", "a / np.hypot(a, b), b / np.hypot(a, b)")],
    "09": [("np.abs(x).max() / 127", "np.abs(x).max(axis=0) / 127", "np.abs(x) / 127")],
    "10": [
        (
            "if x.abs().max() > 3:  # Change this,\n            x = torch.tanh(x)  # and this.",
            "x = torch.where(x.abs().max() > 3, torch.tanh(x), x)",
            "x = torch.tanh(x)",
        )
    ],
    "11": [("return 0", "return past", "return 2 * past")],
    "12": [("return 0", "return b.ReduceMax(x)", "return b.ReduceMean(x)", "return 120")],
}
