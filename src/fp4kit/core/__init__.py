"""The formats, FP4Tensor, and the problems that the ops pose. Everything else builds on these."""
