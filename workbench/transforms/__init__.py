"""Graphs made from graphs: in another precision, or cut down to a fault."""
