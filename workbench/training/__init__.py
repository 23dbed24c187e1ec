"""Gradient descent on a graph, with a history to look at."""
