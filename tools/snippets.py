"""The examples in a Markdown page, for the tests and for install_test.py."""

import re
import shlex
from pathlib import Path

FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def python_blocks(page: Path) -> list[str]:
    return [code for language, code in _blocks(page) if language == "python"]


def commands(page: Path) -> list[list[str]]:
    """The arguments of each line of a code block that starts with `fp4kit `."""
    lines = (line for language, code in _blocks(page) if language != "python" for line in code.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fp4kit ")]


def _blocks(page: Path) -> list[tuple[str, str]]:
    return FENCED.findall(page.read_text(encoding="utf-8"))
