"""`save_pretrained` and `push_to_hub` write the checkpoint that `save_model` writes."""

import copy
import json
import os
import pickle
from types import SimpleNamespace

import folders
import pytest
import tiny
import torch
from folders import INDEX, contents
from safetensors import SafetensorError

import fp4kit
from fp4kit.checkpoints.files import shard_writer

pytestmark = pytest.mark.once_on_cpu
hub = pytest.importorskip("huggingface_hub")


def quantized(model_type="llama", **options):
    return fp4kit.quantize_model(tiny.build(model_type), **options)


@pytest.mark.slow(quick=2)
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_the_same_bytes_as_save_model(model_type, tmp_path):
    model = fp4kit.quantize_model(copy.deepcopy(dense := tiny.build(model_type)))
    fp4kit.save_model(model, tmp_path / "expected")
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fp4kit.load_model(tmp_path / "expected")
    for number, own in enumerate((model, *copies)):
        own.save_pretrained(str(folder := tmp_path / "new" / str(number)))
        assert number == 3 or contents(folder) == contents(tmp_path / "expected")
        format = "mxfp4" if model_type == "gpt_oss" else "nvfp4"
        tiny.assert_same(fp4kit.load_model(folder), tiny.twin(dense, tiny.fp4_paths(model), format))


def test_a_part_that_was_quantized_alone_and_a_subclass_with_its_own_method(tmp_path):
    class Own(tiny.transformers.LlamaForCausalLM):
        def save_pretrained(self, folder, **options):
            super().save_pretrained(folder, **options)
            (folder / "own.txt").touch()

    model = Own(tiny.config("llama")).eval()
    fp4kit.quantize_model(model.model.layers[0])
    model.save_pretrained(tmp_path)
    assert (tmp_path / "own.txt").exists()
    tiny.assert_same(fp4kit.load_model(tmp_path), model)
    model.model.save_pretrained(tmp_path / "inner")
    tiny.assert_same(fp4kit.load_model(tmp_path / "inner"), model.model)


def test_other_files_stay_and_stale_ones_go(tmp_path):
    folder = folders.copy("modelopt_nvfp4", tmp_path / "model")
    folders.store(folder, folders.tensors(folder), shards=3)
    (folder / "logs").mkdir()
    kept = {"tokenizer.json": b"{}", "logs/model.safetensors": b"mine", "expected.npz": b"also mine"}
    for name, content in kept.items():
        (folder / name).write_bytes(content)
    assert (folder / "hf_quant_config.json").exists()
    others = {"tokenizer.json", "logs", "expected.npz", "config.json", "generation_config.json", "README.md"}
    model = folders.load(folder)
    for size in "50GB", "20.5kb", 40_000, "1GB":
        model.save_pretrained(folder, max_shard_size=size)
        shards = {"model.safetensors"}
        if "GB" not in str(size):
            shards = {INDEX, *json.loads((folder / INDEX).read_text())["weight_map"].values()}
            assert len(shards) > 2
        assert set(os.listdir(folder)) == others | shards
        assert all((folder / name).read_bytes() == content for name, content in kept.items())
        for own in model, folders.load(folder):
            folders.assert_gives_logits(own, "modelopt_nvfp4")


def test_an_index_tells_the_shards_from_other_weights(tmp_path):
    tiny.safetensors.save_file({"weight": torch.ones(1)}, tmp_path / "head.safetensors")
    (model := quantized()).save_pretrained(tmp_path)
    assert set(json.loads((tmp_path / INDEX).read_text())["weight_map"].values()) == {"model.safetensors"}
    model.save_pretrained(tmp_path)
    assert (tmp_path / "head.safetensors").exists()
    tiny.assert_same(fp4kit.load_model(tmp_path), model)


def test_a_failure_at_any_step_changes_nothing(tmp_path, monkeypatch):
    model = folders.load(folder := folders.copy("modelopt_nvfp4", tmp_path / "model"))
    before, rename = contents(folder), os.rename
    for allowed in range(100):
        renames = iter(range(1000))

        def interrupt(origin, destination, allowed=allowed, renames=renames):
            rename(origin, destination)
            if next(renames) == allowed:
                raise KeyboardInterrupt

        monkeypatch.setattr(os, "rename", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.save_pretrained(folder)
        if contents(folder) != before:
            break
    monkeypatch.undo()
    model.save_pretrained(tmp_path / "whole")
    assert allowed > 5
    assert contents(folder).items() >= contents(tmp_path / "whole").items()

    def fill(*_):
        raise SafetensorError("No space left on device")

    before = contents(folder)
    monkeypatch.setattr(shard_writer, "save_file", fill)
    for target in folder, tmp_path / "new":
        with pytest.raises(OSError, match="nothing is changed"):
            model.save_pretrained(target)
    assert contents(folder) == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "nemotron_h"])
