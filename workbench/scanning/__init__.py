"""Running a model over many samples, to find those on which it fails."""
