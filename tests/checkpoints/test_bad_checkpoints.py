"""A damaged or unusual checkpoint is loaded correctly, or refused with the file and the tensor."""

import json
import math
import sys

import folders
import mutations
import pytest
import torch
from folders import DATA, INDEX, assert_gives_logits, change, decode, edit_json, load

import fp4kit
from fp4kit.checkpoints.files import limits

pytest.importorskip("transformers")
Q, K = "model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.k_proj"
EXPERTS = "model.layers.1.mlp.experts"
FILE = "model.safetensors"


@pytest.fixture
def copy(tmp_path):
    return lambda name="modelopt_nvfp4": folders.copy(name, tmp_path / name)


def assert_refused(folder, *parts, converting=True):
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        load(folder)
    messages = [str(caught.value)]
    if converting:
        result = folders.run("convert", folder, folder.parent / "out", "--to", "modelopt")
        assert result.exit_code == 1
        assert not (folder.parent / "out").exists()
        messages.append(result.stderr)
    for message in messages:
        assert all(part in message for part in (str(folder), *parts)), message


def with_byte(byte):
    def put(tensor):
        tensor.view(torch.uint8).view(-1)[-1] = byte
        return tensor

    return put


def filled(value):
    return lambda tensor: tensor.fill_(value)


def truncated(tensor):
    return tensor[..., :-1]


@pytest.mark.parametrize(
    ("name", "key", "new"),
    [
        *(
            ("modelopt_nvfp4", f"{Q}.weight_scale", new)
            for new in (None, truncated, torch.t, torch.Tensor.float)
        ),
        *(("modelopt_nvfp4", f"{Q}.weight_scale", with_byte(byte)) for byte in (0x7F, 0xFF)),
        *(("modelopt_nvfp4", f"{Q}.weight_scale_2", filled(value)) for value in (math.nan, math.inf, 0, -1)),
        *(("modelopt_nvfp4", f"{Q}.weight_scale_2", new) for new in (None, torch.ones(2), torch.tensor(1))),
        *(("modelopt_nvfp4", f"{Q}.weight", new) for new in (None, truncated, torch.Tensor.bfloat16)),
        ("modelopt_nvfp4", f"{Q}.input_scale", filled(math.nan)),
        ("modelopt_nvfp4", f"{Q}.pre_quant_scale", torch.ones(128)),
        ("modelopt_nvfp4", f"{Q}.svdquant_lora_a", torch.ones(4, 128)),
        ("modelopt_nvfp4", f"{Q}.weight_packed", torch.ones(128, 64, dtype=torch.uint8)),
        *(("modelopt_mixed", f"{Q}.weight_scale", new) for new in (None, filled(math.nan), torch.ones(3))),
        ("modelopt_mixed", f"{Q}.input_scale", filled(math.nan)),
        ("modelopt_mixed", f"{Q}.input_scale", torch.ones(1, dtype=torch.complex64)),
        ("modelopt_mixed", f"{Q}.bias", truncated),
        # A conversion would write over these, or make them a part of the stack.
        ("gpt_oss_mxfp4", f"{EXPERTS}.down_proj", torch.ones(4, 64, 64)),
        ("gpt_oss_mxfp4", f"{EXPERTS}.0.gate_proj.weight", torch.ones(64, 64)),
        ("modelopt_nvfp4_moe", f"{EXPERTS}.gate_up_proj_bias", torch.ones(4, 64)),
        ("modelopt_nvfp4_moe", f"{EXPERTS}.3.up_proj.weight_scale_2", None),
        *(
            ("modelopt_nvfp4_gpt_oss", f"{EXPERTS}.down_proj_weight_scale", new)
            for new in (None, truncated, with_byte(0x7F))
        ),
        ("modelopt_nvfp4_gpt_oss", f"{EXPERTS}.down_proj_weight_scale_2", None),
        *(("ct_nvfp4", f"{Q}.weight_global_scale", new) for new in (None, filled(0), filled(math.inf))),
        ("ct_nvfp4", f"{Q}.weight_g_idx", torch.arange(128)),
        ("ct_nvfp4", f"{Q}.weight_zero_point", torch.ones(128, 8)),
        ("ct_nvfp4", f"{Q}.weight_packed", lambda codes: codes.view(torch.int32)),
        *(("ct_mxfp4", f"{Q}.weight_scale", new) for new in (None, truncated, with_byte(255))),
        *(("gpt_oss_mxfp4", f"{EXPERTS}.down_proj_scales", new) for new in (None, truncated, with_byte(255))),
        *(("torchao_nvfp4", f"{Q}._weight_scale", new) for new in (None, truncated)),
        ("torchao_nvfp4", f"{Q}._weight_per_tensor_scale", None),
    ],
)
def test_bad_tensor(name, key, new, copy):
    change(folder := copy(name), {key: new})
    assert_refused(folder, FILE, key)


