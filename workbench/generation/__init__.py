"""Comparing two models over the steps of a generation, each with its own cache."""
