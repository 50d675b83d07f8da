"""accelerate saves and loads every weight of an FP4 model, or the call is refused."""

from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import folders
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import fp4kit

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.once_on_cpu


@pytest.fixture(autouse=True)
def _no_collection_after_each_file(monkeypatch):
    """accelerate collects garbage after each file, which takes half a second among all the tests' objects."""
    monkeypatch.setattr(accelerate.utils.modeling, "gc", SimpleNamespace(collect=lambda: 0))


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


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("size", [1000, "1GB"])
def test_its_loader_takes_a_state_with_tied_embeddings(place, size, tmp_path):
    saved, model = (tiny.build("llama", tie_word_embeddings=True) for _ in range(2))
    accelerate.Accelerator().save_model(fp4kit.quantize_model(saved), tmp_path / "state", size)
    model = fp4kit.quantize_model(tiny.perturbed(model))
    device_map = {"model.layers": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    device_map |= {"model.embed_tokens": place, "lm_head": place}
    accelerate.load_checkpoint_and_dispatch(model, tmp_path / "state", device_map, offload_folder=tmp_path)
    loaded = accelerate.utils.modeling.get_state_dict_offloaded_model(model)
    torch.testing.assert_close(loaded, saved.state_dict(), rtol=0, atol=0)


def assert_refused(model, folder):
    for device_map in None, {"": "cpu"}:
        with pytest.raises(ValueError, match=r"accelerate would skip .*fp4kit\.load_model"):
            accelerate.load_checkpoint_and_dispatch(model, str(folder), device_map=device_map)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_its_loader_takes_a_state(device, format, model_type, on_disk, tmp_path):
    expected = fp4kit.quantize_model(tiny.build(model_type), format)
    accelerate.Accelerator().save_model(expected, tmp_path / "state")
    model = fp4kit.quantize_model(tiny.perturbed(tiny.build(model_type)), format)
    place = 0 if device == "cuda" else device
    options = {"device_map": {"": place}}
    if on_disk:
        options = {"device_map": {"model": "disk", "lm_head": place}, "offload_buffers": True}
    accelerate.load_checkpoint_and_dispatch(model, tmp_path / "state", offload_folder=tmp_path, **options)
    with torch.no_grad():
        logits = model(tiny.inputs(expected)["input_ids"].to(device), use_cache=False).logits
    torch.testing.assert_close(logits.cpu(), tiny.outputs(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.slow(quick=3)
@pytest.mark.parametrize("fp4_side", ["file", "model", "both"])
@pytest.mark.parametrize(
    ("model_type", "head", "exclude"),
    [
        ("llama", "CausalLM", None),
        ("mixtral", "CausalLM", "self_attn"),  # These two are stored under other names than their modules'.
        ("llava", "ImageTextToText", None),
    ],
)
def test_its_loader_refuses_a_checkpoint_that_it_would_skip(
    format, fp4_side, model_type, head, exclude, tmp_path
):
    saved, model = tiny.build(model_type, head), tiny.build(model_type, head)
    for own in {"file": [saved], "model": [model], "both": [saved, model]}[fp4_side]:
        fp4kit.quantize_model(own, format, exclude=exclude)
    saved.save_pretrained(tmp_path)
    assert_refused(model, tmp_path)


@pytest.mark.parametrize("name", ["modelopt_mixed", "quark_mixed", "ct_mixed"])
def test_its_loader_refuses_fp8_weights_without_their_scales(name):
    assert_refused(folders.load(folders.DATA / name), folders.DATA / name)


def test_its_loader_refuses_activation_scales_that_have_no_place(tmp_path):
    calibrated = tiny.build("llama")
    fp4kit.quantize_model(calibrated, activations="nvfp4", calibrate=[torch.arange(64)[None]])
    accelerate.Accelerator().save_model(calibrated, tmp_path)
    assert_refused(fp4kit.quantize_model(tiny.build("llama"), activations="nvfp4"), tmp_path)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in folders.DATA.glob("*/config.json")))
def test_its_loader_knows_each_producers_file_without_its_folder(name, tmp_path):
    state = {}
    for file in (folders.DATA / name).glob("*.safetensors"):
        state |= load_file(file)
    torch.save(state, tmp_path / "alone.bin")
    assert_refused(torch.nn.Linear(4, 4), tmp_path / "alone.bin")


@pytest.mark.parametrize("size", [1000, "1GB"])
def test_its_loader_never_keeps_old_activation_scales_for_new_codes(size, tmp_path):
    options = {"activations": "nvfp4", "exclude": "self_attn"}
    model = fp4kit.quantize_model(tiny.build("llama"), calibrate=[torch.arange(64)[None]], **options)
    accelerator = accelerate.Accelerator()
    accelerator.save_model(fp4kit.quantize_model(tiny.build("llama"), **options), tmp_path / "plain", size)
    accelerator.save_model(model, tmp_path / "calibrated", size)
    for device_map in None, {"": "cpu"}:
        accelerate.load_checkpoint_in_model(model, tmp_path / "calibrated", device_map)
        with pytest.raises(ValueError, match=r"keep the model's own .*activation_scale"):
            accelerate.load_checkpoint_in_model(model, tmp_path / "plain", device_map)


def test_a_card_does_not_name_the_method_of_codes_that_were_replaced(tmp_path):
    accelerate.Accelerator().save_model(fp4kit.quantize_model(tiny.build("llama"), rule="nearest"), tmp_path)
    model = fp4kit.quantize_model(tiny.build("llama"), rule="mse")
    model.save_pretrained(tmp_path / "before")
    accelerate.load_checkpoint_in_model(model, tmp_path, {"": "cpu"})
    model.save_pretrained(tmp_path / "after")
    assert ['"mse"' in (tmp_path / name / "README.md").read_text() for name in ("before", "after")] == [1, 0]


def two_layers():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 32))


