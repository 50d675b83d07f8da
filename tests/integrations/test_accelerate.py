"""accelerate saves and restores every weight, although some are views of one tensor."""

import pytest
import tiny
import torch
from safetensors.torch import load_file

import fp4kit

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.once_on_cpu


def test_a_training_state_with_fused_q_k_and_v(device, format, tmp_path):
    model = fp4kit.quantize_model(tiny.build("llama").to(device), format)
    expected = {key: own.clone() for key, own in model.state_dict().items()}
    accelerator = accelerate.Accelerator()
    accelerator.prepare_model(model, device_placement=False)
    accelerator.save_state(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors", device), expected, rtol=0, atol=0)

    for own in model.state_dict().values():
        own.zero_()
    assert not model.get_buffer("model.layers.0.self_attn.k_proj.codes").any()
    accelerator.load_state(tmp_path)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_experts_whose_gate_and_up_alternate_in_one_tensor(device, tmp_path):
    gate_up, down = (fp4kit.quantize(torch.randn(3, rows, 32, device=device)) for rows in (64, 32))
    experts = fp4kit.FP4Experts(gate_up[:, 0::2], gate_up[:, 1::2], down)
    accelerate.Accelerator().save_model(experts, tmp_path)
    saved = load_file(tmp_path / "model.safetensors", device)
    torch.testing.assert_close(saved, dict(experts.named_buffers()), rtol=0, atol=0)
