"""Benchmarks, one script per topic. Run one from the repository's root: `python -m benchmarks.engine`.

BLAS reads its thread count when NumPy is first imported, so it is set here, before any script is.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", VECLIB_MAXIMUM_THREADS="1")
