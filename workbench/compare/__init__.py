"""Where two runs of a model part ways."""
