"""A file past each limit is refused by a process that has little memory and CPU time to spare."""

import json
import os
import struct
import sys

import folders
import pytest
from folders import INDEX
from mutations import Raw, write_raw

from fp4kit.checkpoints.files import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits on a process")
FILE = "model.safetensors"

# The caps are far above what all cases take together.
CAPPED = """
import json, pathlib, re, resource, sys, time
import torch
from typer.testing import CliRunner
import fp4kit
from fp4kit.cli import app

torch.set_num_threads(1)
used = 1024 * int(re.search(r"VmData:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + (3 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 120,) * 2)
"""
INSPECT = """
for path in sys.argv[1:]:
    result = CliRunner().invoke(app, ["inspect", path], catch_exceptions=False)
    print(json.dumps([result.exit_code, result.stderr]), flush=True)
"""
LOAD = """
for path in sys.argv[1:]:
    try:
        fp4kit.load_model(path)
    except ValueError as error:
        print(json.dumps(str(error)))
"""


def sparse(file, start, size):
    file.write_bytes(start)
    os.truncate(file, size)


def config(text):
    return lambda folder: (folder / "config.json").write_text(text() if callable(text) else json.dumps(text))


def tensors(make):
    return lambda folder: write_raw(folder / FILE, make())


def stack(name, experts):
    return {
        f"{name}_blocks": Raw("U8", [experts, 1, 1, 16], bytes(16 * experts)),
        f"{name}_scales": Raw("U8", [experts, 1, 1], bytes(experts)),
    }


def matrix(name):
    return {f"{name}.weight": Raw("U8", [1, 16], bytes(16)), f"{name}.weight_scale": Raw("U8", [1, 1], b"x")}


def shards(count, write=None):
    def make(folder):
        (folder / FILE).unlink()
        names = {str(number): f"{number}.safetensors" for number in range(count)}
        (folder / INDEX).write_text(json.dumps({"weight_map": names}))
        if write is not None:
            write(first := folder / names.pop("0"))
            for name in names.values():
                os.link(first, folder / name)

    return make


def header_of(size):
    return lambda file: sparse(file, struct.pack("<Q", size), 8 + size)


