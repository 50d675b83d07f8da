"""Runs the real vLLM in the Python that FP4KIT_VLLM_PYTHON names, where fp4kit must be installed too."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

PYTHON = os.environ.get("FP4KIT_VLLM_PYTHON")
NEEDS_VLLM = pytest.mark.skipif(not PYTHON, reason="needs vLLM's environment; run `./run vllm-test`")
ON_GPU = torch.cuda.is_available()
_SCRIPTS = Path(__file__).parents[1] / "integrations" / "vllm"


def smollm2():
    """Returns the model's folder. `./run vllm-test` calls this first, while it still has a network."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)


def environment(cache):
    """vLLM reports nothing, downloads nothing, and talks to its own processes over loopback."""
    variables = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": str(cache),
        "OMP_NUM_THREADS": "1",
    }
    variables |= {"TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
    if not ON_GPU:
        path = filter(None, (str(_SCRIPTS / "cpu_platform"), os.environ.get("PYTHONPATH")))
        variables |= {
            "PYTHONPATH": os.pathsep.join(path),
            "CUDA_VISIBLE_DEVICES": "",
            "TRITON_INTERPRET": "1",
        }
        variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return os.environ | variables


def run_engines(jobs, folder):
    """Takes a job for each name, as engines.py defines it, and returns a result for each."""
    files = {name: folder / name.replace(" ", "-") for name in jobs}
    listed = [job | {"result": str(files[name])} for name, job in jobs.items()]
    (folder / "jobs.json").write_text(json.dumps(listed, default=str))
    command = [PYTHON, _SCRIPTS / "engines.py", folder / "jobs.json"]
    finished = subprocess.run(command, env=environment(folder / "cache"), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    results = {}
    for name, file in files.items():
        results[name] = json.loads(file.read_text()) if file.exists() else {"error": "the engine died"}
        results[name]["log"] = Path(f"{file}.0.log").read_text()[-6000:]
    return results
