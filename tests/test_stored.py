"""What each release stored still opens, whole. storing.py wrote the files."""

import json

import pytest
import storing
import torch
from safetensors.torch import load_file

import fp4kit


def stored(pattern):
    # The sample holds inputs and results, and core/test_aiter_stacks.py opens the stack.
    others = "sample", "experts_aiter"
    paths = sorted(own for own in storing.STORED.glob(f"*/{pattern}") if own.stem not in others)
    assert paths
    return [pytest.param(path, id=f"{path.parent.name}-{path.stem}") for path in paths]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("file", stored("*.safetensors"))
def test_a_state_loads(file, assign):
    sample = load_file(file.with_stem("sample"))
    with torch.device("meta" if assign else "cpu"):
        module = storing.MODULES[file.stem]()
    module.load_state_dict(load_file(file), strict=True, assign=assign)
    torch.testing.assert_close(storing.result(module, sample), sample[file.stem], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", ["copy", "assign", "FP4Config"])
@pytest.mark.parametrize("file", stored("*.state"))
def test_a_models_state_loads_though_the_default_layers_have_changed(file, way, tmp_path):
    """Each is of `quantize_model` with no options, and holds its config, input and logits too."""
    transformers = pytest.importorskip("transformers")
    state = load_file(file)
    settings = json.loads(bytes(state.pop("config").tolist()))
    ids, logits = state.pop("input_ids"), state.pop("logits")
    kind = getattr(transformers, settings["architectures"][0])
    model = kind(kind.config_class(**settings))
    if way == "FP4Config":
        model.save_pretrained(tmp_path)
        model = kind.from_pretrained(tmp_path, quantization_config=fp4kit.FP4Config())
    else:
        fp4kit.quantize_model(model)
    model.load_state_dict(state, strict=True, assign=way == "assign")
    for key, tensor in model.state_dict().items():
        assert torch.equal(*torch.broadcast_tensors(tensor, state[key])), key
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(ids)[0], logits, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error:.*fp4kit")
@pytest.mark.parametrize("folder", stored("*/"))
def test_a_checkpoint_loads(folder):
    pytest.importorskip("transformers")
    sample = load_file(folder.with_name("sample.safetensors"))
    model = fp4kit.load_model(folder, dtype=torch.float32)
    assert any(isinstance(module, fp4kit.FP4Linear | fp4kit.FP4Experts) for module in model.modules())
    with torch.no_grad():
        logits = model(sample["input_ids"], use_cache=False).logits
    torch.testing.assert_close(logits, sample[f"{folder.name}.logits"], rtol=1e-4, atol=1e-4)
    scales = sample[f"{folder.name}.activation_scales"]
    torch.testing.assert_close(storing.activation_scales(model), scales, rtol=1e-6, atol=0)


def test_a_state_may_have_fp4_weights_for_a_layer_that_now_stays_dense():
    old, new = (torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)) for _ in range(2))
    new[0].register_buffer("calls", torch.zeros(1), persistent=False)
    with pytest.warns(UserWarning, match="leaves layers unquantized"):
        fp4kit.quantize_model(new).load_state_dict(fp4kit.quantize_model(old).state_dict())
    assert torch.equal(new(x := torch.randn(3, 32)), old(x))
