"""Integer arithmetic for tiles and grids."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def max_m_tiles(m: int, groups: int, block_m: int) -> int:
    """The most tiles along M that any offsets can give. A single token is enough to start a group's tile."""
    started = min(groups, m)
    return started + (m - started) // block_m


def m_bucket(m: int) -> range:
    """The values of M that share their kernels and tiles with `m`. They lie within 3.2% of each other.

    A server meets a new M with every step. The heuristics choose once for a bucket, for its largest M, so
    they seldom run, and a few hundred calls reach every kernel that any M can need.
    """
    width = 1 << max((m - 1).bit_length() - 6, 0)
    largest = ceil_div(m, width) * width
    return range(largest - width + 1, largest + 1)
