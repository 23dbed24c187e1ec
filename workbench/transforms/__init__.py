"""A graph cut down to a fault, for a bug report."""
