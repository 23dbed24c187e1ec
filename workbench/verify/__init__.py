"""Checks that run things again: comparing two runs, and gradients against finite differences."""
