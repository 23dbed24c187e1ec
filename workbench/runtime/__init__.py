"""Running a graph: inputs, kernels, and the Debugger that drives the scheduler one firing at a time."""