def test_a_given_state_is_saved_and_the_model_is_unchanged(model_type, tmp_path):
    model, dense = quantized(model_type), tiny.build(model_type)
    before = tiny.outputs(model)
    for weight in dense.parameters():
        weight.data.mul_(1 + torch.rand_like(weight))
    other = fp4kit.quantize_model(dense)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    tiny.assert_same(fp4kit.load_model(tmp_path), other)
    assert torch.equal(tiny.outputs(model), before)
    assert "**Method:** not recorded" in (tmp_path / "README.md").read_text()


def test_what_is_refused_writes_nothing(tmp_path):
    state = (model := quantized()).state_dict()
    codes = "model.layers.0.mlp.up_proj.codes"
    for options, said in (
        ({"state_dict": {key: own for key, own in state.items() if key != codes}}, f"lacks {codes}"),
        ({"state_dict": {key: own for key, own in state.items() if "embed" not in key}}, "lacks model.embed"),
        ({"state_dict": state | {codes: state[codes].float()}}, "as torch.float32"),
        ({"state_dict": state | {codes: state[codes][1:]}}, r"\[95, 32\]"),
        ({"state_dict": state | {codes.replace("codes", "weight"): torch.ones(96, 64)}}, "up_proj.weight"),
        ({"state_dict": state | {"model.norm.weight": torch.ones(64, device="meta")}}, "meta device"),
        ({"max_shard_size": "many"}, "max_shard_size"),
        ({"max_shard_size": 0}, "max_shard_size"),
        ({"variant": "../up"}, "variant"),
        ({"variant": "fp4", "push_to_hub": True}, "variant"),
        ({"save_original_format": False}, "save_original_format"),
        ({"distributed_checkpoint": True}, "distributed_checkpoint"),
    ):
        with pytest.raises(ValueError, match=said):
            model.save_pretrained(tmp_path / "saved", **options)
    model.save_pretrained(tmp_path / "saved", is_main_process=False)
    assert not os.listdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(FileExistsError):
        model.save_pretrained(tmp_path / "file")


def test_a_variant(tmp_path):
    model = quantized()
    for size, names in (30_000, {"model.fp4.safetensors.index.json"}), ("1GB", {"model.fp4.safetensors"}):
        model.save_pretrained(tmp_path, variant="fp4", max_shard_size=size)
        weights = {file.name for file in tmp_path.glob("model*")}
        assert all(name.startswith("model.fp4") for name in weights)
        assert weights == names if size == "1GB" else weights > names
        tiny.assert_same(fp4kit.load_model(tmp_path), model)
        options = {"variant": "fp4", "quantization_config": fp4kit.FP4Config()}
        tiny.assert_same(type(model).from_pretrained(tmp_path, **options), model)
    tiny.build("llama").save_pretrained(tmp_path / "dense")
    for folder in tmp_path, tmp_path / "dense":
        with pytest.raises(FileExistsError, match="holds other weights"):
            model.save_pretrained(folder, variant="other")


def test_of_a_model_with_an_adapter_only_that_is_saved(tmp_path):
    peft = pytest.importorskip("peft")
    (model := quantized()).save_pretrained(tmp_path)
    before = contents(tmp_path)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert all(contents(tmp_path)[name] == before[name] for name in ("model.safetensors", "config.json"))
    tiny.assert_same(fp4kit.load_model(tmp_path), model)
    with pytest.warns(UserWarning, match="holds an adapter, which loading will apply"):
        quantized().save_pretrained(tmp_path)


@pytest.fixture
def repository(monkeypatch, tmp_path):
    """A folder that stands for the Hub's repository me/model. No request can leave the process."""
    (home := tmp_path / "repository").mkdir()
    calls = {}

    def create_repo(_, repo_id, **options):
        calls["create_repo"] = options
        return SimpleNamespace(repo_id=f"me/{repo_id.removeprefix('me/')}")

    def create_commit(api, repo_id, operations, **options):
        calls["create_commit"] = options | {"repo_id": repo_id, "token": api.token}
        for operation in operations:
            if isinstance(operation, hub.CommitOperationDelete):
                (home / operation.path_in_repo).unlink()
            else:
                with operation.as_file() as file:
                    (home / operation.path_in_repo).write_bytes(file.read())
        return "committed"

    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.HfApi, "create_repo", create_repo)
    monkeypatch.setattr(hub.HfApi, "create_commit", create_commit)
    monkeypatch.setattr(hub.HfApi, "create_branch", lambda _, repo_id, **own: calls.update(create_branch=own))
    monkeypatch.setattr(hub.HfApi, "list_repo_files", lambda *_, **__: os.listdir(home))
    monkeypatch.setattr(hub, "hf_hub_download", lambda repo_id, name, **_: str(home / name))
    return SimpleNamespace(home=home, calls=calls)


