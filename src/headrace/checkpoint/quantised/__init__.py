"""Quantised safetensors, by the method that `quantization_config` names. A new format is a reader and a line here."""

from typing import Any

import msgspec

from headrace.checkpoint.quantised.awq import Awq
from headrace.checkpoint.quantised.compressed import CompressedTensors
from headrace.checkpoint.quantised.fp8 import Fp8
from headrace.checkpoint.quantised.gptq import Gptq
from headrace.checkpoint.quantised.module import Format
from headrace.errors import InputError

__all__ = ["Format", "read_format"]

FORMATS: dict[str, type[Format]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
}


def read_format(config: dict[str, Any]) -> Format | None:
    if not (settings := config.get("quantization_config")):
        return None
    method = str(settings.get("quant_method") if isinstance(settings, dict) else None).lower()
    if method not in FORMATS:
        raise InputError(f"config.json names the quantisation {method}, which is not one of: {', '.join(FORMATS)}.")
    try:
        return msgspec.convert({key: value for key, value in settings.items() if value is not None}, FORMATS[method])
    except msgspec.ValidationError as error:
        raise InputError(f"This kind of {method}, in config.json, is not supported: {error}.") from None
