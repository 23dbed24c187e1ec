"""The backward pass as more graph. Start reading at `driver`."""
