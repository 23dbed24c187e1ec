"""What a run is fed: given by the user, or generated."""
