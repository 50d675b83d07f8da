"""Installs fp4kit in new environments outside the checkout, and uses it there as a new user would.

Each environment gets the core alone and runs `fp4kit check`. It then gets the extras by the commands that
fp4kit's own errors name, and runs the README's examples, which download a small model.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import snippets

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("wheel", "git")
CHART = ("bench", "--device=cpu", "--suite=llama", "--tokens=1", "--chart=chart.svg")
# It stops at the missing transformers, before it looks for the model.
GENERATE = ("generate", "./no-model", "Hello")


class Environment:
    """A new virtual environment, whose programs run in an empty folder and with no compiled kernel."""

    def __init__(self, folder: Path, python: str, pins: dict[str, str]) -> None:
        subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
        self.folder, self._programs = folder, folder / "venv" / "bin"
        self._constraints = folder / "constraints.txt"
        self._constraints.write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
        # PYTHONPATH could lead to the checkout, and without bytecode every command would compile torch again.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        self._variables = inherited | {"FP4KIT_CACHE_DIR": str(folder / "cache")}

    def run(self, program: str, *arguments: str, status: int = 0) -> str:
        """Returns what it printed. Any other status ends the test."""
        print("$", shlex.join([program, *arguments]), end=" ", flush=True)
        start = time.monotonic()
        result = subprocess.run(
            [self._programs / program, *arguments],
            cwd=self.folder,
            env=self._variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(f"({time.monotonic() - start:.0f} s)", flush=True)
        if result.returncode != status:
            sys.exit(f"{result.stdout}\nIts status was {result.returncode}, not {status}.")
        return result.stdout

    def install(self, *requirements: str) -> None:
        # Few of torch's modules are ever imported, so compiling them all would be most of the time.
        self.run("pip", "install", "--no-compile", f"--constraint={self._constraints.name}", *requirements)

    def install_as_told_by(self, *arguments: str) -> None:
        """The command must fail for want of an extra."""
        message = self.run("fp4kit", *arguments, status=1)
        advice = re.fullmatch(r"Error: .*; run: pip install (.*)\n", message)
        if advice is None:
            sys.exit(f"{message}\nThat is not one line with a command that installs the extra.")
        self.install(*shlex.split(advice[1]))


def oldest_versions() -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    return dict(line.split(">=") for line in project["dependencies"] + extras["models"] + extras["chart"])


def build_wheel(environment: Environment) -> str:
    environment.run("pip", "wheel", "--no-deps", str(ROOT))
    (wheel,) = environment.folder.glob("*.whl")
    return wheel.name


def use(environment: Environment) -> None:
    for arguments in ("--version",), ("--help",), ("bench", "--help"), ("check",):
        environment.run("fp4kit", *arguments)
    environment.install_as_told_by(*GENERATE)
    environment.install_as_told_by(*CHART)
    environment.run("fp4kit", *CHART)

    readme = ROOT / "README.md"
    (environment.folder / "readme.py").write_text("\n".join(snippets.python_blocks(readme)), encoding="utf-8")
    environment.run("python", "readme.py")
    for command in snippets.commands(readme):
        environment.run("fp4kit", *command)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run install-test", description=__doc__)
    parser.add_argument("--source", action="append", choices=SOURCES, help="by default both, in turn")
    parser.add_argument("--url", default=f"git+{ROOT.as_uri()}", help="by default this clone's last commit")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to make environments with")
    parser.add_argument("--oldest", action="store_true", help="pin every dependency to its floor")
    parser.add_argument("--torch", metavar="VERSION", help="by default the newest")
    parser.add_argument("--transformers", metavar="VERSION", help="by default the newest")
    options = parser.parse_args()
    pins = oldest_versions() if options.oldest else {}
    pins |= {name: version for name in ("torch", "transformers") if (version := getattr(options, name))}

    for source in options.source or SOURCES:
        with tempfile.TemporaryDirectory(prefix="fp4kit-") as folder:
            environment = Environment(Path(folder), options.python, pins)
            environment.install(build_wheel(environment) if source == "wheel" else options.url)
            use(environment)
            installed = environment.run("pip", "list", "--format=freeze").split()
            versions = [line for line in installed if line.partition("==")[0] in oldest_versions()]
            python = environment.run("python", "--version").strip()
            print(f"Passed from {source}: {python}, {', '.join(versions)}\n")


if __name__ == "__main__":
    main()
