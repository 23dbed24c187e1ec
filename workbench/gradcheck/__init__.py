"""Gradient rules set against finite differences."""
