"""How the commands' tables look."""

from collections.abc import Collection

from rich import box
from rich.table import Table


def new_table(*headers: str, left: Collection[str] = (), folded: str | None = None) -> Table:
    """Only the `folded` column, by default the first, may wrap. It and those in `left` are aligned left."""
    table = Table(box=box.HORIZONTALS, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for header in headers:
        if header == (folded or headers[0]):
            table.add_column(header, overflow="fold")
        else:
            table.add_column(header, justify="left" if header in left else "right", no_wrap=True)
    return table
