"""What bounds the time and memory that a file can ask for. docs/checkpoints.md states each of these."""

JSON_BYTES = 128 << 20
JSON_VALUES = 8_000_000
JSON_DEPTH = 64

LAYERS = 4096
EXPERTS = 65_536  # in a layer
LABELS = 1_000_000
FP8_BLOCK_SHAPES = 64

SHARDS = 10_000  # each that is open takes two of a process's 65,530 mappings
HEADER_BYTES = 256 << 20  # of all shards together
TENSORS = 2_000_000
MATRICES = 1_000_000
NAME_LENGTH = 1024
DIMENSIONS = 8
EXTENT = 1 << 40  # of a tensor whose empty dimensions count as 1

GGUF_ENTRIES = 65_536  # of tensors, and of settings
GGUF_STRINGS = 8_000_000
