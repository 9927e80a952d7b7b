"""Reading a LoRA adapter as PEFT saves it. A setting that is not known to be harmless, or honoured, is refused."""

import hashlib
import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from headrace.checkpoint.folder import read_object
from headrace.checkpoint.tensor_files import Entry, list_tensors
from headrace.checkpoint.tensors import FLOAT_TYPES
from headrace.errors import InputError
from headrace.models.adapters import Adapter, AdapterRoom, Factors
from headrace.models.base import Model
from headrace.models.weights import Stored

FILES = CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# These describe the training, or which tensors there are.
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
}
# Other ways to start, such as PiSSA, also change the base weights.
_PLAIN: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")

Rank = Annotated[int, msgspec.Meta(gt=0)]


class _Settings(msgspec.Struct):
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank, alpha = (
            next((value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)), usual)
            for patterns, usual in ((self.rank_pattern, self.r), (self.alpha_pattern, self.lora_alpha))
        )
        return int(rank), alpha / (math.sqrt(rank) if self.use_rslora else rank)


def largest_rank(folder: Path) -> int:
    settings = _read_settings(folder)
    return max([settings.r, *settings.rank_pattern.values()])


def read_adapter(folder: Path, model: Model, room: AdapterRoom, dtype: np.dtype[Any], pinned: bool) -> Adapter:
    settings, pairs = _read_settings(folder), dict[str, dict[str, Entry]]()
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{folder} has no {WEIGHTS}. Save the adapter with safe_serialization=True.")
    for entry in list_tensors(folder / WEIGHTS):
        if not (name := _FACTOR.fullmatch(entry.name)) or entry.dtype not in FLOAT_TYPES:
            raise InputError(f"{entry} is not a LoRA factor of a projection. Merge the adapter into its model.")
        pairs.setdefault(name[1], {})[name[2]] = entry
    matrices = {part.name: part for weight in model.table.distinct() for part in weight.parts}
    factors, digest = {}, hashlib.sha256()
    for module, pair in sorted(pairs.items()):
        known, entry = model.table_name(f"{module}.weight"), next(iter(pair.values()))
        if known is None and "lm_head" not in module:  # a part of the checkpoint that is not served
            continue
        if known not in matrices or not AdapterRoom(slots=1).takes(matrices[known]):
            raise InputError(f"{entry} adapts no projection of this model's attention or dense MLP.")
        if not room.takes(matrices[known]):
            raise InputError(f"{entry} adapts a module that --lora-target-modules leaves out.")
        factors[known] = own = _read_factors(pair, matrices[known], *settings.rank_and_scale(module), dtype)
        if own.rank > room.rank:
            raise InputError(f"{entry} has rank {own.rank}. Start the engine with --max-lora-rank {own.rank} or more.")
        for data in (f"{known} {own.rank}".encode(), own.down, own.up):
            digest.update(data)
    if not factors:
        raise InputError(f"{folder / WEIGHTS} has no tensor for this model.")
    return Adapter(digest.hexdigest(), factors, pinned)


def _read_settings(folder: Path) -> _Settings:
    config = {name: value for name, value in read_object(folder / CONFIG).items() if value is not None}
    for name, value in config.items():
        if value and name not in (*_HARMLESS, *_Settings.__struct_fields__) and value not in _PLAIN.get(name, []):
            raise InputError(
                f"{folder / CONFIG} sets {name} to {value!r:.60}, which is not supported. Merge it into the model."
            )
    try:
        (settings := msgspec.convert(config, _Settings)).rank_and_scale("")
    except (msgspec.ValidationError, re.error) as error:
        raise InputError(f"{folder / CONFIG} cannot be used: {error}.") from None
    return settings


def _read_factors(pair: dict[str, Entry], matrix: Stored, rank: int, scale: float, dtype: np.dtype[Any]) -> Factors:
    if len(pair) < 2:
        raise InputError(f"{next(iter(pair.values()))} lacks its other factor.")
    (outputs, inputs), halves = matrix.shape, []
    for entry, shape, factor in ((pair["A"], (rank, inputs), 1), (pair["B"], (outputs, rank), scale)):
        if entry.shape != shape:
            raise InputError(f"{entry} is {list(entry.shape)}, but this model and {CONFIG} imply {list(shape)}.")
        with np.errstate(over="ignore"):
            values = (entry.read().astype(np.float32) * np.float32(factor)).astype(dtype)
        if not np.isfinite(values).all():  # it would spoil the other adapters' requests too
            raise InputError(f"{entry} has values that are not numbers in {dtype}.")
        halves.append(values.tobytes())
    return Factors(rank, *halves)
