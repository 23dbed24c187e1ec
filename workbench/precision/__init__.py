"""Lower precision: making a model so, and finding the layers that must stay in float."""
