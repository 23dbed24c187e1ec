"""What several test files share: example graphs, oracles and real models."""