@pytest.mark.parametrize(
    ("name", "key", "new"),
    [
        ("modelopt_nvfp4", "model.norm.weight", None),
        ("modelopt_nvfp4", "lm_head.weight", None),
        ("modelopt_nvfp4", "model.norm.weight", truncated),
        ("modelopt_nvfp4", "model.rotation", torch.eye(4)),
        ("modelopt_nvfp4", f"{Q}.bias", torch.ones(128)),
        ("ct_mxfp4", f"{Q}.bias", None),
        ("gpt_oss_mxfp4", f"{Q}.bias", torch.Tensor.char),
        ("modelopt_nvfp4", "norm.weight", torch.ones(128)),
        ("modelopt_nvfp4", "model.layers.\u00b2.bias", torch.ones(1)),
        ("modelopt_mixtral", "model.layers.0.block_sparse_moe.extra", torch.eye(4)),
    ],
)
def test_tensor_that_does_not_fit_the_architecture(name, key, new, copy):
    change(folder := copy(name), {key: new})
    assert_refused(folder, key, *[FILE] * (new is not None), converting=False)


@pytest.mark.parametrize(
    ("name", "prefix", "said"),
    [
        ("modelopt_nvfp4", Q, Q),
        ("modelopt_nvfp4_moe", f"{EXPERTS}.2.up_proj", "expert 2"),
        ("modelopt_nvfp4_moe", EXPERTS, EXPERTS),
        ("gpt_oss_mxfp4", f"{EXPERTS}.down_proj", "down"),
        ("gpt_oss_mxfp4", f"{EXPERTS}.down_proj_bias", "experts.down_proj_bias is missing"),
    ],
)
def test_missing_layer(name, prefix, said, copy):
    change(folder := copy(name), {key: None for key in folders.tensors(folder) if key.startswith(prefix)})
    assert_refused(folder, said, converting=False)


@pytest.mark.parametrize(
    ("key", "dtype", "shape", "said"),
    [
        ("model.norm.weight", "BF16", [2**62, 0], "limit"),
        ("model.norm.weight", "BF16", [2**63, 0], "limit"),
        (f"{Q}.weight_shape", "F6_E3M2", [0], "torch cannot hold"),
        (f"{Q}.weight_shape", "I64", [2**30, 0], "no place"),
        ("model.norm.bias", "F4", [0, 3], "torch cannot hold"),
        ("model.norm.bias", "F4", [0, 2], "not implemented"),
        ("model.experts._down_proj_qdata", "U8", [0], "no FP4 or FP8 weight"),
        ("", "BF16", [0], "no name"),
    ],
)
def test_tensor_that_only_a_header_can_describe(key, dtype, shape, said, copy):
    stored, metadata = mutations.read_raw(file := copy() / FILE)
    mutations.write_raw(file, stored | {key: mutations.Raw(dtype, shape, b"")}, metadata)
    assert_refused(file.parent, FILE, key, said)


