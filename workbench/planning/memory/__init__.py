"""Where each tensor lies in one shared buffer."""
