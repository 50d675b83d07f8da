"""A written checkpoint's card says that it is FP4 and how it was made, and keeps what the source's said."""

import re
import shutil

import folders
import pytest
import tiny
import torch
from markdown_it import MarkdownIt

import fp4kit
from fp4kit.core import extras

pytestmark = pytest.mark.once_on_cpu
hub, yaml = pytest.importorskip("huggingface_hub"), pytest.importorskip("yaml")

KEPT = "# A comment stays.\nlicense: apache-2.0\nlanguage:\n- no\nversion: 1.10\n"
TEXT = "\n# The model\n\nIts own words: déjà vu.\n\n---\n\nThe end.\n"
CARD = (
    f"---\n{KEPT}base_model: org/parent\ntags:\n- chat\n- 'a: b'\npipeline_tag: text-generation\n---\n{TEXT}"
)
RELEASE = extras.own_release()


def facts(folder):
    """The section's list, as a reader sees it."""
    text = hub.ModelCard.load(folder / "README.md").text
    assert text.count("## FP4 quantization") == 1
    lines = (token.children for token in MarkdownIt().parse(text) if token.type == "inline")
    shown = ("".join(part.content for part in line if part.type in ("text", "code_inline")) for line in lines)
    return dict(line.split(": ", 1) for line in shown if ": " in line)


def data(folder):
    return hub.ModelCard.load(folder / "README.md").data


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The model org/model in a cache of the Hub's own layout."""
    entry = tmp_path / "cache" / "models--org--model"
    home = folders.dense(entry / "snapshots" / ("0" * 40), tie_word_embeddings=True)
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(home.name)
    (home / "README.md").write_text(CARD, encoding="utf-8")
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(entry.parent))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    return home


def from_pretrained(name, **options):
    return tiny.transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def test_every_way_of_writing_gives_the_same_card(cached, tmp_path):
    folders.succeed("quantize", "org/model", tmp_path / "command", "--exclude", "layers.0.mlp")
    model = fp4kit.quantize_model(from_pretrained("org/model"), exclude="layers.0.mlp")
    fp4kit.save_model(model, tmp_path / "save_model")
    for _ in range(2):
        model.save_pretrained(tmp_path / "save_pretrained")
    config = fp4kit.FP4Config(exclude="layers.0.mlp")
    from_pretrained("org/model", quantization_config=config).save_pretrained(tmp_path / "FP4Config")
    fp4kit.load_model(tmp_path / "command").save_pretrained(tmp_path / "loaded")
    folders.succeed("convert", tmp_path / "command", tmp_path / "converted", "--to", "compressed-tensors")
    (card,) = {file.read_text(encoding="utf-8") for file in tmp_path.glob("*/README.md")}
    assert (KEPT in card, card.endswith(TEXT), str(tmp_path) in card) == (True, True, False)
    assert (
        data(tmp_path / "command").to_dict().items()
        >= {
            "base_model": "org/model",
            "base_model_relation": "quantized",
            "pipeline_tag": "text-generation",
            "tags": ["chat", "a: b", "fp4", "nvfp4", "fp4kit"],
        }.items()
    )
    mlp = ", ".join(f"model.layers.0.mlp.{role}_proj" for role in ("down", "gate", "up"))
    assert (
        facts(tmp_path / "command").items()
        >= {
            "Base model": "org/model",
            "Weights": "NVFP4 in 11 matrices",
            "Method": f'rounding with the rule "mse" ({RELEASE})',
            "Activations": "not quantized",
            "Not quantized": f"lm_head, model.embed_tokens, {mlp}",
            "Checkpoint format": f"compressed-tensors, written by {RELEASE}",
        }.items()
    )


def test_a_card_that_loading_did_not_download_is_fetched(cached, tmp_path, monkeypatch):
    (cached / "README.md").rename(tmp_path / "remote.md")
    model = fp4kit.quantize_model(from_pretrained("org/model"))
    with pytest.warns(UserWarning, match="lacks the licence and text of org/model"):
        model.save_pretrained(tmp_path / "offline")
    assert data(tmp_path / "offline").base_model == "org/model"
    files = {("org/model", "README.md", cached.name): tmp_path / "remote.md"}
    monkeypatch.setattr(hub, "hf_hub_download", lambda *name, revision: files[*name, revision])
    model.save_pretrained(tmp_path / "online")
    assert data(tmp_path / "online").license == "apache-2.0"


def test_a_local_source_is_not_named_even_if_it_looks_like_a_name(cached, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cached, "secret/project")
    folders.succeed("quantize", "secret/project", "command")
    model = fp4kit.quantize_model(from_pretrained("secret/project"))
    model.save_pretrained("saved")
    shutil.rmtree("secret")
    model.save_pretrained("later")
    for name in "command", "saved", "later":
        assert not re.search(
            "secret|project|Base model|relation", (tmp_path / name / "README.md").read_text()
        )
    assert data(tmp_path / "saved").license == "apache-2.0"


