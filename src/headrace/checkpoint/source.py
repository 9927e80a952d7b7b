"""From a checkpoint and the options to a model whose table says how each weight is held, and a source for them."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from headrace.checkpoint.dummy import DummyTensors
from headrace.checkpoint.pretrained import Safetensors
from headrace.checkpoint.quantised import read_format
from headrace.checkpoint.quantising import RECIPES, Quantising, by_kind
from headrace.checkpoint.tensors import TensorSource, declared_dtype
from headrace.errors import InputError
from headrace.models.base import Model
from headrace.models.coding import Coding, common_coding
from headrace.models.weights import Role, Stored, Weight
from headrace.options import Options

log = logging.getLogger(__name__)

# Other engines' names for kernels, by the format that they read.
_SPELLINGS = {"gptq_marlin": "gptq", "awq_marlin": "awq", "w8a8_int8": "int8", "w8a8_fp8": "fp8"}


def open_source(path: Path, config: dict[str, Any], model: Model, options: Options) -> TensorSource:
    """Also gives the model's table its codings."""
    recipe, quantised_as = recipe_for(path, config, options), read_format(config)
    source: TensorSource
    if path.is_file():
        from headrace.checkpoint.gguf.header import read_header
        from headrace.checkpoint.gguf.tensors import GgufTensors

        source = GgufTensors(read_header(path), model)
    elif options.load_format != "dummy":
        source = Safetensors(path, model, quantised_as)
    else:
        source = DummyTensors(
            declared_dtype(config), by_kind(quantised_as.usual, None) if quantised_as else lambda _: None
        )
    if recipe and any(source.coding(part.matrix(0)) for w in _matrices(model) for part in w.parts):
        raise InputError(f"{path} is quantised already. Leave out --quantization.")
    if options.load_format == "dummy":
        source = DummyTensors(source.dtype, by_kind(*RECIPES[recipe]) if recipe else source.coding)
    elif recipe:
        source = Quantising(source, by_kind(*RECIPES[recipe]))
    encode(model, source)
    return source


def recipe_for(path: Path, config: dict[str, Any], options: Options) -> str | None:
    """What to quantise with on load. The flag may instead name what the checkpoint is, and must then be right."""
    if options.load_format == ("safetensors" if path.is_file() else "gguf"):
        raise InputError(f"{path} is not what --load-format {options.load_format} reads. Leave the flag out.")
    asked, quantised_as = _SPELLINGS.get(options.quantization or "", options.quantization), read_format(config)
    own = [str(quantised_as.usual), config["quantization_config"]["quant_method"]] if quantised_as else []
    if not asked or asked in own or (asked == "gguf" and path.is_file()):
        return None
    if own or asked not in RECIPES:
        fact = f"quantised with {own[1]}" if own else "GGUF" if path.is_file() else "not quantised"
        raise InputError(
            f"--quantization {options.quantization} does not suit a checkpoint that is {fact}. Leave it out"
            + ("." if own else f", or quantise on load with one of: {', '.join(RECIPES)}.")
        )
    return asked


def _matrices(model: Model) -> list[Weight]:
    return [weight for weight in model.table.distinct() if weight.role is not Role.SCALE]


def encode(model: Model, source: TensorSource) -> None:
    codings, expanded = {}, list[Stored]()
    for weight in _matrices(model):
        stored = {source.coding(matrix) for part in weight.parts for matrix in part.matrices()}
        codings[weight] = coding = _joined(weight, stored, source)
        if weight is model.table.outer.get("embedding") and coding and (coding.is_float or coding.is_reordered):
            codings[weight] = None
        if any(stored) and not codings[weight]:
            expanded += weight.parts
    if expanded:
        log.warning(
            "No kernel reads %d matrices as they are quantised, such as %s, so they take %.2f GB at 16 bits.",
            *(len(expanded), expanded[0].name, sum(math.prod(part.shape) for part in expanded) * 2 / 1e9),
        )
    model.table = model.table.map(lambda weight: dataclasses.replace(weight, coding=codings.get(weight)))


def _joined(weight: Weight, stored: set[Coding | None], source: TensorSource) -> Coding | None:
    """Fused parts are one matrix, so they share a coding and an order."""
    coding = common_coding(stored) if weight.parts[0].axes[0].name != "routes" else None
    if coding and coding.is_reordered:
        for first, *others in zip(*(part.matrices() for part in weight.parts), strict=True):
            if not all(np.array_equal(source.order(first), source.order(other)) for other in others):
                return None
    return coding
