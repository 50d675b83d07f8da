"""Integer arithmetic for tiles and grids."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def max_m_tiles(m: int, groups: int, block_m: int) -> int:
    """The most tiles along M that any offsets can give. A single token is enough to start a group's tile."""
    started = min(groups, m)
    return started + (m - started) // block_m
