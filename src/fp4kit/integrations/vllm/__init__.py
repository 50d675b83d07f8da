"""Private: the plugin behind `vllm serve --quantization fp4kit`. docs/serving.md describes it for users.

    entry.py       registers the name, and checks that we can serve the checkpoint with this vLLM
    configs.py     finds the FP4 layers with vLLM's own configs, and leaves all others to those
    scheme.py      says how a layer's tensors are stored, and checks them as they arrive
    linear.py      the method for linear layers, which calls the operator in linear_op.py
    fusion.py      the compiler pass that fuses SwiGLU into that operator
    experts.py     the method for experts, whose weights expert_loader.py and stacked_experts.py load
    start_up.py    has both methods compile their kernels while the model loads

vLLM loads every installed plugin in every process, so only entry.py is imported until the name is asked for.
"""


def register() -> None:
    """vLLM calls this through the entry point `vllm.general_plugins`."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from .entry import NAME, Entry

    register_quantization_config(NAME)(Entry)
