"""The choice of a route for whole MoE layers, for an H100's capacity. No GPU is needed."""

from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4kit.backends.cuda.heuristics import grouped_config, moe_config, moe_costs
from fp4kit.backends.cuda.heuristics.config import Capacity, Decoding, Output, Shape
from fp4kit.backends.cuda.heuristics.moe_config import GemmRoute, MoeGemvRoute, SlotGemvRoute

H100 = Capacity(132, dict(enumerate((132, 132, 117, 120, 110, 102, 105, 120), 1)), 3.35e6)
seeded = settings(derandomize=True, deadline=None, max_examples=100)
# Each layer has a number of experts, a top-k, a hidden size and an inner size.
LAYERS = (256, 8, 7168, 256), (128, 8, 2048, 768), (32, 4, 2880, 2880), (512, 10, 2048, 512)


def shapes(tokens, experts, top_k, hidden, inner):
    slots = tokens * top_k
    return Shape(experts, slots, inner, hidden, 2), Shape(experts, slots, hidden, inner), top_k


def choose(tokens, *layer):
    return moe_costs.choose(*shapes(tokens, *layer), H100)


@pytest.mark.parametrize(
    "tile", moe_config.gate_up_tiles(Shape(1, 1, 1, 64, decodings=tuple(Decoding))), ids=str
)
def test_tiles_fit_an_sm(tile):
    output = Output.PLAIN_16_BITS if tile.gathers_x else Output.SLOT_VALUES
    assert grouped_config.shared_bytes(tile, output) <= H100.shared_bytes
    assert tile.threads * tile.registers <= 2**16


@seeded
@given(
    st.integers(1, 2**14), st.integers(1, 2000), st.integers(1, 40), st.integers(1, 600), st.integers(1, 600)
)
def test_every_layer_has_a_route_that_fits(tokens, experts, top_k, hidden, inner):
    route = choose(tokens // 100 + 1, experts, top_k, 32 * hidden, 32 * inner)
    if isinstance(route, GemmRoute):
        assert not route.down.gathers_x
        assert inner % 2 == 0 or route.down_decoding.name == "IN_ORDER"
    else:
        assert max(step.shared_bytes for step in route) <= H100.shared_bytes


@pytest.mark.parametrize("exponent", [0.0, 0.7])
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 8, 2), (16, 256, 8), (2048, 128, 4), (8192, 512, 10)]
)
def test_likely_loads_hold_the_slots(tokens, experts, top_k, exponent):
    slots = tokens * top_k
    loads = moe_costs.likely_loads(experts, top_k, slots, exponent)
    assert 0.9 * top_k <= sum(loads.values()) <= min(experts, slots) + 1e-6
    least, most = (sum((load - less) * count for load, count in loads.items()) for less in (7, 0))
    assert least <= slots <= most


@pytest.mark.parametrize("layer", LAYERS)
def test_the_routes_follow_one_another(layer):
    kinds = [type(choose(tokens, *layer)) for tokens in (1, 2, 256)]
    assert kinds == [SlotGemvRoute, MoeGemvRoute, GemmRoute]


@pytest.mark.parametrize("layer", LAYERS)
def test_the_predicted_time_has_no_cliff(layer):
    def predicted_us(tokens):
        gate_up, down, top_k = shapes(tokens, *layer)
        routings = moe_costs.likely_routings(gate_up, top_k)
        route = choose(tokens, *layer)
        return fmean(moe_costs.predicted_us(gate_up, down, top_k, route, loads, H100) for loads in routings)

    for tokens in *range(2, 65), *range(65, 8192, 331):
        assert predicted_us(tokens + 1) <= 1.08 * (tokens + 1) / tokens * predicted_us(tokens)


def test_x_is_gathered_for_narrow_experts_and_copied_for_wide_ones():
    assert choose(8192, 256, 8, 7168, 256).gate_up.gathers_x
    assert not choose(8192, 256, 8, 7168, 2048).gate_up.gathers_x


def test_slot_gemv_leaves_room_for_down_but_not_for_its_twin():
    gate_up, down = choose(1, *LAYERS[0])
    assert gate_up.shared_bytes > H100.shared_budget(2)
    assert gate_up.shared_bytes + down.shared_bytes + 1024 <= H100.shared_bytes


@pytest.mark.parametrize("layer", LAYERS)
def test_fp8_is_chosen_only_if_allowed_and_for_many_tokens(layer):
    def in_fp8(tokens, decodings):
        *matmuls, top_k = shapes(tokens, *layer)
        route = moe_costs.choose(*(replace(own, decodings=decodings) for own in matmuls), top_k, H100)
        return isinstance(route, GemmRoute) and (route.gate_up.fp8 or route.down.fp8)

    assert in_fp8(8192, tuple(Decoding))
    assert not in_fp8(8192, Shape.decodings)
    assert not any(in_fp8(tokens, tuple(Decoding)) for tokens in (1, 16, 64))
