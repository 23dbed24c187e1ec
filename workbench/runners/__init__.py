"""Whatever can run a model and show some of its tensors, behind the one interface in runner.py."""