def test_push_to_hub_keeps_the_repositorys_card_and_replaces_its_weights(repository):
    tiny.build("llama").save_pretrained(repository.home)
    (repository.home / "README.md").write_text("---\nlicense: mit\ntags: [mine]\n---\nMy words.\n")
    (repository.home / "tokenizer.json").write_text("{}")
    model = quantized()
    options = {"private": True, "token": "mock", "revision": "fp4", "commit_message": "Quantize"}
    for _ in range(2):
        assert model.push_to_hub("model", max_shard_size="30KB", tags=["new"], **options) == "committed"
    assert not (repository.home / "model.safetensors").exists()
    assert (repository.home / "tokenizer.json").exists()
    tiny.assert_same(fp4kit.load_model(repository.home), model)
    card = hub.ModelCard.load(repository.home / "README.md")
    assert (card.data.license, card.data.tags) == ("mit", ["mine", "fp4", "nvfp4", "fp4kit", "new"])
    assert (card.text.count("## FP4"), card.text.endswith("My words.\n")) == (1, True)
    calls = repository.calls
    assert (calls["create_repo"]["private"], calls["create_branch"]["branch"]) == (True, "fp4")
    wanted = {"repo_id": "me/model", "token": "mock", "revision": "fp4", "commit_message": "Quantize"}
    assert calls["create_commit"].items() >= wanted.items()


def test_save_pretrained_pushes_only_what_it_wrote(repository, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "private.txt").touch()
    quantized().save_pretrained(folder, push_to_hub=True)
    assert contents(repository.home) == {k: own for k, own in contents(folder).items() if k != "private.txt"}
    assert repository.calls["create_commit"]["repo_id"] == "me/model"


def test_a_model_that_cannot_be_saved_creates_no_repository(repository):
    with pytest.raises(ValueError, match="meta device"):
        quantized().to("meta").push_to_hub("model")
    assert not repository.calls


def test_options_that_transformers_ignores_are_ignored_in_a_push(repository, tmp_path):
    quantized().save_pretrained(tmp_path / "model", push_to_hub=True, safe_serialization=True)
    assert "safe_serialization" not in repository.calls["create_repo"]
    assert contents(repository.home) == contents(tmp_path / "model")


@pytest.mark.parametrize("key", ["mtp.fc.weight", "model.layers.0.self_attn.k_scale"])
def test_tensors_that_the_model_did_not_load_are_not_overwritten(key, tmp_path):
    (model := quantized()).save_pretrained(tmp_path)
    tiny.rewrite(tmp_path, lambda tensors: tensors | {key: torch.ones(1)})
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"would delete them: {key}"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_a_dequantized_model_is_not_saved_over_its_fp4_checkpoint(tmp_path):
    quantized().save_pretrained(tmp_path / "fp4")
    model, before = fp4kit.load_model(tmp_path / "fp4").dequantize(), contents(tmp_path / "fp4")
    with pytest.raises(FileExistsError, match="holds an FP4 checkpoint"):
        model.save_pretrained(tmp_path / "fp4", max_shard_size="100KB")
    assert contents(tmp_path / "fp4") == before
    for _ in range(2):
        model.save_pretrained(save_directory=tmp_path / "dense")
    tiny.assert_same(tiny.load_dense(type(model), tmp_path / "dense"), model)


def test_a_compile_config_is_left_out(tmp_path):
    model = quantized()
    model.generation_config.update(cache_implementation="static")
    model.generation_config.compile_config = tiny.transformers.CompileConfig()
    model.save_pretrained(tmp_path)
    assert fp4kit.load_model(tmp_path).generation_config.cache_implementation == "static"


@pytest.mark.parametrize("variant", [None, "fp4"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_saving_the_config_again_keeps_the_checkpoint_as_it_is_stored(is_loaded, variant, tmp_path):
    model = quantized()
    model.save_pretrained(tmp_path, variant=variant)
    stored = json.loads((tmp_path / "config.json").read_text())
    model = copy.deepcopy(fp4kit.load_model(tmp_path)) if is_loaded else model
    model.config.use_cache = False
    model.config.save_pretrained(tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    assert (written["quantization_config"], written["use_cache"]) == (stored["quantization_config"], False)
    tiny.assert_same(fp4kit.load_model(tmp_path), model)


@pytest.mark.filterwarnings("ignore:.*(draft|vLLM)")
def test_saving_the_config_again_keeps_the_dtype_the_class_and_the_count_of_draft_layers(tmp_path):
    model = quantized("deepseek_v3")
    vars(model.config).update(dtype=torch.bfloat16, architectures=["Other"], num_nextn_predict_layers=1)
    model.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert (stored["dtype"], stored["num_nextn_predict_layers"]) == ("float32", 0)
    model.config.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == stored


def test_the_config_of_a_dense_model_replaces_the_stored_one(tmp_path):
    quantized().save_pretrained(tmp_path)
    tiny.build("llama").config.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
