"""From a graph to boxes and edges with positions."""
