"""Fuses a model's FP4 layers: gated MLPs into `swiglu`, and q, k and v into one launch."""
