"""Integer arithmetic for tiles and grids."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def most_token_tiles(tokens: int, groups: int, tile_tokens: int) -> int:
    """The most tiles along M that any offsets can give. A single token is enough to start a group's tile."""
    started = min(groups, tokens)
    return started + (tokens - started) // tile_tokens