def test_codes_of_dtype_f4(copy):
    change(folder := copy(), {f"{Q}.weight": lambda codes: codes.view(torch.float4_e2m1fn_x2)})
    assert_gives_logits(load(folder), folder.name)


def test_stack_that_is_not_of_experts(copy):
    change(folder := copy(), {f"{Q}.{key}": lambda own: own[None] for key in ("weight", "weight_scale")})
    assert_refused(folder, FILE, f"{Q}.weight", "stacks")


def with_second_expert(folder, name, rows=slice(None)):
    stack = {key: folders.tensors(folder)[f"{EXPERTS}.down_proj_{key}"][0] for key in ("blocks", "scales")}
    new = {"weight": stack["blocks"].flatten(1)[rows], "weight_scale": stack["scales"][rows]}
    change(folder, {f"{EXPERTS}.{name}.{key}": tensor for key, tensor in new.items()})
    return folder


@pytest.mark.parametrize("name", ["0.w2", "0.gate_proj", "1.w3"])
def test_expert_under_two_names(name, copy):
    assert_refused(with_second_expert(copy("gpt_oss_mxfp4"), name), FILE, f"{name}.weight", "both hold")


@pytest.mark.parametrize("number", ["00", "\u0660"])
def test_number_that_only_looks_like_an_experts(number, copy, tmp_path):
    folder = with_second_expert(copy("gpt_oss_mxfp4"), f"{number}.down_proj")
    assert_refused(folder, FILE, f"{number}.down_proj", converting=False)
    folders.succeed("convert", folder, tmp_path / "out", "--to", "modelopt")
    assert folders.packed(tmp_path / "out") == folders.packed(folder)


def test_gate_and_up_with_an_odd_number_of_rows(copy):
    assert_refused(with_second_expert(copy("gpt_oss_mxfp4"), "9.gate_up_proj", slice(3)), FILE, "odd")


@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json", "generation_config.json", FILE])
def test_broken_link(file, copy):
    ((folder := copy()) / file).unlink()
    (folder / file).symlink_to("absent")
    assert_refused(folder, file, "missing", converting=file != "generation_config.json")


@pytest.mark.parametrize(
    "name", ["a" * 300, "a" * 10**5, "\ud800", "\0"], ids=["long", "longer", "half", "nul"]
)
def test_shard_that_no_file_can_be_named(name, copy):
    folders.store(folder := copy(), folders.tensors(folder), shards=2)
    edit_json(folder / INDEX, lambda index: index["weight_map"].update(ghost=f"{name}.safetensors"))
    assert_refused(folder, ".safetensors")


def test_missing_bias_of_the_one_dense_layer(copy):
    change(folder := copy("modelopt_w4a16"), expanded(folder, Q))
    assert_refused(folder, f"{Q}.bias", converting=False)


def test_setting_that_would_patch_the_model(copy):
    edit_json((folder := copy()) / "config.json", lambda config: config.update(fusion_config="all"))
    assert_gives_logits(load(folder), folder.name)


def test_awq(copy):
    assert_refused(copy("modelopt_awq"), "config.json", "AWQ", "pre_quant_scale")


@pytest.mark.parametrize(
    ("name", "setting", "value", "said"),
    [
        ("ct_nvfp4", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}, "rotations"),
        ("ct_nvfp4", "config_groups", {"a": {"weights": {"type": "int"}}}, "'int'"),
        ("quark_mxfp4", "algo_config", [{"name": "rotation"}], "rotations"),
        ("modelopt_nvfp4", "quant_algo", "NVFP4_SVD", "NVFP4_SVD"),
        ("modelopt_nvfp4", "quant_method", "bitsandbytes", "bitsandbytes"),
    ],
)
def test_scheme_that_is_not_implemented(name, setting, value, said, copy):
    folder = copy(name)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update({setting: value}))
    assert_refused(folder, "config.json", said)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "unheard_of"},
        {"model_type": None},
        {"hidden_size": "wide"},
        {"hidden_size": 256},
        {"vocab_size": 64},
        {"hidden_act": "SILU"},
        {"num_attention_heads": 0},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 4097},
        {"quantization_config": []},
        {"dtype": "float4"},
    ],
    ids=str,
)
def test_bad_setting(settings, copy):
    edit_json((folder := copy()) / "config.json", lambda config: config.update(settings))
    assert_refused(folder, converting=False)


