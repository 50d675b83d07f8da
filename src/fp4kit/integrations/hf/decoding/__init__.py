"""Makes `generate` replay its decoding step from a CUDA graph.

`mixin` gives a model our `loop`, unless it meets one of the `obstacles`. The loop gets its logits from
`steps`, which runs a `step_graph` on a `static_cache`, or else the model itself. `trust` tells users'
code from that of the libraries.
"""
