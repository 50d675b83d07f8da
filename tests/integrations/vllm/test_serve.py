"""The README's command, with a real model: `vllm serve` answers a chat request."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request

import folders
import pytest
import servers

pytestmark = servers.NEEDS_VLLM

START_SECONDS = 400


@pytest.fixture
def server(tmp_path):
    folders.succeed("quantize", servers.smollm2(), tmp_path / "fp4", "--to=modelopt")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [servers.PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", tmp_path / "fp4"]
    command += ["--quantization", "fp4kit", "--host=127.0.0.1", f"--port={port}", "--enforce-eager"]
    command += ["--max-model-len=128", "--max-num-batched-tokens=128", "--max-num-seqs=2"]
    command += ["--kv-cache-memory-bytes=50000000", "--gpu-memory-utilization=0.05"]
    with (tmp_path / "log").open("w") as log:
        environment = servers.environment(tmp_path / "cache")
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)
    try:
        deadline = time.monotonic() + START_SECONDS
        while "startup complete" not in (output := (tmp_path / "log").read_text()):
            assert process.poll() is None, output
            assert time.monotonic() < deadline, output
            time.sleep(0.5)
        assert "fp4kit readied" in output
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_quantized_smollm2_answers_a_chat_request(server):
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"messages": [question], "temperature": 0, "max_tokens": 12}).encode()
    request = urllib.request.Request(
        f"{server}/v1/chat/completions", body, {"Content-Type": "application/json"}
    )
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request, timeout=120) as response:
        assert "Paris" in json.load(response)["choices"][0]["message"]["content"]
