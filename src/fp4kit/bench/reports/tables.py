"""How the commands' tables look."""

from rich import box
from rich.table import Table


def new_grid() -> Table:
    return Table(box=box.HORIZONTALS, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
