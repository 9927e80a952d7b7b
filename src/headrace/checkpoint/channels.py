"""Double Sparsity's channel files: for each layer and head, the channels in order of importance."""

import json
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.folder import read_object
from headrace.errors import InputError
from headrace.models.base import Model
from headrace.models.config import DecoderConfig
from headrace.models.sparsity import make_sparse
from headrace.options import Options

_KEY = "model.layers.{}.self_attn.{}_proj"


def apply_sparsity(model: Model, options: Options) -> None:
    """As the flags ask, which must then make sense together."""
    if not options.enable_double_sparsity:
        if given := [
            name for name, value in vars(options).items() if name[:3] == "ds_" and value != getattr(Options, name)
        ]:
            raise InputError(f"--{given[0].replace('_', '-')} needs --enable-double-sparsity.")
        return
    if model.embeds:
        raise InputError("Prompts are always dense, so a model that embeds has no use for --enable-double-sparsity.")
    if not (path := options.ds_channel_config_path):
        raise InputError("--enable-double-sparsity needs --ds-channel-config-path. Make one with `headrace calibrate`.")
    channels = read_channels(Path(path), model.config, options.ds_heavy_channel_type, options.ds_heavy_channel_num)
    make_sparse(model, channels, options.ds_heavy_token_num)


def read_channels(path: Path, config: DecoderConfig, kind: str, count: int) -> NDArray[np.int32]:
    """[layers, kv heads, count]. Where a file ranks each query head, a group's ranks are added up."""
    if count > config.head_size:
        raise InputError(f"--ds-heavy-channel-num {count} is more than a head's {config.head_size} channels.")
    stored, layers = read_object(path), config.num_hidden_layers
    if _KEY.format(layers, kind) in stored:
        raise InputError(f"{path} is for a model with more than {layers} layers.")
    chosen = []
    for key in (_KEY.format(layer, kind) for layer in range(layers)):
        if key not in stored:
            raise InputError(f"{path} has no {key}. Make a file for this model with `headrace calibrate`.")
        totals = _ranks(stored[key], config, count, f"{key} in {path}").reshape(config.kv_heads, -1, config.head_size)
        chosen.append(np.sort(totals.sum(axis=1).argsort(kind="stable")[:, :count]))
    return np.array(chosen, np.int32)


def channel_file(importances: dict[str, NDArray[np.float32]]) -> bytes:
    """From [layers, heads, head_dim] of each kind."""
    orders = {kind: (-values).argsort(kind="stable").tolist() for kind, values in importances.items()}
    return json.dumps({_KEY.format(i, kind): own for kind in orders for i, own in enumerate(orders[kind])}).encode()


def _ranks(stored: object, config: DecoderConfig, count: int, name: str) -> NDArray[np.intp]:
    try:
        heads = msgspec.convert(stored, list[list[int]])
    except msgspec.ValidationError as error:
        raise InputError(f"{name} is not a list of channels for each head: {error}.") from None
    if len(heads) not in (config.num_attention_heads, config.kv_heads):
        raise InputError(f"{name} has {len(heads)} heads, and the model has {config.num_attention_heads}.")
    ranks = np.full((len(heads), config.head_size), config.head_size)
    for own, order in zip(ranks, heads, strict=True):
        if not count <= len(order) == len(set(order) & set(range(config.head_size))):
            raise InputError(
                f"{name} must list at least {count} different channels below {config.head_size} for each head."
            )
        own[order] = np.arange(len(order))
    return ranks