def many_tensors(file):
    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    header = b"{%b}" % b",".join(entry % number for number in range(limits.TENSORS // 8))
    file.write_bytes(struct.pack("<Q", len(header)) + header)


def gguf(tensors, settings, rest=b"", size=2**31):
    """The zeros that follow are valid as empty names and strings."""
    start = b"GGUF" + struct.pack("<IQQ", 3, tensors, settings) + rest
    return lambda folder: sparse(folder / "model.gguf", start, size)


NAME = struct.pack("<Q", 1) + b"a"
BLOCKS = [{"block_size": [1, size + 1]} for size in range(limits.FP8_BLOCK_SHAPES + 1)]
# What makes each case, and a part of its refusal.
PAST = {
    "json bytes": (lambda folder: os.truncate(folder / "config.json", 2**36), "bytes, over the limit"),
    "json values": (config(lambda: '{"a": [' + "{}," * (limits.JSON_VALUES // 2) + "0]}"), "values, over"),
    "json depth": (config(lambda: '{"a":' * 65 + "1" + "}" * 65), "deeper than the limit"),
    "json recursion": (config(lambda: "[" * 10**6), "deeper than the limit"),
    "json digits": (config(lambda: '{"a": ' + "9" * 10**7 + "}"), "not valid JSON"),
    "layers": (config({"text_config": {"num_hidden_layers": limits.LAYERS + 1}}), "4,097 layers"),
    "gpt2's layers": (config({"n_layer": 10**9}), "n_layer has"),
    "experts": (config({"n_routed_experts": limits.EXPERTS + 1}), "65,537 experts"),
    "labels": (config({"num_labels": 10**9}), "labels, over"),
    "fp8 blocks": (config({"quantization_config": {"layers": BLOCKS}}), "shapes of FP8 blocks"),
    "shards": (shards(limits.SHARDS + 1), "10,001 shards"),
    "header": (lambda folder: header_of(2**36)(folder / FILE), "header too large"),
    "headers": (shards(1000, header_of(90 << 20)), "bytes of headers"),
    "tensors": (shards(9, many_tensors), "tensors, over"),
    "name": (tensors(lambda: matrix(f"experts.{'9' * 10**6}.w1")), "characters in its name"),
    "dimensions": (tensors(lambda: {"a": Raw("U8", [1] * 10**6, b"x")}), "dimensions, over"),
    "elements": (tensors(lambda: {"a": Raw("U8", [2**62, 0], b"")}), "elements, over"),
    "expert's number": (tensors(lambda: matrix("experts.999999999.w1")), "limit of 65,536 experts"),
    "stack": (tensors(lambda: stack("experts.down_proj", limits.EXPERTS + 1)), "65,537 experts"),
    "matrices": (
        tensors(lambda: {key: own for n in range(16) for key, own in stack(f"{n}.down_proj", 2**16).items()}),
        "matrices, over",
    ),
    "gguf tensors": (gguf(10**8, 0), "tensors, over"),
    "gguf settings": (gguf(0, 10**8), "settings, over"),
    "gguf strings": (gguf(0, 1, NAME + struct.pack("<IIQ", 9, 8, 10**8)), "strings, over"),
    "gguf string": (gguf(0, 1, struct.pack("<Q", 2**30)), "bytes of header"),
    "gguf dimensions": (gguf(1, 0, NAME + struct.pack("<I", 10**8)), "dimensions, over"),
    "gguf matrices": (gguf(1, 0, NAME + struct.pack("<IQQQIQ", 3, 32, 1, 10**8, 39, 0)), "matrices, over"),
}
WITHIN = {
    "counts": config({"num_hidden_layers": limits.LAYERS, "num_experts": limits.EXPERTS}),
    "depth": config(lambda: '{"a":' * 64 + "1" + "}" * 64),
    "last expert": tensors(lambda: matrix(f"experts.{limits.EXPERTS - 1}.w1")),
    "names that make patterns backtrack": tensors(
        lambda: matrix(".1" * 500) | matrix("." + "1" * 1000) | matrix("_proj" * 200) | matrix("attn." * 200)
    ),
    "gguf numbers": gguf(0, 1, NAME + struct.pack("<IIQ", 9, 0, 10**9)),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    pytest.importorskip("gguf")
    paths = {}
    for case, make in ({case: own[0] for case, own in PAST.items()} | WITHIN).items():
        folder = tmp_path_factory.mktemp("limit")
        (folder / "config.json").write_text("{}")
        write_raw(folder / FILE, matrix("layer"))
        make(folder)
        paths[case] = next(folder.glob("*.gguf"), folder)
    result = folders.python(CAPPED + INSPECT, *paths.values())
    lines = result.stdout.splitlines()
    assert result.returncode == 0, (list(paths)[len(lines) :][:1], result.stderr)
    return {case: (paths[case], *json.loads(line)) for case, line in zip(paths, lines, strict=True)}


@pytest.mark.parametrize("case", PAST)
def test_past_a_limit(case, outcomes):
    path, status, message = outcomes[case]
    assert (status, str(path) in message, PAST[case][1] in message) == (1, True, True), message
    assert len(message) < 5000


@pytest.mark.parametrize("case", WITHIN)
def test_within_the_limits(case, outcomes):
    assert outcomes[case][1:] == (0, "")


@pytest.mark.slow
def test_sizes_that_no_tensor_has(tmp_path):
    """transformers would allocate and initialize each of these models before it names what is missing."""
    pytest.importorskip("transformers")
    cases = [
        ({"vocab_size": 10**9}, (), "config.json needs"),
        ({"vocab_size": 10**9}, ("model.embed_tokens", "lm_head"), "lacks model.embed_tokens.weight"),
        ({"num_experts": limits.EXPERTS, "num_local_experts": limits.EXPERTS}, (), "is missing"),
        (
            {"moe_intermediate_size": 10**8},
            ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"),
            "lacks",
        ),
    ]
    paths = [folders.copy("modelopt_nvfp4_moe", tmp_path / str(number)) for number in range(len(cases))]
    for folder, (settings, deleted, _) in zip(paths, cases, strict=True):
        (folder / "config.json").write_text(json.dumps(folders.config(folder) | settings))
        folders.change(folder, {key: None for key in folders.tensors(folder) if key.startswith(deleted)})
    result = folders.python(CAPPED + LOAD, *paths)
    assert result.returncode == 0, result.stderr
    for folder, (_, _, said), message in zip(paths, cases, result.stdout.splitlines(), strict=True):
        assert (str(folder) in message, said in message) == (True, True), message


def test_we_write_no_more_shards_than_we_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SHARDS", 2)
    result = folders.run("convert", folders.DATA / "ct_nvfp4", tmp_path / "out", "--to", "quark")
    assert result.exit_code == 0
    monkeypatch.setattr("fp4kit.checkpoints.carry_over.shard_bytes", lambda _: 1000)
    result = folders.run("convert", tmp_path / "out", tmp_path / "small", "--to", "quark")
    assert (result.exit_code, "over 2 shards" in result.stderr) == (1, True)
