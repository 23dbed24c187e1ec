"""Shapes, dtypes and axis names, worked out without running the model."""
