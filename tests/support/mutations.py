"""Random changes to a checkpoint's folder. Each takes the folder and a `Random`, and says what it did."""

import json
import math
import re
from typing import NamedTuple

from folders import INDEX

# Every dtype of safetensors.
BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "BF16": 16, "C64": 64}
BITS |= dict.fromkeys(("BOOL", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8)
BITS |= {f"{kind}{bits}": bits for kind in "IUF" for bits in (8, 16, 32, 64) if (kind, bits) != ("F", 8)}
_SCALARS = None, True, False, 0, -1, 1, 3, 4096, 10**9, 10**30, 0.5, math.nan, math.inf
_TEXTS = "", "x", "fp8", "mxfp4", "quark", "gpt_oss", "llama4", "NVFP4", "\ud800", "\0", "[/b]", "a" * 5000
_VALUES = *_SCALARS, *_TEXTS, [], {}, [[]], [None], [1, 10**30], [True, True], {"type": []}, {"dtype": {}}
_FILES = (f"{own}.safetensors" for own in ("", "a" * 300, "\ud800", "a/b", "config.json/a", "./model"))
_VALUES = *_VALUES, *_FILES
_NUMBERS = "0", "1", "7", "00", "01", "999999", "999999999", "9" * 5000, "-1", "\u0661", "\u00b2"
_PROJECTIONS = "gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3", "q_proj"
_ENDINGS = [
    *(
        f".{own}"
        for own in ("weight", "bias", "input_scale", "input_scale_2", "_weight_qdata", "k_scale", "")
    ),
    *(f".weight_{own}" for own in ("packed", "scale", "scale_2", "scale_inv", "shape", "zero_point")),
    *("", "_blocks", "_scales", "_bias", "_weight_scale", "_weight_scale_2", "_input_scale"),
]


class Raw(NamedTuple):
    dtype: str
    shape: list[int]
    data: bytes


def read_header(file):
    whole = file.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    return json.loads(whole[8:end]), whole[end:]


def write_header(file, header, data=b""):
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


def read_raw(file):
    header, data = read_header(file)
    metadata = header.pop("__metadata__", None) or {}
    tensors = {
        key: Raw(own["dtype"], own["shape"], data[slice(*own["data_offsets"])]) for key, own in header.items()
    }
    return tensors, metadata


def write_raw(file, tensors, metadata=None):
    """Unlike safetensors' own writer, it takes any dtype and shape, and aligns nothing."""
    header, start = {"__metadata__": metadata or {"format": "pt"}}, 0
    for key, (dtype, shape, data) in tensors.items():
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start := start + len(data)]}
    write_header(file, header, b"".join(own.data for own in tensors.values()))


def _shard(folder, rng):
    return rng.choice(sorted(folder.glob("*.safetensors")))


def _of_tensors(edit):
    """The file and the index stay valid."""

    def mutate(folder, rng):
        tensors, metadata = read_raw(file := _shard(folder, rng))
        key = rng.choice(sorted(tensors))
        said = edit(tensors, key, rng)
        write_raw(file, tensors, metadata)
        if (folder / INDEX).exists():
            listed = json.loads((folder / INDEX).read_text())["weight_map"]
            others = {own: name for own, name in listed.items() if name != file.name}
            (folder / INDEX).write_text(
                json.dumps({"weight_map": others | dict.fromkeys(tensors, file.name)})
            )
        return f"{edit.__name__} {key}: {said}"

    return mutate


def _split(key):
    """Its module, and the rest."""
    return re.fullmatch(r"(.*_proj|.*(?=\.))(.*)", key, re.DOTALL).groups() if "." in key else (key, "")


def _family(tensors, key):
    return [own for own in sorted(tensors) if _split(own)[0] == _split(key)[0]]


def _other_module(module, rng):
    parts = module.split(".")
    place = rng.randrange(len(parts))
    numbers = [place for place, part in enumerate(parts) if part.isdigit()] or [place]
    match rng.randrange(6):
        case 0 | 1:
            parts[rng.choice(numbers)] = rng.choice(_NUMBERS)
        case 2 | 3:
            parts[-1] = rng.choice(_PROJECTIONS)
        case 4:
            parts.insert(rng.choice([place, -1]), rng.choice(["0", "00", "", "\n", "(", "*"]))
        case _:
            del parts[: place + 1]
    return ".".join(parts)


