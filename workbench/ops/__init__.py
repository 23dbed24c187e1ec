"""One definition per operator, a file per family. Importing this package registers them all."""

from workbench.ops import (
    convolution,
    creation,
    elementwise,
    indexing,
    joining,
    logic,
    loops,
    matrix,
    normalisation,
    pooling,
    reduction,
    reshaping,
    softmax,
)

__all__ = [
    "convolution",
    "creation",
    "elementwise",
    "indexing",
    "joining",
    "logic",
    "loops",
    "matrix",
    "normalisation",
    "pooling",
    "reduction",
    "reshaping",
    "softmax",
]
