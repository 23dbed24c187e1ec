"""The graph as immutable data, and the Builder that makes one. A graph may be wrong: nothing here refuses it."""