@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json", INDEX])
@pytest.mark.parametrize(
    "text",
    [b"", b"[]", b"\xff{}", b'{"a": 1, "a": 2}', b'{"a":' * 65 + b"1" + b"}" * 65, b"[" * 10**5],
    ids=["empty", "list", "bytes", "repeat", "deep", "deeper"],
)
def test_bad_json(file, text, copy):
    folders.store(folder := copy(), folders.tensors(folder), shards=2)
    (folder / file).write_bytes(text)
    assert_refused(folder, file)


def test_json_at_and_over_the_size_limit(copy, monkeypatch):
    size = ((folder := copy()) / "config.json").stat().st_size
    monkeypatch.setattr(limits, "JSON_BYTES", size)
    load(folder)
    monkeypatch.setattr(limits, "JSON_BYTES", size - 1)
    assert_refused(folder, "config.json", "limit")


@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json", "generation_config.json", INDEX])
def test_json_from_windows(file, copy):
    folders.store(folder := copy(), folders.tensors(folder), shards=2)
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    (folder / file).write_text((folder / file).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_gives_logits(model := load(folder), folder.name)
    assert model.generation_config.eos_token_id == [5, 6]


@pytest.mark.parametrize("text", ["{", '{"max_new_tokens": -1}'])
def test_bad_generation_config(text, copy):
    ((folder := copy()) / "generation_config.json").write_text(text)
    assert_refused(folder, "generation_config.json", converting=False)


def test_index_without_metadata(copy):
    folders.store(folder := copy(), folders.tensors(folder), shards=2)
    edit_json(folder / INDEX, lambda index: index.pop("metadata"))
    assert_gives_logits(load(folder), folder.name)


@pytest.mark.parametrize("keep", [None, 0, 5, 100, -1])
def test_missing_or_truncated_shard(keep, copy):
    shard = (folder := copy("ct_mixed")) / "model-00002-of-00003.safetensors"
    shard.unlink() if keep is None else shard.write_bytes(shard.read_bytes()[:keep])
    assert_refused(folder, shard.name)


def test_index_that_disagrees_with_the_shards(copy):
    folders.store(folder := copy(), folders.tensors(folder), shards=2)
    edit_json(folder / INDEX, lambda index: index["weight_map"].pop(f"{Q}.weight_scale"))
    assert_gives_logits(load(folder), folder.name)
    edit_json(folder / INDEX, lambda index: index["weight_map"].update(ghost="part-0.safetensors"))
    assert_refused(folder, "part-0.safetensors", "ghost")
    (folder / "twin.safetensors").write_bytes((folder / "part-0.safetensors").read_bytes())
    edit_json(folder / INDEX, lambda index: index["weight_map"].update(ghost="twin.safetensors"))
    assert_refused(folder, "part-0.safetensors", "twin.safetensors")


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_shard_outside_the_folder(way, copy, tmp_path):
    folders.store(folder := copy(), folders.tensors(folder), shards=2)
    outside = (folder / "part-0.safetensors").rename(tmp_path / "part-0.safetensors")
    (folder / "up").symlink_to(tmp_path)
    name = {"relative": f"../{outside.name}", "absolute": str(outside), "link": f"up/{outside.name}"}[way]
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(f'"{outside.name}"', json.dumps(name)))
    assert_refused(folder, outside.name)