@pytest.mark.parametrize("fp4_side", ["file", "model"])
@pytest.mark.parametrize("options", [{}, {"max_shard_size": 100}, {"safe_serialization": False}])
def test_its_loader_refuses_a_state_that_it_would_skip(format, fp4_side, options, tmp_path):
    saved, model = two_layers(), two_layers()
    fp4kit.quantize_model(saved if fp4_side == "file" else model, format)
    accelerate.Accelerator().save_model(saved, tmp_path, **options)
    assert_refused(model, tmp_path)


@pytest.mark.slow(quick=1)
@pytest.mark.parametrize("imports", ["fp4kit, accelerate", "accelerate, fp4kit"])
def test_its_loader_refuses_before_any_fp4_layer_exists(imports, tmp_path):
    fp4kit.quantize_model(tiny.build("llama")).save_pretrained(tmp_path)
    program = f"""
import {imports}, sys, torch
accelerate.load_checkpoint_in_model(torch.nn.Linear(4, 4), sys.argv[1])
"""
    result = folders.python(program, tmp_path)
    assert "accelerate would skip" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16", torch.float32])
@pytest.mark.parametrize("device_map", [None, {"": "cpu"}])
def test_its_dtype_never_casts_a_global_scale(format, dtype, device_map, tmp_path):
    saved, model = (fp4kit.quantize_model(two_layers(), format) for _ in range(2))
    accelerate.Accelerator().save_model(saved, tmp_path)
    if format == "nvfp4" and device_map and dtype != torch.float32:
        expected = model[0].weight.clone()
        with pytest.raises(ValueError, match=r"0\.global_scale must stay torch\.float32"):
            accelerate.load_checkpoint_in_model(model, tmp_path, device_map, dtype=dtype)
    else:
        expected = saved[0].weight
        accelerate.load_checkpoint_in_model(model, tmp_path, device_map, dtype=dtype)
    torch.testing.assert_close(model[0].weight.float(), expected, rtol=0, atol=0)


def test_its_loader_never_converts_float8_scales_by_value(format, tmp_path):
    saved, model = (fp4kit.quantize_model(two_layers(), format) for _ in range(2))
    state = saved.state_dict()
    state["1.scales"] = state["1.scales"].view(
        torch.float8_e4m3fn if format == "nvfp4" else torch.float8_e8m0fnu
    )
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"1\.scales is torch\.float8_.*by value"):
        accelerate.load_checkpoint_in_model(model, tmp_path, {"": "cpu"})
    accelerate.load_checkpoint_in_model(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_its_loader_takes_a_state_into_a_compiled_model(tmp_path):
    saved, model = (fp4kit.quantize_model(two_layers()) for _ in range(2))
    accelerate.Accelerator().save_model(saved, tmp_path)
    compiled = torch.compile(model, backend="eager")
    with pytest.raises(ValueError, match="accelerate would skip"):
        accelerate.load_checkpoint_in_model(compiled, tmp_path, {"": "cpu"})
    accelerate.load_checkpoint_in_model(compiled, tmp_path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_its_loader_still_skips_keys_where_nothing_is_fp4(tmp_path):
    layer, weight = torch.nn.Linear(4, 4, bias=False), torch.randn(4, 4)
    fp4kit.quantize_model(tiny.build("llama")).save_pretrained(tmp_path)
    state = {"weight": weight, "vq.codes": torch.ones(4, 4, dtype=torch.uint8), "scale": torch.ones(4)}
    torch.save(state, tmp_path / "head.bin")
    accelerate.load_checkpoint_in_model(layer, str(tmp_path / "head.bin"), {"": "cpu"})
    assert torch.equal(layer.weight, weight)
