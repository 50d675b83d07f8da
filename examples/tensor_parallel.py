"""Generate with an FP4 model that is sharded across processes. Each reads only its part of the weights.

    torchrun --nproc-per-node 2 examples/tensor_parallel.py smollm2-nvfp4 "What is the capital of France?"

With a GPU for each process it uses NCCL, which we have not tested. Otherwise it uses gloo on the CPU.
It needs the `models` extra: in a clone, run `pip install ".[models]"`.
"""

import os
from typing import Annotated

import torch
import typer
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoTokenizer

import fp4kit


def main(
    checkpoint: Annotated[str, typer.Argument(help="An FP4 checkpoint's folder, or its name on the Hub.")],
    prompt: str,
    max_new_tokens: int = 32,
) -> None:
    if "WORLD_SIZE" not in os.environ:
        raise typer.BadParameter("start this with torchrun, such as: torchrun --nproc-per-node 2 ...")
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if on_gpus else "gloo")
    mesh = init_device_mesh("cuda" if on_gpus else "cpu", (torch.distributed.get_world_size(),))

    model = fp4kit.parallel.load_model(checkpoint, mesh)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokens = tokenizer(prompt, return_tensors="pt").to(model.device)
    # Every rank must choose the same tokens. To sample, give them all one seed.
    result = model.generate(**tokens, max_new_tokens=max_new_tokens, do_sample=False)
    if mesh.get_rank() == 0:
        print(tokenizer.decode(result[0], skip_special_tokens=True))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
