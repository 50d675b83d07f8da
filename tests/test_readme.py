import re
import shlex
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from fp4kit import cli

README = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8")
OPS, MODEL = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_readme_code_runs(capsys):
    names = {}
    exec(OPS, names)
    assert (names["y"].shape, names["y"].dtype) == ((4, 2048), torch.bfloat16)
    assert names["y"].isfinite().all()
    assert capsys.readouterr().out.startswith(("cuda gemv", "triton decoding_gemm", "cpu gemv"))


@pytest.fixture
def smollm2(monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    from fp4kit.checkpoints import folder

    monkeypatch.chdir(tmp_path)
    try:
        return folder.find(SMOLLM2)
    except FileNotFoundError:
        pytest.skip(f"needs {SMOLLM2} from the Hugging Face Hub")


def test_the_model_example_answers(smollm2, capsys):
    exec(MODEL, {})
    assert "Paris" in capsys.readouterr().out


def test_the_commands_answer(smollm2):
    commands = re.findall(r"^fp4kit (.*)", README, re.MULTILINE)
    assert len(commands) == 4
    for command in commands:
        result = CliRunner().invoke(cli.app, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert "Paris" in result.stdout
