"""Whatever can run a model and show some of its tensors."""
