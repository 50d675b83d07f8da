"""What vLLM finds under the name "fp4kit"."""

from typing import Any

import vllm
from packaging.version import Version
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "fp4kit"
# vLLM changes its layers with most releases, and a mismatch could give wrong numbers and no error.
_OLDEST, _NEWEST = (0, 26), (0, 36)


class Entry(QuantizationConfig):
    """vLLM only calls this class's methods. `from_config` returns one of the configs of configs.py."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, *_: Any, **__: Any
    ) -> str | None:
        """vLLM asks this of every registered method, whenever a checkpoint is quantized."""
        return NAME if user_quant == NAME else None

    @staticmethod
    def get_config_filenames() -> list[str]:
        """vLLM asks for other files only if it has found no quantization config."""
        raise ValueError(
            f"--quantization {NAME} needs an FP4 checkpoint, and this one has no quantization_config. "
            "`fp4kit quantize MODEL FOLDER` makes one."
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        if not _OLDEST <= Version(vllm.__version__).release[:2] <= _NEWEST:
            oldest, newest = (f"{major}.{minor}" for major, minor in (_OLDEST, _NEWEST))
            raise RuntimeError(f"fp4kit supports vLLM {oldest} to {newest}, and this is {vllm.__version__}")
        from . import configs

        return configs.of(config)
