"""Which backend runs each node, and when."""
