"""GGUF's blocks and files, against the gguf package."""

import os
import re
import struct
from random import Random

import folders
import mutations
import numpy as np
import pytest
import torch

from fp4kit import layouts

gguf = pytest.importorskip("gguf")
TYPES = {"nvfp4": gguf.GGMLQuantizationType.NVFP4, "mxfp4": gguf.GGMLQuantizationType.MXFP4}


def random(format, *shape, scale_bytes=None):
    low, high = scale_bytes or ((0x30, 0x40) if format == "nvfp4" else (120, 130))
    codes = torch.randint(256, (*shape, 64), dtype=torch.uint8)
    scales = torch.randint(low, high, (*shape, 8 if format == "nvfp4" else 4), dtype=torch.uint8)
    return codes, scales.view(torch.float8_e4m3fn) if format == "nvfp4" else scales


def decoded(blocks, format):
    codes, scales = layouts.from_gguf(blocks, format)
    return folders.decode(codes, scales if format == "nvfp4" else scales.view(torch.uint8))


def test_gguf_reads_our_blocks(format):
    codes, scales = random(format, 3, 200, scale_bytes=(0, 0x7F if format == "nvfp4" else 253))
    blocks = layouts.to_gguf(codes, scales, format)
    wanted = torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), TYPES[format]))
    assert torch.equal(folders.decode(codes, scales), wanted)
    back = layouts.from_gguf(blocks, format)
    assert torch.equal(back[0], codes)
    assert torch.equal(back[1].view(torch.uint8), scales.view(torch.uint8))


def test_we_read_ggufs_blocks(format):
    """A scale of 0xFF is 480 to gguf, which E4M3 cannot hold."""
    blocks = np.random.default_rng(0).integers(0, 255, (300, 72), np.uint8)
    if format == "mxfp4":
        blocks = gguf.quants.quantize(torch.randn(5, 96).numpy(), TYPES[format])
    wanted = torch.from_numpy(gguf.quants.dequantize(blocks, TYPES[format]))
    assert torch.equal(decoded(torch.from_numpy(blocks), format), wanted)


def test_order_of_nibbles():
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 4, dtype=torch.uint8)
    blocks = layouts.to_gguf(codes, torch.ones(4, dtype=torch.uint8), "nvfp4")
    assert blocks[4:7].tolist() == [0x80, 0x91, 0xA2]


@pytest.mark.parametrize(("format", "byte"), [("nvfp4", 0x7F), ("nvfp4", 0xB8), ("mxfp4", 255)])
def test_scales_that_gguf_would_misread(format, byte):
    with pytest.raises(ValueError, match="neither NaN nor negative"):
        layouts.to_gguf(*random(format, 2, scale_bytes=(byte, byte + 1)), format)


def write(file, global_scales=(0.1, 0.2), mxfp4_byte=None, order="LITTLE", alignment=32):
    writer = gguf.GGUFWriter(file, "llama", endianess=gguf.GGUFEndian[order])
    writer.add_custom_alignment(alignment)
    writer.add_token_scores([0.5, 0.25])
    writer.add_token_list(["a", "b"])
    writer.add_tensor("norm.weight", np.ones(128, np.float32))
    for name, format, shape in (
        ("blk.0.q", "mxfp4", (8,)),
        ("blk.0.exps", "nvfp4", (2, 8)),
        ("row", "mxfp4", ()),
    ):
        blocks = layouts.to_gguf(*random(format, *shape), format).numpy()
        if name == "blk.0.q" and mxfp4_byte is not None:
            blocks[0, 0] = mxfp4_byte
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=TYPES[format])
    writer.add_tensor("blk.0.exps.scale", np.array(global_scales, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.mark.parametrize(("order", "alignment"), [("LITTLE", 32), ("LITTLE", 256), ("BIG", 64)])
def test_the_header_is_read_as_gguf_reads_it(order, alignment, tmp_path):
    from fp4kit.checkpoints.files.gguf import read_gguf  # It imports gguf, which is optional.

    file = write(tmp_path / "model.gguf", order=order, alignment=alignment)
    architecture, tensors = read_gguf(file)
    assert architecture == "llama"
    for (name, tensor), wanted in zip(tensors.items(), gguf.GGUFReader(file).tensors, strict=True):
        assert (name, tensor.kind) == (wanted.name, wanted.tensor_type.name.lower())
        assert tensor.shape == tuple(wanted.shape[::-1])
        assert np.array_equal(tensor.data, wanted.data.flatten())


def test_inspect(tmp_path):
    said = folders.succeed("inspect", write(tmp_path / "model.gguf")).stdout
    for line in "llama", r"exps.weight +nvfp4 +2x8x128", r"nvfp4 +2,048 .* 4\.50", r"mxfp4 +1,152 .* 4\.25":
        assert re.search(line, said), said
    assert "0 invalid, 0 suspicious" in said


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"global_scales": (0.1, np.nan)}, "exps.weight[1]: its global scale is nan"),
        ({"global_scales": (1, 1, 1)}, "has 3 global scales"),
        ({"mxfp4_byte": 255}, "q.weight: 1 of its 32 block scales are NaN"),
    ],
)
def test_inspect_finds_bad_scales(options, said, tmp_path):
    result = folders.run("inspect", write(tmp_path / "model.gguf", **options))
    assert (result.exit_code, said in result.stdout) == (1, True)


def test_damaged_files(tmp_path):
    whole = (file := write(tmp_path / "model.gguf")).read_bytes()
    for length in *range(0, 480, 7), len(whole) - 40:
        file.write_bytes(whole[:length])
        result = folders.run("inspect", file)
        assert (result.exit_code, str(file) in result.stderr) == (1, True), length


def test_random_damage(tmp_path):
    """FP4KIT_FUZZ_CASES=5000 runs more cases."""
    whole = (file := write(tmp_path / "model.gguf")).read_bytes()
    for seed in range(int(os.environ.get("FP4KIT_FUZZ_CASES", "200"))):
        file.write_bytes(mutations.damaged(whole, 480, Random(seed)))
        result = folders.run("inspect", file)
        is_named = str(file) in result.stderr or "Invalid: " in result.stdout
        assert (result.exit_code, is_named) in ((0, False), (1, True)), (seed, result.output)


def test_tensors_that_overlap(tmp_path):
    whole = (file := write(tmp_path / "model.gguf")).read_bytes()
    place = whole.index(b"row.weight") + len(b"row.weight") + 4 + 8 + 4
    for offset, said in (0, "overlaps"), (2**64 - 32, "ends early"):
        file.write_bytes(whole[:place] + struct.pack("<Q", offset) + whole[place + 8 :])
        result = folders.run("inspect", file)
        assert (result.exit_code, said in result.stderr) == (1, True), result.output


def test_blocks_of_any_shape(format):
    rng, size = Random(0), gguf.GGML_QUANT_SIZES[TYPES[format]][1]
    for _ in range(300):
        shape = [rng.choice([0, 1, 3, size, size + 1, 2 * size]) for _ in range(rng.randrange(4))]
        blocks = torch.randint(250, shape[::-1], dtype=torch.uint8).permute([*reversed(range(len(shape)))])
        if not shape or shape[-1] % size:
            with pytest.raises(ValueError, match=f"whole {size}-byte blocks"):
                layouts.from_gguf(blocks, format)
        elif blocks.numel():
            wanted = gguf.quants.dequantize(blocks.contiguous().numpy(), TYPES[format])
            assert torch.equal(decoded(blocks, format), torch.from_numpy(wanted))
        else:
            assert layouts.from_gguf(blocks, format)[0].shape[:-1] == blocks.shape[:-1]
