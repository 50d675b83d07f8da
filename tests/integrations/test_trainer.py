"""Trainer writes standard checkpoints of an FP4 model, and loads them back with `load_state_dict`."""

import copy

import folders
import pytest
import tiny
import torch

import fp4kit

pytestmark = pytest.mark.once_on_cpu


@pytest.mark.slow(quick=3)
@pytest.mark.parametrize(
    ("model_type", "head", "options"),
    [
        ("llama", "CausalLM", {}),
        ("gpt2", "CausalLM", {"format": "mxfp4"}),
        ("mixtral", "CausalLM", {}),  # Its routers are stored under other names.
        ("mixtral", "CausalLM", {"exclude": "layers.0.mlp"}),  # Its dense experts are stored one by one.
        ("gpt_oss", "CausalLM", {}),  # Its stacks have biases.
        ("gpt_oss", "CausalLM", {"format": "nvfp4"}),
        ("nemotron_h", "CausalLM", {}),
        ("llava", "ImageTextToText", {}),
    ],
)
def test_load_state_dict_takes_a_checkpoints_tensors(model_type, head, options, tmp_path):
    dense = tiny.build(model_type, head)
    saved = fp4kit.quantize_model(tiny.perturbed(copy.deepcopy(dense)), **options)
    blank = fp4kit.quantize_model(dense, **options)
    saved.save_pretrained(tmp_path)
    model = torch.nn.ModuleDict({"part": copy.deepcopy(blank)})
    state = {f"part.{key}": tensor for key, tensor in folders.tensors(tmp_path).items()}
    report = model.load_state_dict(state, strict=False)
    assert not report.unexpected_keys
    assert {key.removeprefix("part.") for key in report.missing_keys} <= set(saved.all_tied_weights_keys)
    # compressed-tensors stores the reciprocal of a global scale, which can change its last bit.
    torch.testing.assert_close(model.part.state_dict(), saved.state_dict(), rtol=2**-23, atol=0)
    if "exclude" not in options:
        saved.save_pretrained(tmp_path, max_shard_size=20_000)
        for shard in tmp_path.glob("*.safetensors"):  # Trainer loads them one at a time too.
            blank.load_state_dict(tiny.safetensors.load_file(shard), strict=False)
        torch.testing.assert_close(blank.state_dict(), saved.state_dict(), rtol=2**-23, atol=0)
        tiny.assert_same(blank, saved)


def test_experts_of_which_one_is_dense(tmp_path):
    tiny.build("mixtral").save_pretrained(tmp_path / "dense")
    chosen = lambda key, _: ".experts." in key and "2.w3" not in key  # noqa: E731
    tiny.produce(tmp_path / "dense", tmp_path / "fp4", "modelopt", chosen)
    saved, model = tiny.perturbed(fp4kit.load_model(tmp_path / "fp4")), fp4kit.load_model(tmp_path / "fp4")
    saved.save_pretrained(tmp_path / "saved")
    model.load_state_dict(folders.tensors(tmp_path / "saved"))
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=2**-23, atol=0)


def test_weights_in_another_format_or_with_no_place_are_reported(tmp_path):
    fp4kit.quantize_model(tiny.build("llama")).save_pretrained(tmp_path)
    for options, said in ({"format": "mxfp4"}, "size mismatch"), ({"exclude": "mlp"}, "Unexpected.*mlp"):
        with pytest.raises(RuntimeError, match=said):
            fp4kit.quantize_model(tiny.build("llama"), **options).load_state_dict(folders.tensors(tmp_path))


def trainer(model, folder, **settings):
    tokens = torch.randint(3, tiny.VOCABULARY, (12, 7), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    settings |= {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.02}
    arguments = tiny.transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **settings)
    return tiny.transformers.Trainer(model, arguments, train_dataset=data[:8], eval_dataset=data[:8])


def start(model_type):
    model = fp4kit.quantize_model(tiny.build(model_type.removesuffix("+lora")))
    if not model_type.endswith("+lora"):
        return model
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


@pytest.mark.slow(quick=1)
@pytest.mark.parametrize("model_type", ["mixtral", "llama", "gpt_oss", "llama+lora"])
def test_resuming_and_loading_the_best_model(model_type, tmp_path):
    whole = start(model_type)
    untrained = tiny.outputs(whole)
    trainer(whole, tmp_path / "whole").train()
    assert not torch.allclose(tiny.outputs(whole.eval()), untrained, atol=1e-2)
    resumed = start(model_type)
    trainer(resumed, tmp_path / "resumed").train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))
    tiny.assert_same(resumed.eval(), whole)
    if "lora" in model_type:
        return
    tiny.assert_same(fp4kit.load_model(tmp_path / "whole/checkpoint-4"), whole)

    # The loss falls, so the greatest one is that of the earlier checkpoint.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer(
        model := start(model_type), tmp_path / "best", eval_strategy="steps", eval_steps=2, **best
    ).train()
    tiny.assert_same(model.eval(), fp4kit.load_model(tmp_path / "whole/checkpoint-2"))


def test_a_model_of_which_only_a_part_was_quantized_takes_its_checkpoint(tmp_path):
    saved, model = (
        tiny.perturbed(tiny.build("llava", "ImageTextToText")),
        tiny.build("llava", "ImageTextToText"),
    )
    for own in saved, model:
        fp4kit.quantize_model(own.model.language_model)
    saved.save_pretrained(tmp_path)
    assert not model.load_state_dict(folders.tensors(tmp_path), strict=False).unexpected_keys
    tiny.assert_same(model, saved)
