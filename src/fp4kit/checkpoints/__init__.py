"""Reads and writes checkpoints as files, with no knowledge of the models in them."""
