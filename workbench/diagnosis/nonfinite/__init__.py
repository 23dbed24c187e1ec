"""Where a NaN or Inf began, and why."""
