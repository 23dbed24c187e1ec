"""Small models and data sets for scans."""

import numpy as np

import workbench as wb


def two_faults():
    """A negative x fails at "log", and an x of 100 or more at "exp"."""
    b = wb.Builder("two")
    x = b.input("x", ("batch", 2))
    return b.build(b.Add(b.Log(x, name="log"), b.Exp(x, name="exp"), name="y"))


def sample(value):
    return {"x": np.array([[1, value]], np.float32)}


def mixed(count=60):
    """The samples, and the causes that a scan of `two_faults` has to find."""
    values = [-1 if at % 7 == 3 else 200 if at % 11 == 5 else 1 + at / count for at in range(count)]
    positions = {"log": -1, "exp": 200}
    return [*map(sample, values)], {n: [at for at, v in enumerate(values) if v == bad] for n, bad in positions.items()}


def clipped(limit, end="Sqrt"):
    """Two limits differ only on a larger x, and an ArgMax hides that from the output."""
    b = wb.Builder("clipped")
    h = b.Min(b.input("x", ("batch", 2)), np.float32(limit), name="clip")
    return b.build(b.ArgMax(h, axis=1, name="y") if end == "ArgMax" else b.Sqrt(h, name="y"))


def through(op):
    """A registered operator before a Log."""
    b = wb.Builder("own")
    return b.build(b.Log(getattr(b, op)(b.input("x", ("batch", 2)), name="own"), name="log"))
