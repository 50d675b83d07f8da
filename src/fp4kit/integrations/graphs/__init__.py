"""Turns a function of tensors into a CUDA graph. Nothing here knows transformers.

`tracing` records the function's operators, `rewrites` or `compiling` merge the small ones, and `capture`
makes the graph. `watching` keeps users' code out of it, and `store` keeps graphs between calls.

A graph is stale once the model's `fingerprint` has changed, or one of its code's `lookups` finds another
function. A `snapshot` notices such changes quickly enough to be checked at each replay.
"""
