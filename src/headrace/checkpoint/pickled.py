"""Weights that torch saved, which is how most EAGLE heads are published."""

import hashlib
import pickle
from pathlib import Path

from headrace.checkpoint.folder import PICKLED, weight_files
from headrace.checkpoint.tensor_files import list_tensors
from headrace.errors import InputError
from headrace.host import cache_folder, write_whole


def as_safetensors(folder: Path) -> Path:
    """A folder with the same weights. Those that torch saved are converted once, into the cache."""
    if weight_files(folder)[0].exists() or not (file := folder / PICKLED).is_file():
        return folder
    facts = file.resolve(), file.stat().st_size, file.stat().st_mtime_ns
    converted = cache_folder() / "drafts" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32] / "model.safetensors"
    try:
        list_tensors(converted)
    except InputError:
        write_whole(converted, _converted(file))
    return converted.parent


def _converted(file: Path) -> bytes:
    try:
        import torch
        from safetensors.torch import save
    except ImportError:
        raise InputError(f'{file} needs PyTorch to be read. Install it with `pip install "torch>=2.11"`.') from None
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
        return bytes(save({name: tensor.clone().contiguous() for name, tensor in tensors.items()}))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError, KeyError):
        raise InputError(f"{file} is damaged, or holds more than tensors. Download it again.") from None
