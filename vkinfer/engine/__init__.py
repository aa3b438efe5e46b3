"""Loading a model and running it, whatever its architecture."""
