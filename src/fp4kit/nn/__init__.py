"""Modules that hold FP4 weights."""
