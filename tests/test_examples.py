import runpy
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

import fp4kit

transformers = pytest.importorskip("transformers", reason="needs the models extra")


@pytest.fixture(scope="module")
def example():
    app = typer.Typer()
    app.command()(runpy.run_path(str(Path(__file__).parents[1] / "examples" / "smollm2_layers.py"))["main"])
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("llama")
    vocabulary = {word: index for index, word in enumerate(["?", "a", "the", "bit", "one", "of", ",", "."])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def test_a_saved_recording_gives_the_same_table(example, tiny_llama, tmp_path):
    direct = example("--model", tiny_llama)
    assert direct.exit_code == 0
    assert direct.stdout.count("swiglu gate, up") == 8
    assert "worst of 2 layers" in direct.stdout
    assert example("--model", tiny_llama, "--save", tmp_path / "layers").exit_code == 0
    assert example("--load", tmp_path / "layers").stdout == direct.stdout


def test_a_broken_contract_stops_it(example, tiny_llama, monkeypatch):
    swiglu = fp4kit.swiglu
    monkeypatch.setattr(fp4kit, "swiglu", lambda *args, **kwargs: swiglu(*args, **kwargs) * 1.05)
    with pytest.raises(AssertionError, match="broke the numerical contract"):
        example("--model", tiny_llama)


def test_bad_input_is_named(example, tmp_path):
    (tmp_path / "junk").write_text("junk")
    for option, path in (
        ("--model", tmp_path),
        ("--load", tmp_path / "junk"),
        ("--save", tmp_path / "no" / "x"),
    ):
        result = example(option, path)
        assert result.exit_code == 2
        assert f"Invalid value for {option}" in result.output
