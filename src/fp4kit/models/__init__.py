"""Puts FP4 layers into models, and takes them out again."""
