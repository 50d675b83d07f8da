"""Puts FP4 layers into models, and exports their weights again."""
