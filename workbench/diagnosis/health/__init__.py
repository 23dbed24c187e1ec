"""Warnings about gradients that vanish, explode or never arrive."""