def _resized(tensor, dtype, shape):
    size = math.prod(shape) * BITS[dtype] // 8
    if dtype == "BOOL":  # whose other bytes torch reads as this one
        return Raw(dtype, shape, b"\1" * size)
    return Raw(dtype, shape, (tensor.data * (size // max(len(tensor.data), 1) + 1))[:size].ljust(size, b"8"))


def _other_shape(shape, way):
    return [
        [1, *shape],
        [2, *shape],
        [*shape, 1],
        shape[1:],
        shape[::-1],
        [math.prod(shape)],
        [1, *shape[1:]],
        [0, *shape[1:]],
        [*shape[:-1], 0],
        [2**62, 0],
        [2**63, 0],
        [0, 2**40, 2**20],
        [*shape[:-2], 3, *shape[-1:]],
        [*[1] * 70, *shape],
    ][way % 14]


@_of_tensors
def delete(tensors, key, rng):
    keys = rng.choice([[key], _family(tensors, key)])
    return [own for own in keys if tensors.pop(own)]


@_of_tensors
def retype(tensors, key, rng):
    old, dtype = tensors[key], rng.choice(sorted(BITS))
    same_bytes = [*old.shape[:-1], *(size * BITS[old.dtype] // BITS[dtype] for size in old.shape[-1:])]
    tensors[key] = _resized(old, dtype, rng.choice([old.shape, same_bytes]))
    return tensors[key][:2]


@_of_tensors
def reshape(tensors, key, rng):
    keys, way = rng.choice([[key], _family(tensors, key)]), rng.randrange(1000)
    for own in keys:
        if own == key or len(tensors[own].shape) > 1:
            tensors[own] = _resized(tensors[own], tensors[own].dtype, _other_shape(tensors[own].shape, way))
    return [tensors[own].shape for own in keys]


@_of_tensors
def rename(tensors, key, rng):
    """Or copies. It replaces nothing, which would only give another valid model."""
    module, keeps = _other_module(_split(key)[0], rng), rng.random() < 0.5
    names = {own: module + _split(own)[1] for own in _family(tensors, key)}
    if tensors.keys().isdisjoint(names.values()):
        tensors |= {new: tensors[old] if keeps else tensors.pop(old) for old, new in names.items()}
    return module[:200], keeps


@_of_tensors
def add(tensors, key, rng):
    name, old = _split(key)[0] + rng.choice(_ENDINGS), tensors[key]
    dtype, shape = rng.choice([old.dtype, *sorted(BITS)]), rng.choice([old.shape, [], [1], [2], [4], [0]])
    tensors.setdefault(name, _resized(old, dtype, shape))
    return name, dtype, shape


@_of_tensors
def overwrite(tensors, key, rng):
    dtype, shape, data = tensors[key]
    byte, start = rng.choice([0, 1, 0x7F, 0x80, 0xFF]), rng.choice([0, rng.randrange(len(data) + 1)])
    tensors[key] = Raw(dtype, shape, data[:start] + bytes([byte]) * (len(data) - start))
    return byte, start


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def _change_json(document, rng):
    places = list(_places(document))
    node, key = rng.choice(rng.choice([places, [own for own in places if own[0] is document]]) or [({}, "")])
    if rng.random() < 0.15 and node:
        del node[key]
        return f"{key} is deleted"
    node[key] = json.loads(json.dumps(rng.choice(_VALUES)))
    return f"{key} = {node[key]!r:.80}"


def setting(folder, rng):
    file = rng.choice([folder / "config.json", *sorted(folder.glob("*.json"))])
    said = _change_json(document := json.loads(file.read_text()), rng)
    file.write_text(json.dumps(document))
    return f"{file.name}: {said}"


def header(folder, rng):
    own, data = read_header(file := _shard(folder, rng))
    metadata = own.get("__metadata__", {})
    if described := [key for key, text in sorted(metadata.items()) if text.startswith("{")]:
        said = _change_json(document := json.loads(metadata[key := rng.choice(described)]), rng)
        metadata[key] = json.dumps(document)
    else:
        said = _change_json(own, rng)
    write_header(file, own, data)
    return f"the header of {file.name}: {said}"


def damaged(whole, end, rng):
    """Changes bytes before `end`, or the length."""
    place = rng.randrange(end)
    new = rng.choice(
        [b"\0", b"\1", b"\xff", b"\xff" * 8, b"9", b"0", b'"', bytes([whole[place] ^ 1 << rng.randrange(8)])]
    )
    replaced = whole[:place] + new + whole[place + len(new) :]
    return rng.choice([*[replaced] * 6, whole[:place], whole[:place] + new + whole[place:], whole + new])


def damage(folder, rng):
    whole = (file := rng.choice(sorted((*folder.glob("*.json"), _shard(folder, rng))))).read_bytes()
    end = len(whole) if file.suffix == ".json" else 8 + int.from_bytes(whole[:8], "little")
    file.write_bytes(damaged(whole, end, rng))
    return f"bytes of {file.name}"


def replace_file(folder, rng):
    file = rng.choice(sorted((*folder.glob("*.json"), *folder.glob("*.safetensors"))))
    ways = {
        "nothing": lambda: None,
        "an empty file": file.touch,
        "a folder": file.mkdir,
        "a broken link": lambda: file.symlink_to("absent"),
        "a link to itself": lambda: file.symlink_to(file.name),
        "a pointer of Git LFS": lambda: file.write_text("version https://git-lfs.github.com/spec/v1\n"),
    }
    file.unlink()
    ways[way := rng.choice(sorted(ways))]()
    return f"{file.name} is {way}"


def resave(folder, rng):
    """Writes every file again as another program might, which must change nothing for a reader."""
    for file in sorted(folder.glob("*.safetensors")):
        tensors, metadata = read_raw(file)
        write_raw(file, dict(rng.sample(sorted(tensors.items()), len(tensors))), metadata)
    for file in sorted(folder.glob("*.json")):
        text = json.dumps(json.loads(file.read_text()), indent=rng.choice([None, 1, "\t"]), sort_keys=True)
        file.write_text(text, newline=rng.choice(["\n", "\r\n"]))
    return "every file is saved again"


OF_TENSORS = delete, retype, reshape, rename, rename, add, add, overwrite
OF_FILES = setting, setting, setting, header, damage, replace_file
