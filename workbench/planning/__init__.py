"""Planning for a device: which backend runs each node, and where each tensor lies in one shared buffer."""
