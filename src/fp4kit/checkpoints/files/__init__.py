"""The files of a checkpoint: safetensors shards, JSON, GGUF and the folder that holds them."""
