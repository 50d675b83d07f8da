"""Integer arithmetic for tiles and grids."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
