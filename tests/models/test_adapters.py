"""Whole models under PEFT and torch.compile."""

import copy
from pathlib import Path

import oracle
import pytest
import torch
from operands import assert_equal, each

import fp4kit

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.once_on_cpu

DATA = Path(__file__).parent / "data"


def load(name, device):
    return fp4kit.load_model(DATA / name, device=device, dtype=torch.float32)


def with_lora(model, targets="all-linear"):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


def trained(model):
    return {name: own for name, own in model.named_parameters() if own.requires_grad}


@each("checkpointing", [False, True])
def test_lora_gets_the_gradients_of_a_dense_base(device, checkpointing):
    model, ids = load("ct_mxfp4", device), torch.randint(128, (2, 9), device=device)
    dense = transformers.LlamaForCausalLM(copy.deepcopy(model.config)).to(device, torch.float32)
    layers = {name: own for name, own in model.named_modules() if isinstance(own, fp4kit.FP4Linear)}
    weights = {f"{name}.weight": oracle.decode(own.fp4_weight) for name, own in layers.items()}
    dense.load_state_dict(dict(model.named_parameters()) | weights)
    model, dense = with_lora(model).train(), with_lora(dense).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    for own in model, dense:
        own(ids, labels=ids).loss.backward()
    assert len(trained(model)) == 2 * len(layers)
    for name, expected in trained(dense).items():
        torch.testing.assert_close(trained(model)[name].grad, expected.grad, rtol=1e-3, atol=1e-5)
    with torch.no_grad():  # q, k and v share their launch again, beneath the adapters
        torch.testing.assert_close(model.eval()(ids).logits, dense.eval()(ids).logits, rtol=1e-4, atol=1e-4)


@each("name", ["modelopt_nvfp4", "modelopt_nvfp4_moe", "gpt_oss_mxfp4", "modelopt_llama4"])
def test_lora_learns_and_the_base_stays(device, name):
    model, ids = (
        with_lora(load(name, device), ["q_proj", "v_proj"]),
        torch.randint(128, (2, 9), device=device),
    )
    before, optimizer, losses = (
        copy.deepcopy(list(model.buffers())),
        torch.optim.Adam(trained(model).values(), 0.02),
        [],
    )
    for _ in range(12):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.1
    for got, expected in zip(model.buffers(), before, strict=True):
        assert_equal(got, expected)


def test_merging_into_fp4_raises():
    with pytest.raises(RuntimeError, match="read-only"):
        with_lora(load("ct_nvfp4", "cpu")).merge_and_unload()


@pytest.mark.heavy
@each("name", ["ct_mxfp4", "modelopt_nvfp4_moe"])
def test_one_graph_serves_every_batch(device, name):
    torch.compiler.reset()
    model = load(name, device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for batch in 3, 2, 11:
        ids = torch.randint(128, (batch, 7), device=device)
        with torch.no_grad(), torch.compiler.set_stance("default" if batch == 3 else "fail_on_recompile"):
            got, expected = (own(ids, use_cache=False).logits for own in (compiled, model))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_the_trainer_saves_an_adapter_that_loads_again(tmp_path):
    model, ids = load("ct_mxfp4", "cpu"), torch.randint(128, (4, 9))
    untrained = model(ids).logits
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, learning_rate=0.05, use_cpu=True)
    transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": own, "labels": own} for own in ids]
    ).train()
    restored = peft.PeftModel.from_pretrained(load("ct_mxfp4", "cpu"), tmp_path / "checkpoint-2")
    assert_equal(restored(ids).logits, model.eval()(ids).logits)
    assert not torch.allclose(restored(ids).logits, untrained, atol=1e-3)
