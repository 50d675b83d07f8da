"""The faults that FP4 libraries are known for, and the tests that guard against each."""

import ast
import functools
from pathlib import Path

import pytest

# For each fault and file, its tests without their prefix. All take `device`, so they run on every back end.
ON_EVERY_DEVICE = {
    "one global scale serves several projections": {
        "test_swiglu": "gate_and_up_keep_their_own_global_scales",
        "test_fusion": "q_k_and_v_share_a_launch",
        "test_grouped_linear": "global_scales_and_biases",
        "test_moe": "global_scale_for_each_expert_and_projection",
    },
    "a global scale divides, or is lost": {
        "test_numerics": "global_scale_multiplies",
        "test_dequantize": "global_scale_multiplies",
        "models/test_producers": "logits_survive_saving",
    },
    "an absent scale gets an arbitrary value": {
        "models/test_calibration": "missing_ones_are_named_and_have_a_fallback",
    },
    "zeros are divided by their maximum": {
        "test_quantize": "zeros_stay_zeros zero_and_vanishing_blocks_beside_large_ones",
        "test_numerics": "zero_activations_give_zeros",
        "models/test_compound_faults": "layers_and_experts_of_zeros_survive_saving",
    },
    "a block scale above 448 becomes NaN": {
        "test_quantize": "nvfp4_scale_ties_and_their_neighbours extreme_automatic_global_scale",
        "test_numerics": "block_scales_saturate_on_the_way tokens_far_above_their_calibrated_scale_saturate",
    },
    "decoding flushes the smallest scales": {
        "test_dequantize": "every_code_with_every_scale",
        "test_numerics": "every_scale_byte_of_the_weights_is_exact every_scale_byte_of_the_tokens_is_exact "
        "every_scale_byte_counts_in_every_product every_scale_byte_counts_before_an_experts_gating",
        "test_gpumode": "group_gemm_decodes_every_finite_scale",
    },
    "an unscaled sum is held in float16": {"test_numerics": "no_float16_overflow_before_the_global_scale"},
    "padding or scratch leaks into the result": {
        "test_linear_storage": "padding_never_reaches_the_result",
        "test_grouped_linear": "padding_never_reaches_the_result",
        "test_moe": "padding_never_reaches_the_result",
    },
    "a partial tile is mishandled": {
        "test_linear": "shapes_off_the_tile_grid odd_number_of_nvfp4_blocks",
        "test_swiglu": "odd_number_of_nvfp4_blocks",
        "test_grouped_linear": "shapes_off_the_tile_grid odd_number_of_nvfp4_blocks",
        "test_moe": "shapes_off_the_tile_grid odd_number_of_nvfp4_blocks",
        "test_layouts": "scales_follow_the_offset_formula_both_ways",
    },
    "certain token counts fail": {
        "test_linear": "every_token_count no_token_count_between_the_tiles_is_wrong",
        "test_swiglu": "every_token_count",
        "test_grouped_linear": "every_group_size no_group_size_between_the_tiles_is_wrong",
        "test_moe": "every_token_count",
    },
    "a view is read as if contiguous": {
        "test_quantize": "strided_input",
        "test_dequantize": "strided_parts",
        "test_linear_storage": "strided_tokens strided_weights strided_output",
        "test_swiglu": "each_operand_has_its_own_strides",
        "test_grouped_linear": "each_operand_has_its_own_strides",
        "test_moe": "each_operand_has_its_own_strides",
    },
    "quantizers disagree at ties": {
        "test_quantize": "ties_round_to_even nvfp4_ties_and_their_neighbours mxfp4_ties_and_their_neighbours",
        "test_numerics": "ties_round_to_even_on_the_way",
        "test_moe": "ties_of_hidden_values_round_to_even",
    },
    "gate and up are swapped, or the gating is another model's": {
        "test_swiglu": "concatenated_and_interleaved_views",
        "test_moe": "known_values_of_gpt_oss gatings",
    },
    "the config's exclusions are trusted over the tensors": {
        "models/test_compound_faults": "the_tensors_decide_what_is_fp4",
    },
    "an FP4 checkpoint is taken for something else": {
        "models/test_compound_faults": "the_tensors_decide_what_is_fp4",
        "models/test_producers": "logits_survive_saving",
    },
    "the order of nibbles or scales is guessed": {
        "test_dequantize": "low_nibble_comes_first",
        "test_tensor": "layout_is_never_guessed_from_the_size",
    },
    "unusual routing breaks a layer of experts": {
        "test_moe": "experts_without_tokens_reach_no_result empty_slots_add_nothing all_slots_empty "
        "repeated_ids_count_each_time all_slots_on_one_expert id_past_the_last_expert empty_operands",
        "test_grouped_linear": "empty_groups_reach_no_result rows_past_the_last_offset_are_zeros "
        "invalid_offsets",
    },
    "an offset wraps at 32 bits": {"cpu/test_large_strides": "products conversions groups experts"},
    "weights are kept dense, or a dtype is imposed": {
        "models/test_quantize_model": "dense_weights_are_freed_and_never_come_back "
        "casts_leave_the_scales_alone",
        "models/test_producers": "logits_in_16_bits",
    },
    "an op cannot be traced, captured or built": {"test_tracing": "compiled_graph_gives_the_eager_bits"},
    "a loaded model cannot be saved": {
        "models/test_producers": "logits_survive_saving",
        "models/test_compound_faults": "saving_after_a_cast_and_a_move_and_saving_that_again",
    },
    "later entries of a batch are skipped": {
        "test_quantize": "large_shapes shuffled_batch_above_65535",
        "test_dequantize": "shapes",
        "test_linear": "batched_product batch_above_65535 batch_above_65535_is_quantized_on_the_way",
        "test_swiglu": "batch_above_65535",
        "test_grouped_linear": "many_groups",
        "test_moe": "tokens_or_experts_above_65535",
    },
    "gate and up overflow float16 before the activation": {
        "test_swiglu": "sums_beyond_float16_are_not_rounded_to_it",
        "test_moe": "sums_beyond_float16_are_not_rounded_to_it",
    },
    "quantizing hides a NaN, or spreads it": {
        "test_quantize": "nonfinite_value_spoils_only_its_block",
        "test_numerics": "nonfinite_token_spoils_only_its_row "
        "nonfinite_token_quantized_on_the_way_spoils_only_its_row",
    },
    "one float dtype is read as another": {
        "test_quantize": "ones_stay_ones",
        "test_numerics": "ties_round_to_even_on_the_way",
    },
}
# These concern only the reading of files, or only a GPU.
ON_ONE_DEVICE = {
    "a global scale divides, or is lost": {"models/test_bad_checkpoints": "global_scales_multiply_or_divide"},
    "an absent scale gets an arbitrary value": {
        "models/test_bad_checkpoints": "bad_tensor expert_that_calibration_never_reached",
    },
    "the config's exclusions are trusted over the tensors": {
        "models/test_bad_checkpoints": "packed_head_that_the_list_excludes bfloat16_layer_among_fp4_ones "
        "exclusion_lists_that_lie",
        "models/test_quantize_model": "a_pattern_matches_only_whole_names",
    },
    "an FP4 checkpoint is taken for something else": {
        "models/test_producers": "config_in_either_file_or_neither",
        "models/test_bad_checkpoints": "awq bad_tensor tensor_that_does_not_fit_the_architecture",
    },
    "the order of nibbles or scales is guessed": {
        "models/test_gguf_files": "order_of_nibbles",
        "models/test_bad_checkpoints": "swizzled_scales_as_large_as_plain_ones",
    },
    "an offset wraps at 32 bits": {
        "test_large_offsets": "weights tokens output quantize dequantize stride_between_routed_experts",
    },
    "an op cannot be traced, captured or built": {
        "test_streams": "graph_replay_on_new_inputs graph_replay_on_new_routing",
        "portability/test_targets": "triton_kernel cuda_kernel",
    },
    "a launch ignores the current stream": {
        "test_streams": "side_stream routing_on_concurrent_side_streams",
        "test_gpumode": "group_gemm_on_a_side_stream",
    },
}


@functools.cache
def parameters_in(file):
    """Of each function. The file is parsed, as importing it may need optional packages."""
    module = ast.parse((Path(__file__).parent / f"{file}.py").read_text(encoding="utf-8"))
    functions = (node for node in module.body if isinstance(node, ast.FunctionDef))
    return {function.name: [argument.arg for argument in function.args.args] for function in functions}


def guards(table, fault):
    return [(file, f"test_{name}") for file, names in table.get(fault, {}).items() for name in names.split()]


@pytest.mark.parametrize("fault", ON_EVERY_DEVICE | ON_ONE_DEVICE)
def test_each_fault_keeps_its_guards(fault):
    for file, name in guards(ON_EVERY_DEVICE, fault) + guards(ON_ONE_DEVICE, fault):
        assert name in parameters_in(file), f"{file}.py has no {name}"
    for file, name in guards(ON_EVERY_DEVICE, fault):
        assert "device" in parameters_in(file)[name], f"{name} of {file}.py no longer takes `device`"
