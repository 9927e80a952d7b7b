"""How a checkpoint turns hidden states into one embedding, from its sentence-transformers files if it has any."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from headrace.checkpoint.folder import read_object
from headrace.errors import InputError
from headrace.models.ops import PoolingMode

FILES = MODULES, PROMPTS, _ = "modules.json", "config_sentence_transformers.json", "*_Pooling/config.json"
_OLDER_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    mode: PoolingMode = "lasttoken"
    normalise: bool = True
    prefix: str = ""  # of every text


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Prompts(msgspec.Struct):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None


def read_pooling(folder: Path, config: dict[str, Any]) -> Pooling:
    if not (file := folder / MODULES).is_file():
        return Pooling(config.get("pooling_mode") or "lasttoken") if folder.is_file() else Pooling()
    try:
        listed = msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=list[_Module])
        paths = {module.type.rpartition(".")[2]: module.path for module in listed}
        if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise InputError(f"{file} lists the module {min(others)}, which is not supported.")
        if "Pooling" not in paths:
            raise InputError(f"{file} lists no Pooling module.")
        prompts = msgspec.convert(read_object(file) if (file := folder / PROMPTS).is_file() else {}, _Prompts)
        prefix = prompts.prompts.get(prompts.default_prompt_name or "", "")
        settings = read_object(file := folder / paths["Pooling"] / "config.json")
        modes = settings.get("pooling_mode") or [mode for key, mode in _OLDER_KEYS.items() if settings.get(key)]
        (mode,) = msgspec.convert([modes] if isinstance(modes, str) else modes or ["mean"], tuple[PoolingMode])
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise InputError(f"{file} cannot be used: {error}.") from None
    if prefix and not settings.get("include_prompt", True):
        raise InputError(f"{file} sets include_prompt to false for a default prompt, which is not supported.")
    return Pooling(mode, "Normalize" in paths, prefix)
