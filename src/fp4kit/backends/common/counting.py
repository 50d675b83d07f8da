"""Integer arithmetic for tiles and grids."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def most_token_tiles(tokens: int, groups: int, tile_tokens: int) -> int:
    """Whatever the offsets are: any one token may start a tile for its group."""
    started = min(groups, tokens)
    return started + (tokens - started) // tile_tokens
