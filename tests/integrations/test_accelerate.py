"""accelerate saves and restores every weight, although some are views of one tensor."""

from multiprocessing.reduction import ForkingPickler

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


@pytest.mark.parametrize("share", [torch.nn.Module.share_memory, ForkingPickler.dumps])
def test_a_state_keeps_its_memory_when_the_model_moves_to_shared_memory(share, tmp_path):
    model = fp4kit.quantize_model(tiny.build("llama"))
    state = model.state_dict()
    expected = {key: own.clone() for key, own in state.items()}
    share(model)
    # These would take over any memory that has been freed.
    _others = [torch.full((3 * own.nbytes // part,), 77).byte() for own in state.values() for part in (1, 2)]
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    accelerate.Accelerator().save_model(model, tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)
