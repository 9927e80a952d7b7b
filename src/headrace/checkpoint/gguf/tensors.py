"""A GGUF file's weights, under the names and in the order that transformers has them."""

import logging
import math
import re
from collections import Counter
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.codes import Bytes, Coded
from headrace.checkpoint.gguf.blocks import READERS
from headrace.checkpoint.gguf.header import Header, Tensor
from headrace.checkpoint.tensors import BFLOAT16, FLOAT_TYPES, TensorSource
from headrace.errors import InputError
from headrace.models.base import Model
from headrace.models.coding import Coding
from headrace.models.weights import Stored

log = logging.getLogger(__name__)

_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **dict.fromkeys(("mlp.gate", "block_sparse_moe.gate"), "ffn_gate_inp"),
}
for _part, _short in {"gate": "w1", "up": "w3", "down": "w2"}.items():
    _IN_LAYERS[f"mlp.{_part}_proj"] = f"ffn_{_part}"
    for _name in (f"mlp.experts.{{}}.{_part}_proj", f"block_sparse_moe.experts.{{}}.{_short}"):
        _IN_LAYERS[_name] = f"ffn_{_part}_exps"


class _Place(NamedTuple):
    tensor: Tensor
    first_row: int  # of an expert
    head_dim: int | None  # if the two halves of each head are interleaved
    offset: float  # that the converter added to a norm


class GgufTensors(TensorSource):
    def __init__(self, header: Header, model: Model) -> None:
        self._places: dict[str, _Place] = {}
        architecture = header.keys["general.architecture"]
        for weight in model.table.distinct():
            for stored in weight.stored:
                tensor = _find(header, stored, architecture)
                is_turned = architecture == "llama" and re.search(r"attn_[qk]\.", tensor.name)
                for index, matrix in enumerate(stored.matrices()):
                    head_dim = model.config.head_size if is_turned else None
                    self._places[matrix.name] = _Place(tensor, index * matrix.shape[0], head_dim, weight.offset)
        used = {place.tensor.name: place.tensor for place in self._places.values()}
        if unused := sorted(header.tensors.keys() - used.keys() - {"rope_freqs.weight"}):
            log.warning("The config has no use for %d stored tensors, such as %s.", len(unused), unused[0])
        self.dtype = stored_dtype(header)
        others = [t for t in used.values() if t.kind not in READERS and t.kind.name not in FLOAT_TYPES]
        if others:
            log.warning(
                "No kernel reads %s, so %.2f GB of the file are expanded to floats: %.2f GB at 16 bits.",
                " or ".join(sorted({tensor.kind.name for tensor in others})),
                sum(math.prod(tensor.rows.shape) for tensor in others) / 1e9,
                sum(math.prod(tensor.shape) for tensor in others) * 2 / 1e9,
            )

    def coding(self, matrix: Stored) -> Coding | None:
        kind = self._places[matrix.name].tensor.kind
        return READERS[kind][0] if kind in READERS and matrix.axes[0].name != "routes" else None

    def read_codes(self, matrix: Stored, rows: slice, columns: slice, groups: slice) -> Coded:
        kind = self._places[matrix.name].tensor.kind
        (coding, reader), (weights, size) = READERS[kind], gguf.GGML_QUANT_SIZES[kind]
        first, end = columns.start // weights, math.ceil(columns.stop / weights)
        data = self._rows(matrix, rows, slice(first * size, end * size))
        block = reader(data.reshape(-1, size))

        def trimmed(array: NDArray[Any], wanted: slice, each: int) -> NDArray[Any]:
            return array.reshape(len(data), -1)[:, wanted.start - first * each : wanted.stop - first * each]

        each = weights // coding.group
        zeros = None if block.zeros is None else trimmed(block.zeros, groups, each)
        return Coded(trimmed(block.codes, columns, weights), trimmed(block.scales, groups, each), zeros)

    def read_plain(self, tensor: Stored, index: tuple[slice, ...]) -> NDArray[Any]:
        place = self._places[tensor.name]
        if len(index) == 2:
            return _floats(place.tensor, self._rows(tensor, index[0], slice(None)))[:, index[1]]
        values = _floats(place.tensor, place.tensor.rows.read())[0, _stored_rows(place, index[0])]
        return np.asarray(values, np.float32) - np.float32(place.offset)

    def _rows(self, matrix: Stored, rows: slice, span: slice) -> Bytes:
        place = self._places[matrix.name]
        return np.ascontiguousarray(place.tensor.rows.read((_stored_rows(place, rows), span)))


def stored_dtype(header: Header) -> np.dtype[Any]:
    """That of most weights, or bfloat16 if those are quantised."""
    counts = Counter[str]()
    for tensor in header.tensors.values():
        counts[tensor.kind.name] += math.prod(tensor.shape)
    return FLOAT_TYPES.get(counts.most_common(1)[0][0], BFLOAT16)


def _find(header: Header, stored: Stored, architecture: str) -> Tensor:
    module, _, ending = stored.name.rpartition(".")
    if inner := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", module):
        is_gemmas = architecture == "gemma3" and inner[2] == "post_attention_layernorm"
        name = f"blk.{inner[1]}.{'post_attention_norm' if is_gemmas else _IN_LAYERS[inner[2]]}.{ending}"
    else:
        name = f"{_OUTER[module]}.{ending}"
    if not (tensor := header.tensors.get(name)):
        raise InputError(f"{header.file} has no tensor {name}, which its keys call for.")
    if tensor.shape != stored.shape:
        raise InputError(f"{tensor} has the shape {list(tensor.shape)}, but the keys imply {list(stored.shape)}.")
    return tensor


def _stored_rows(place: _Place, rows: slice) -> Any:
    if not place.head_dim:
        return slice(place.first_row + rows.start, place.first_row + rows.stop)
    head, channel = np.divmod(np.arange(rows.start, rows.stop), place.head_dim)
    half, pair = np.divmod(channel, place.head_dim // 2)
    return head * place.head_dim + 2 * pair + half


def _floats(tensor: Tensor, rows: Bytes) -> NDArray[Any]:
    if tensor.kind.name in FLOAT_TYPES:
        return rows.view(FLOAT_TYPES[tensor.kind.name])
    try:
        return gguf.dequantize(rows, tensor.kind)
    except NotImplementedError:
        raise InputError(f"{tensor} is {tensor.kind.name}, which the gguf package cannot expand.") from None