def test_the_folders_own_card_is_updated(cached, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "README.md").write_text("My own card.\n")
    for format in "nvfp4", "mxfp4":
        fp4kit.quantize_model(from_pretrained("org/model"), format, activations=format).save_pretrained(
            folder
        )
    assert (folder / "README.md").read_text().endswith("\nMy own card.\n")
    assert (data(folder).tags, data(folder).license) == (["fp4", "fp4kit", "mxfp4"], "apache-2.0")
    assert (facts(folder)["Weights"], facts(folder)["Activations"]) == (
        "MXFP4 in 14 matrices",
        "declared as MXFP4",
    )


def test_an_unknown_method_is_not_stated(tmp_path):
    """The source's card claims a method, as it would after another tool had copied it."""
    source = folders.copy("modelopt_nvfp4", tmp_path / "source")
    (ours := fp4kit.quantize_model(tiny.build("llama"), rule="nearest")).save_pretrained(tmp_path / "ours")
    shutil.copy(tmp_path / "ours" / "README.md", source)
    folders.succeed("convert", source, tmp_path / "converted", "--to", "quark")
    (model := folders.load(source)).save_pretrained(tmp_path / "saved")
    for name in "converted", "saved":
        assert facts(tmp_path / name)["Method"] == "not recorded"
        assert facts(tmp_path / name)["Activations"] == "declared as NVFP4 with calibrated scales"
    fp4kit.quantize_model(model, include="lm_head", rule="nearest").save_pretrained(tmp_path / "more")
    known = f'rounding with the rule "nearest" ({RELEASE})'
    assert facts(tmp_path / "more")["Method"] == f"{known}; not recorded for some layers"
    for other, method in (ours, known), (fp4kit.quantize_model(tiny.build("llama")), "not recorded"):
        ours.load_state_dict(other.state_dict())
        ours.save_pretrained(tmp_path / "ours")
        assert facts(tmp_path / "ours")["Method"] == method


def test_calibration_and_dequantizing(tmp_path):
    batches = [torch.randint(tiny.VOCABULARY, (16, 128))]
    model = fp4kit.quantize_model(tiny.build("mixtral"), include="o_proj", calibrate=batches)
    model.save_pretrained(tmp_path / "fp4")
    assert facts(tmp_path / "fp4")["Method"].startswith("GPTQ calibration on the user's own data")
    assert "model.layers.*.block_sparse_moe.experts," in facts(tmp_path / "fp4")["Not quantized"]
    folders.succeed("convert", tmp_path / "fp4", tmp_path / "dense", "--to", "dense")
    assert facts(tmp_path / "dense")["Weights"] == f"float32, expanded from NVFP4 by {RELEASE}"
    assert not data(tmp_path / "dense").tags


def test_names_and_methods_stay_text(tmp_path):
    name = "`x`` <b>[a](b)\n<!-- fp4kit: end -->\n# *y*"
    model = fp4kit.quantize_model(tiny.build("llama"))
    model.add_module(name, torch.nn.Linear(2, 2))
    model.model.layers[0].mlp.up_proj._methods = frozenset({name})
    for _ in range(2):
        model.save_pretrained(tmp_path)
    shown = facts(tmp_path)
    assert all(name.replace("\n", " ") in shown[fact] for fact in ("Method", "Not quantized"))
    assert (tmp_path / "README.md").read_text().count("Checkpoint format") == 1


@pytest.mark.parametrize(
    ("head", "tags"),
    [
        (b"", []),
        (b"---\n---\n", []),
        (b"---\ntags:\nlicense: mit\n---\n", []),
        (b"---\ntags: one  # Why not.\nlicense: mit\n---\n", ["one"]),
        (b"---\r\ntags:\r\n  - no\r\n  - two\r\nlicense: mit\r\n---\r\n", ["no", "two"]),
        (b"---\nlicense: mit\ntags: [one,\n  two]\n---\n", ["one", "two"]),
        (b"---\ntags: &own [one]\nothers: *own\n---\n", None),
        (b"---\n{license: mit}\n---\n", None),
        (b"---\nlicense: [\n---\n", None),
        (b"---\n- a list\n---\n", None),
    ],
)
def test_any_card_keeps_its_bytes(head, tags, tmp_path):
    source = folders.copy("ct_nvfp4", tmp_path / "source")
    (source / "README.md").write_bytes(head + (text := b"Not UTF-8: \xe9\r\n"))
    folders.edit_json(source / "config.json", lambda config: config.pop("model_type"))  # This is quicker.
    folders.succeed("convert", source, tmp_path / "out", "--to", "modelopt")
    card = (tmp_path / "out" / "README.md").read_bytes()
    assert (card.endswith(text), card.count(b"## FP4")) == (True, 1)
    if tags is None:
        assert card.startswith(head)
    else:
        licence = {"license": "mit"} if b"license" in head else {}
        assert yaml.safe_load(card.split(b"---")[1]) == {"tags": [*tags, "fp4", "nvfp4", "fp4kit"], **licence}
