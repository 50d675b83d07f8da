"""Lets vLLM's published wheel, which has only CUDA code, run on a CPU. It is for tests alone.

With this folder on the path, vLLM finds these two functions as plugins. They supply, in PyTorch, the few
operators that vLLM's own CPU build has in C++. None of them touches a linear layer or an expert.
"""

import contextlib

import torch


def platform():
    return "vllm.platforms.cpu.CpuPlatform"


def install():
    operators = {
        "init_cpu_memory_env": lambda *_: None,
        "get_scheduler_metadata": lambda *_: None,
        "cpu_attn_has_isa": lambda isa: isa.startswith("vec"),
        "silu_and_mul": None,  # Layers look this up, but never call it.
        "compute_slot_mapping_kernel_impl": compute_slot_mapping,
        "cpu_attn_reshape_and_cache": write_cache,
        "cpu_attention_with_kv_cache": attend,
    }
    for name, function in operators.items():
        setattr(torch.ops._C, name, function)
    torch.ops._moe_C.topk_softmax = topk_softmax

    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm.v1.sample.ops import topk_topp_sampler

    RotaryEmbedding.forward_cpu = lambda self, *args, **kwargs: self.forward_native(*args, **kwargs)
    CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [16, 32, 64, 128])
    topk_topp_sampler.apply_top_k_top_p_triton = topk_topp_sampler.apply_top_k_top_p_pytorch
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    # Compiling the sampler would take the C++ compiler a minute.
    type(current_platform).simple_compile_backend = "eager"
    with contextlib.suppress(AttributeError):
        topk_topp_sampler.compiled_random_sample = topk_topp_sampler.compiled_random_sample.__wrapped__


def compute_slot_mapping(starts, positions, block_table, slot_mapping, block_size):
    requests = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(requests)]
    blocks = block_table[requests, positions // block_size].long()
    slot_mapping[: len(requests)] = blocks * block_size + positions % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_):
    block_size = key_cache.shape[2]
    tokens = (slots >= 0).nonzero()[:, 0]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots[tokens] // block_size, :, slots[tokens] % block_size] = new[tokens]


def attend(
    query, keys, values, output, starts, lengths, scale, causal, alibi, window, table, cap, _, sinks, *__
):
    assert causal
    assert alibi is None
    assert not cap
    for request, length in enumerate(lengths.tolist()):
        tokens = slice(*starts[request : request + 2].tolist())
        q = query[tokens].transpose(0, 1).float()
        blocks = table[request, : -(-length // keys.shape[2])].long()
        k, v = (
            cache[blocks]
            .transpose(0, 1)
            .flatten(1, 2)[:, :length]
            .repeat_interleave(len(q) // cache.shape[1], 0)
            for cache in (keys, values)
        )
        ages = torch.arange(length - q.shape[1], length)[:, None] - torch.arange(length)
        hidden = (ages < 0) | (ages >= (window if window > 0 else length))
        scores = (scale * q @ k.float().mT).masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.float().view(-1, 1, 1).expand(-1, q.shape[1], 1)), -1)
        output[tokens] = (scores.softmax(-1)[..., :length] @ v.float()).transpose(0, 1)


def topk_softmax(weights, ids, _, logits, renormalize, bias, *__):
    assert bias is None
    values, indices = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(values / values.sum(-1, keepdim=True) if renormalize else values)
    ids.copy_(indices)
