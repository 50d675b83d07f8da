"""Turns a function of tensors into a CUDA graph. Nothing here knows transformers.

`tracing` records the function's operators, `rewrites` or `compiling` merge the small ones, and `capture`
makes the graph. `fingerprint` tells when a model has changed, and `store` keeps graphs between calls.
"""
