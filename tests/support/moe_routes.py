"""Overrides the choice of a route for whole MoE layers on Hopper."""

from fp4kit.backends.cuda.heuristics import moe_config, moe_costs
from fp4kit.dispatch import plan_cache

# The cost model gives small test layers to few of these, so the tests of `moe` run again on each.
NAMES = "moe_gemv", "gathered", "copied"


def force(monkeypatch, name, tile=None, down_tile=None, interleaved=True):
    """`name` is one of NAMES, or "slot_gemv". A layer that such a gemv cannot take gets its x copied."""
    tile = tile or (moe_config.GATHERING_TILES if name == "gathered" else moe_config.TILES)[0]
    down_tile = down_tile or moe_config.TILES[0]
    kind = {"slot_gemv": moe_config.SlotGemvRoute, "moe_gemv": moe_config.MoeGemvRoute}.get(name)

    def choose(gate_up, down, top_k, gpu, in_steps):
        possible = [each for each in moe_config.down_decodings(down) if each in down_tile.decodings]
        otherwise = moe_config.GemmRoute(tile, down_tile, possible[-1 if interleaved else 0])
        routes = moe_config.gemv_routes(gate_up, down, top_k, gpu)
        return next((route for route in routes if type(route) is kind), otherwise)

    monkeypatch.setattr(moe_costs, "choose", choose)
    for plans in plan_cache.ALL:
        monkeypatch.setattr(plans, "_plans", {})
