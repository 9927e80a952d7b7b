"""Opening a draft model: an EAGLE head, a small model, or a 4-bit copy of the model itself."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.dummy import DummyTensors
from headrace.checkpoint.folder import read_config, weight_files
from headrace.checkpoint.pickled import as_safetensors
from headrace.checkpoint.pretrained import Safetensors
from headrace.checkpoint.quantising import by_kind
from headrace.checkpoint.source import encode, open_source
from headrace.checkpoint.tensor_files import Entry, list_tensors
from headrace.checkpoint.tensors import BFLOAT16, TensorSource
from headrace.errors import InputError
from headrace.models import build_model
from headrace.models.base import Model
from headrace.models.coding import Coding
from headrace.models.eagle import Eagle, Eagle3
from headrace.models.weights import Table
from headrace.options import Options

_COPY_CODING = Coding(4, 32)
_VOCABULARY_SLACK = 0.02  # models of one family pad theirs differently


class Draft(NamedTuple):
    model: Model
    source: TensorSource
    token_ids: NDArray[np.int32]  # of its logits


def open_draft(path: Path, target: Model, dtype: np.dtype[Any], options: Options) -> Draft:
    config, asked, is_dummy = read_config(path), options.speculative_algorithm, options.load_format == "dummy"
    folder = path if is_dummy or path.is_file() else as_safetensors(path)
    files = [] if is_dummy or path.is_file() else weight_files(folder)
    stored = {entry.name.removeprefix("model."): entry for file in files for entry in list_tensors(file)}
    kind = _kind(stored, config) if stored or asked == "AUTO" else asked
    if asked not in ("AUTO", kind):
        raise InputError(f"{path} holds a draft for --speculative-algorithm {kind}, and not {asked}.")
    vocab_size = target.config.vocab_size
    if kind == "STANDALONE":
        model = build_model(config)
        if model.embeds or abs(model.config.vocab_size - vocab_size) > _VOCABULARY_SLACK * vocab_size:
            raise InputError(f"{path} cannot draft for this model, whose vocabulary has {vocab_size} tokens.")
        source = open_source(path, config, model, Options(load_format="dummy" if is_dummy else "auto"))
        return Draft(model, source, np.arange(model.config.vocab_size, dtype=np.int32).clip(max=vocab_size - 1))
    try:
        model = (Eagle3 if kind == "EAGLE3" else Eagle)(
            {k: v for k, v in config.items() if v is not None}, target, stored
        )
    except msgspec.ValidationError as error:
        raise InputError(f"{path / 'config.json'} describes an EAGLE head that is not supported: {error}.") from None
    ids = np.arange(model.config.logit_count)
    if not is_dummy and (len(ids) < vocab_size or "d2t" in stored):
        offsets = stored.get("d2t")
        if not offsets or offsets.shape != ids.shape or offsets.dtype not in ("I64", "I32"):
            raise InputError(f"{path} has no tensor d2t of {len(ids)} integers, to say which tokens its logits are of.")
        ids += offsets.read()
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise InputError(f"The d2t of {path} names tokens that the model does not have.")
    return Draft(model, DummyTensors(dtype) if is_dummy else Safetensors(folder, model), ids.astype(np.int32))


def four_bit_copy(target: Model) -> Draft:
    """Its back end makes it from the loaded model, whose KV it reads: it has no files, no prompt and no pool."""
    model, codings = copy.copy(target), DummyTensors(BFLOAT16, by_kind(_COPY_CODING, _COPY_CODING))
    outer = dict(target.table.outer)
    model.borrowed, model.shares_kv = {"embedding": outer.pop("embedding")}, True
    model.table = Table(outer, target.table.layers)
    encode(model, codings)
    return Draft(model, codings, np.arange(target.config.vocab_size, dtype=np.int32))


def _kind(stored: dict[str, Entry], config: dict[str, Any]) -> str:
    """The authors' configs name a plain Llama, so only the tensors tell."""
    if "draft_vocab_size" in config or any("hidden_norm" in name for name in stored):
        return "EAGLE3"
    is_eagle = "fc.weight" in stored if stored else config.get("num_hidden_layers") == 1
    return "EAGLE" if is_eagle else "STANDALONE"
