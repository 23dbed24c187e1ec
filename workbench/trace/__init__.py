"""What a run leaves behind: its events, its tensors, and the questions that they can answer."""
