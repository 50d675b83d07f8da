"""What the wheel and the sdist hold. `./run install-test` installs and uses them."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from email import message_from_bytes
from pathlib import Path, PurePosixPath

import pytest

pytest.importorskip("hatchling")

ROOT = Path(__file__).parents[1]
SDIST = {
    "docs",
    "examples",
    "src",
    "tests",
    "tools",
    "run",
    "pyproject.toml",
    "README.md",
    "LICENSE",
    ".gitignore",
}
STRAYS = ("results.json", "notes/todo.md", "dist/old.whl", "src/fp4kit/__pycache__/old.pyc")


def build(project, kind):
    command = [sys.executable, "-m", "hatchling", "build", f"--target={kind}", f"--directory={kind}"]
    subprocess.run(command, cwd=project, check=True)
    (archive,) = (project / kind).iterdir()
    return archive


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the checkout, with files of the kinds that gather in one."""
    copy = tmp_path_factory.mktemp("project")
    for name in SDIST:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    for name in STRAYS:
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).touch()
    return copy


@pytest.fixture(scope="module")
def wheel(project):
    return build(project, "wheel")


@pytest.fixture(scope="module")
def unpacked_sdist(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    with tarfile.open(build(project, "sdist")) as archive:
        archive.extractall(folder, filter="data")
    (top,) = folder.iterdir()
    return top


def test_the_wheel_holds_every_source_and_nothing_else(project, wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {PurePosixPath(name) for name in archive.namelist() if ".dist-info/" not in name}
    files = (path.relative_to(project / "src") for path in project.glob("src/fp4kit/**/*") if path.is_file())
    assert packed == {PurePosixPath(path) for path in files if "__pycache__" not in path.parts}
    assert {path.suffix for path in packed} == {".py", ".cu", ".cuh", ".c", ".h", ".typed"}
    assert PurePosixPath("fp4kit/py.typed") in packed


def test_the_wheel_is_pure_and_has_its_licence_command_and_few_dependencies(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        info = {name.partition(".dist-info/")[2]: archive.read(name) for name in archive.namelist()}
    assert info["licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
    assert b"fp4kit = fp4kit.cli:main" in info["entry_points.txt"]
    requirements = message_from_bytes(info["METADATA"]).get_all("Requires-Dist")
    core = {line.partition(">=")[0] for line in requirements if "extra ==" not in line}
    assert core == {"torch", "numpy", "rich", "safetensors", "typer", "wrapt"}


def test_the_sdist_has_no_strays_and_builds_the_same_wheel(unpacked_sdist, wheel):
    assert {path.name for path in unpacked_sdist.iterdir()} == {*SDIST, "PKG-INFO"}
    assert not list(unpacked_sdist.rglob("*.pyc"))
    assert build(unpacked_sdist, "wheel").read_bytes() == wheel.read_bytes()
