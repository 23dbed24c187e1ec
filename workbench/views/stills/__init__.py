"""Pictures that do not play: for a saved notebook, for slides, and for Graphviz."""
