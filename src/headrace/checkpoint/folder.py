"""A checkpoint's settings: the JSON files of its folder, or the keys of a GGUF file that stands in its place."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from headrace.errors import InputError

WEIGHT_INDEX = "model.safetensors.index.json"
OLDER_GPTQ_CONFIG = "quantize_config.json"
PICKLED = "pytorch_model.bin"  # read only of EAGLE heads, most of which have nothing else
GROK_TOKENIZER = "tokenizer.tok.json"
RANK_FILES = "pytorch_model-*-TP-*.safetensors"  # Grok-2's, which have no index
_FileName = Annotated[str, msgspec.Meta(pattern=r"^\w[^/]*$")]  # so that an index cannot point outside its folder


class GenerationConfig(msgspec.Struct):
    """What the checkpoint says about sampling from it."""

    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] | None = None


def parse_object(text: str | bytes, source: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{source} must hold a JSON object.")
    return value


def read_object(path: Path) -> dict[str, Any]:
    try:
        return parse_object(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from None


def read_config(folder: Path, overrides: str = "{}") -> dict[str, Any]:
    changes = parse_object(overrides, "--json-model-override-args")
    if folder.is_file():
        from headrace.checkpoint.gguf.config import config_of
        from headrace.checkpoint.gguf.header import read_header

        return config_of(read_header(folder)) | changes
    if not (path := folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. Give what save_pretrained wrote, or a GGUF as in REPO:Q4_K_M.")
    config = read_object(path)
    if not config.get("quantization_config") and (older := folder / OLDER_GPTQ_CONFIG).is_file():
        config["quantization_config"] = {"quant_method": "gptq"} | read_object(older)
    return config | changes


def read_generation_config(folder: Path) -> GenerationConfig:
    path = folder / "generation_config.json"
    try:
        return msgspec.convert(read_object(path) if path.is_file() else {}, GenerationConfig)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} cannot be used: {error}.") from None


def declared_eos_ids(config: dict[str, Any], generation: GenerationConfig) -> set[int]:
    """Every id that ends a reply. The end of a turn is often named in one file only."""
    declared = (
        config.get("eos_token_id"),
        (config.get("text_config") or {}).get("eos_token_id"),
        generation.eos_token_id,
    )
    ids = (token for entry in declared for token in (entry if isinstance(entry, list) else [entry]))
    return {token for token in ids if isinstance(token, int)}


def weight_files(folder: Path) -> list[Path]:
    index = folder / WEIGHT_INDEX
    if not index.is_file():
        return sorted(folder.glob(RANK_FILES)) or [folder / "model.safetensors"]
    try:
        names = msgspec.convert(read_object(index).get("weight_map"), dict[str, _FileName])
    except msgspec.ValidationError as error:
        raise InputError(f"The weight_map of {index} cannot be used: {error}.") from None
    return [folder / name for name in sorted(set(names.values()))]


def saving_rank(file: Path) -> int:
    """Of a file that holds one rank's pieces of its tensors, and otherwise -1."""
    rank = re.search(r"-TP-(\d+)\.safetensors$", file.name)
    return int(rank[1]) if rank else -1
