"""From a folder or a hub id to a folder on disk. What is already in the hub's cache is used without the network."""

import contextlib
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError

from headrace.checkpoint.folder import WEIGHT_INDEX, weight_files
from headrace.errors import InputError

_SETTINGS = ["config.json", "generation_config.json", WEIGHT_INDEX]
_TOKENIZER = [
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template*",
]


def fetch_settings(name: str, with_tokenizer: bool) -> Path:
    """The folder, holding at least the small files that say whether the rest is worth downloading."""
    if with_tokenizer:
        return _fetch(name, _SETTINGS + _TOKENIZER, required=["config.json", "tokenizer_config.json"])
    return _fetch(name, _SETTINGS, required=["config.json"])


def fetch_weights(name: str, folder: Path) -> None:
    """Complete the folder that `fetch_settings` gave."""
    files = [file.name for file in weight_files(folder)]
    # A cached snapshot is named for its commit. Asking for that one keeps weights and config in step.
    _fetch(name, files, required=files, revision=folder.name)


def _fetch(name: str, patterns: list[str], required: list[str], revision: str | None = None) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{name} is a file. Give the folder that holds config.json, or a hub id.")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise InputError(f"There is no folder {name}, and it is not a hub id such as Qwen/Qwen3-0.6B.")

    def snapshot(offline: bool) -> Path:
        download = huggingface_hub.snapshot_download
        return Path(download(name, revision=revision, allow_patterns=patterns, local_files_only=offline))

    try:
        with contextlib.suppress(FileNotFoundError):
            cached = snapshot(offline=True)
            if all((cached / file).exists() for file in required):
                return cached
        return snapshot(offline=False)
    except GatedRepoError:
        raise InputError(f"{name} is gated. Accept its terms on the hub, then set HF_TOKEN.") from None
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a folder and could not be downloaded ({reason}). Check the name, the network and HF_TOKEN."
        ) from None