def test_the_hubs_cache(copy, tmp_path):
    folder, cache, commit = copy(), tmp_path / "cache" / "models--some--model", "a" * 40
    for own in "refs", f"snapshots/{commit}":
        (cache / own).mkdir(parents=True)
    (cache / "refs" / "main").write_text(commit)
    for file in folder.rename(cache / "blobs").iterdir():
        (cache / "snapshots" / commit / file.name).symlink_to(f"../../blobs/{file.name}")
    assert_gives_logits(load("some/model", cache_dir=cache.parent, local_files_only=True), folder.name)
    with pytest.raises(FileNotFoundError, match="some/other"):
        load("some/other", cache_dir=cache.parent, local_files_only=True)


def test_a_subfolder_in_the_hubs_cache(copy, tmp_path):
    folder, cache = copy(), tmp_path / "cache" / "models--some--model"
    (subfolder := cache / "snapshots" / "abc" / "text_encoder").mkdir(parents=True)
    for file in folder.rename(cache / "blobs").iterdir():
        (subfolder / file.name).symlink_to(f"../../../blobs/{file.name}")
    assert_gives_logits(load(subfolder), folder.name)


def test_integers_for_floats_are_refused_by_from_pretrained_too(copy):
    import transformers

    change(folder := copy("gpt_oss_mxfp4"), {(name := f"{Q}.bias"): lambda bias: bias.to(torch.int8)})
    with pytest.raises(ValueError, match=f"{name}.* must be floats"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=fp4kit.FP4Config())


def test_pickles_are_not_read(copy):
    torch.save(folders.tensors(folder := copy()), folder / "pytorch_model.bin")
    (folder / FILE).unlink()
    assert_refused(folder, "pickle")


def test_the_folders_code_is_not_run(copy):
    ((folder := copy()) / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", lambda config: config.update(auto_map=classes))
    assert_gives_logits(load(folder), folder.name)
    edit_json(folder / "config.json", lambda config: config.update(model_type="own"))
    assert_refused(folder, "trust_remote_code", converting=False)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("name", "codes", "key", "stored"),
    [
        ("modelopt_nvfp4", "weight", "weight_scale_2", 0.25),
        ("ct_nvfp4", "weight_packed", "weight_global_scale", 4),
    ],
)
def test_global_scales_multiply_or_divide(name, codes, key, stored, copy):
    changes = {f"{Q}.{codes}": filled(0x22), f"{Q}.weight_scale": filled(1), f"{Q}.{key}": filled(stored)}
    change(folder := copy(name), changes)
    assert (load(folder).get_submodule(Q)(torch.eye(128)) == 0.25).all()


@pytest.mark.parametrize("new", [None, filled(0)])
@pytest.mark.parametrize("to", ["modelopt", "compressed-tensors"])
def test_expert_that_calibration_never_reached(to, new, tmp_path):
    folders.succeed("convert", DATA / "modelopt_nvfp4_moe", tmp_path, "--to", to)
    change(tmp_path, {f"{EXPERTS}.3.up_proj.input_{'' if to == 'modelopt' else 'global_'}scale": new})
    assert_gives_logits(load(tmp_path), "modelopt_nvfp4_moe")
    with pytest.warns(UserWarning, match=rf"fallback: {EXPERTS}\.3\.up_proj"):
        load(tmp_path, activations="nvfp4")


def expanded(folder, name):
    stored = folders.tensors(folder)
    weight = decode(*(stored[f"{name}.{key}"] for key in ("weight", "weight_scale", "weight_scale_2")))
    return {key: None for key in stored if key.startswith(f"{name}.")} | {f"{name}.weight": weight}


