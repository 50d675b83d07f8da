"""accelerate saves and loads every weight of an FP4 model, or the call is refused."""

from multiprocessing.reduction import ForkingPickler

import pytest
import tiny
import torch
from safetensors.torch import load_file

import fp4kit

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.once_on_cpu

# accelerate ties a loaded embedding to the old output layer, even in a dense model.
UNTIED = {"tie_word_embeddings": False}
# compressed-tensors stores the reciprocal of a global scale, which can change its last bit.
AS_STORED = {"rtol": 2**-23, "atol": 0}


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


def spoiled(model_type, format, blank=False, **options):
    """An FP4 model none of whose weights are those of `tiny.build`'s."""
    model = tiny.build(model_type, **UNTIED)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(std=0.3)
    if blank:
        with accelerate.init_empty_weights():
            model = type(model)(model.config).eval()
    return fp4kit.quantize_model(model, format, **options)


@pytest.mark.slow(quick=2)
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("blank", "shard_bytes"), [(False, 30_000), (True, 10**9)])
def test_loading_a_checkpoint(device, format, model_type, blank, shard_bytes, tmp_path):
    expected = fp4kit.quantize_model(tiny.build(model_type, **UNTIED), format)
    expected.save_pretrained(tmp_path, max_shard_size=shard_bytes)
    # accelerate needs a device map for a blank model, even a dense one.
    for device_map in [{"": device}] if blank else [None, {"": device}]:
        model = spoiled(model_type, format, blank)
        model = accelerate.load_checkpoint_and_dispatch(model, str(tmp_path), device_map=device_map)
        assert {own.device.type for own in model.state_dict().values()} == {device if device_map else "cpu"}
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), check_device=False, **AS_STORED)
        tiny.assert_same(model, expected)


@pytest.mark.parametrize("as_state", [False, True])
def test_loading_in_another_dtype_keeps_the_global_scales(as_state, tmp_path):
    expected = fp4kit.quantize_model(tiny.build("llama"))
    accelerate.Accelerator().save_model(expected, tmp_path) if as_state else expected.save_pretrained(
        tmp_path
    )
    model = spoiled("llama", "nvfp4")
    accelerate.load_checkpoint_in_model(model, tmp_path, {"": "cpu"}, dtype=torch.bfloat16, strict=True)
    torch.testing.assert_close(model.state_dict(), expected.bfloat16().state_dict(), **AS_STORED)


def test_blank_experts_that_span_two_shards_are_refused(tmp_path):
    spoiled("qwen3_moe", "nvfp4").save_pretrained(tmp_path, max_shard_size=30_000)
    with pytest.raises(ValueError, match=r"mlp\.experts is on the meta device.*fp4kit\.load_model"):
        accelerate.load_checkpoint_in_model(spoiled("qwen3_moe", "nvfp4", blank=True), tmp_path, {"": "cpu"})


def test_dense_layers_can_go_to_the_disk(tmp_path):
    expected = fp4kit.quantize_model(tiny.build("llama"))
    expected.save_pretrained(tmp_path / "saved", max_shard_size=30_000)
    options = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": tmp_path / "disk"}
    model = spoiled("llama", "nvfp4", blank=True)
    model = accelerate.load_checkpoint_and_dispatch(model, str(tmp_path / "saved"), **options)
    tiny.assert_same(model, expected)


@pytest.mark.slow(quick=4)
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("device_map", [None, {"": "cpu"}])
@pytest.mark.parametrize("fp4_side", ["file", "model"])
@pytest.mark.parametrize("exclude", [None, "self_attn"])
def test_weights_that_would_be_skipped_are_refused(
    format, model_type, device_map, fp4_side, exclude, tmp_path
):
    dense, fp4 = tiny.build(model_type), spoiled(model_type, format, exclude=exclude)
    saved, model = (fp4, dense) if fp4_side == "file" else (dense, fp4)
    saved.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"accelerate would skip model\.layers\.0\..*fp4kit\.load_model"):
        accelerate.load_checkpoint_in_model(model, tmp_path, device_map)


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_tensors_of_layers_that_the_model_lacks_are_still_skipped(format, tmp_path):
    source, model = tiny.build("llama"), tiny.build("llama", num_hidden_layers=1)
    fp4kit.quantize_model(source, include="*" if format else "layers.1").save_pretrained(tmp_path)
    if format:
        fp4kit.quantize_model(model)
    accelerate.load_checkpoint_in_model(model, tmp_path, {"": "cpu"})
    expected = {key: own for key, own in source.state_dict().items() if ".layers.1." not in key}
    torch.testing.assert_close(model.state_dict(), expected, **AS_STORED)
