"""Limits on the time and memory that a file can demand. docs/checkpoints.md states each of them."""

JSON_BYTES = 128 << 20
JSON_VALUES = 8_000_000
JSON_DEPTH = 64

LAYERS = 4096
EXPERTS = 65_536  # This is the limit for one layer.
LABELS = 1_000_000
FP8_BLOCK_SHAPES = 64

SHARDS = 10_000  # Each open shard takes two of a process's 65,530 mappings.
HEADER_BYTES = 256 << 20  # This is the limit for all shards together.
TENSORS = 2_000_000
MATRICES = 1_000_000
NAME_LENGTH = 1024
DIMENSIONS = 8
EXTENT = 1 << 40  # This limits a tensor's elements, with an empty dimension counted as 1.

GGUF_ENTRIES = 65_536  # This limits the tensors, and separately the settings.
GGUF_STRINGS = 8_000_000
