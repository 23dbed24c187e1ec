"""A few recorded steps of training, to check a later training against."""