@pytest.mark.parametrize("to", ["compressed-tensors", "modelopt", "quark"])
@pytest.mark.parametrize(
    ("name", "layer"), [("modelopt_nvfp4", Q), ("modelopt_nvfp4_moe", f"{EXPERTS}.1.gate_proj")]
)
def test_dense_layer_that_no_list_excludes(name, layer, to, copy, tmp_path):
    """float32 holds the layer's values, so the logits stay."""
    change(folder := copy(name), expanded(folder, layer))
    assert_gives_logits(model := load(folder), name)
    assert isinstance(model.get_submodule(K), fp4kit.FP4Linear)
    fp4kit.save_model(model, tmp_path / "saved", to=to)
    folders.succeed("convert", folder, tmp_path / "converted", "--to", to)
    for out in tmp_path / "saved", tmp_path / "converted":
        assert_gives_logits(load(out), name)
        quantization = folders.config(out)["quantization_config"]
        assert layer in quantization["exclude" if to == "quark" else "ignore"]
        assert folders.packed(out) == folders.packed(folder)


@pytest.mark.parametrize(
    ("name", "layer"), [("modelopt_nvfp4", Q), ("modelopt_nvfp4_moe", f"{EXPERTS}.1.gate_proj")]
)
def test_bfloat16_layer_among_fp4_ones(name, layer, copy):
    changes = expanded(folder := copy(name), layer)
    rounded, ids = changes[f"{layer}.weight"].bfloat16(), folders.expected(name)[0]
    change(folder, changes | {f"{layer}.weight": rounded.float()})
    wanted = folders.logits(load(folder), ids)
    change(folder, {f"{layer}.weight": rounded})
    assert torch.equal(folders.logits(load(folder), ids), wanted)


@pytest.mark.parametrize("excluded", [[], ["*"], ["mlp.gate", "model.layers.0*"]])
def test_exclusion_lists_that_lie(excluded, copy):
    folder = copy("modelopt_nvfp4_moe")
    edit_json(folder / "config.json", lambda own: own["quantization_config"].update(ignore=excluded))
    edit_json(
        folder / "hf_quant_config.json", lambda own: own["quantization"].update(exclude_modules=excluded)
    )
    assert_gives_logits(load(folder), folder.name)


@pytest.mark.parametrize("tied", [False, True])
def test_packed_head_that_the_list_excludes(tied, copy, tmp_path):
    stored, ids = folders.tensors(folder := copy()), folders.expected("modelopt_nvfp4")[0]
    parts = {key: stored[f"{Q}.{key}"] for key in ("weight", "weight_scale", "weight_scale_2")}
    change(folder, {"lm_head.weight": decode(*parts.values())})
    wanted = folders.logits(load(folder), ids)
    change(folder, {f"lm_head.{key}": tensor for key, tensor in parts.items()})
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=tied))
    fp4kit.save_model(load(folder), tmp_path / "saved")
    folders.succeed("convert", folder, tmp_path / "converted", "--to", "compressed-tensors")
    for own in folder, tmp_path / "saved", tmp_path / "converted":
        model = load(own)
        assert isinstance(model.lm_head, fp4kit.FP4Linear)
        torch.testing.assert_close(folders.logits(model, ids), wanted, atol=1e-4, rtol=0)
    for own in tmp_path / "saved", tmp_path / "converted":
        assert "lm_head" not in folders.config(own)["quantization_config"]["ignore"]
        assert not folders.config(own)["tie_word_embeddings"]


def test_unused_scales_are_named():
    with pytest.warns(UserWarning, match="k_scale"):
        load(DATA / "modelopt_mixed")


@pytest.mark.parametrize("metadata", [True, False])
def test_swizzled_scales_as_large_as_plain_ones(metadata, copy):
    from safetensors.torch import save_file

    folder = copy("torchao_nvfp4")
    stored = folders.tensors(folder)
    assert stored[f"{Q}._weight_scale"].numel() * 8 == stored[f"{Q}._weight_qdata"].numel()
    if not metadata:
        save_file(stored, folder / FILE, {"format": "pt"})
    assert_gives_logits(load(folder), folder.name)


def test_a_name_without_the_hubs_client(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    result = folders.run("inspect", "no/such-folder")
    assert result.exit_code == 1
    assert "there is no folder no/such-folder, and downloading" in result.stderr
