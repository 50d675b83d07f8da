"""Finds the linear layers that vLLM and SGLang fuse into one GEMM, with one format and global scale."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

# This maps a layer's name to the siblings that are fused with it where a model has them. It is the union of
# the `packed_modules_mapping`s and the weight loaders' stacking rules in vLLM 0.36 and SGLang 1.0.
_FUSED_WITH = {
    # Attention, with any gates and index projections that take the same input.
    "k_proj": "q_proj v_proj g_proj gate_proj output_gate_proj a_proj b_proj f_proj f_a_proj g_a_proj "
    "sparse_indexer_q sparse_indexer_k sparse_indexer_z",
    "key": "query value",
    "k": "q v",
    "to_k": "to_q to_v",
    "wk": "wq wv weights_proj",
    "key_proj": "query_proj value_proj",
    "key_net": "query_net value_net",
    "linear_k": "linear_q linear_v",
    "index_k_proj": "index_q_proj index_v_proj",
    "wk_dv": "wq_du wr_du wv_dv attn_sink_proj gate_attn",
    # Latent attention.
    "kv_a_proj_with_mqa": "q_a_proj g_proj",
    "wkv": "wq_a wgate",
    "linear_kv_proj": "linear_q_down_proj",
    "linear_wkv": "linear_wgate",
    # Linear attention.
    "in_proj_qkv": "in_proj_z",
    "in_proj_b": "in_proj_a",
    "f_a_proj": "b_proj g_a_proj",
    "f_b_proj": "g_b_proj",
    # Gated MLPs, and each expert.
    "gate_proj": "up_proj dense_h_to_4h linear_q_up_proj",
    "w1": "w3",
    "fc1": "fc3",
    "c_fc_0": "c_fc_1",
    "c_proj": "w1 w2",
    # Other modules.
    "input_mix_weight_down": "block_inject_weight",
    "key_value_projection": "key_gate_projection",
}
# The first Qwen calls its gate and up w2 and w1. Only its down projection's name tells it from the others.
_NOT_A_MEMBER = "c_proj"


def fused_groups(
    inputs: Mapping[str, int],
    stored_names: Mapping[str, str] | None = None,
    further: Iterable[Sequence[str]] = (),
) -> list[list[str]]:
    """Returns the groups of two or more fused layers, in order. `inputs` maps each layer's name to its K.

    A server goes by a layer's name in the checkpoint or, if it runs transformers' code, in the model. Where
    these differ, `stored_names` has the former, and both count. `further` has groups that no name shows.
    """
    leader = {name: name for name in inputs}

    def find(name: str) -> str:
        return name if leader[name] == name else find(leader[name])

    for members in (*_by_name(inputs, {}), *_by_name(inputs, stored_names or {}), *further):
        first_of_size: dict[int, str] = {}  # Only layers with the same number of inputs can be fused.
        for member in filter(inputs.__contains__, members):
            leader[find(member)] = find(first_of_size.setdefault(inputs[member], member))
    groups = defaultdict(list)
    for name in inputs:
        groups[find(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _by_name(names: Iterable[str], spelling: Mapping[str, str]) -> Iterator[list[str]]:
    layers = {spelling.get(name, name): name for name in names}
    for parent, dot, last in (layer.rpartition(".") for layer in layers):
        if last in _FUSED_WITH:
            members = [last] * (last != _NOT_A_MEMBER) + _FUSED_WITH[last].split()
            yield [layers[key] for member in members if (key := parent + dot + member) in layers]
