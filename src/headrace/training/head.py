"""An EAGLE-3 head as it is trained: on whole chats, and on its own states for several steps, as it will draft."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from headrace.models.config import DecoderConfig

ROPE_THETA = 10000.0


class Head(nn.Module):
    """Its parameters have the names of the published layout."""

    feature_scales: Tensor

    def __init__(self, config: DecoderConfig, features: Tensor, first_head: Tensor) -> None:
        """`features` are a sample of the model's, and `first_head` its rows for the tokens that can be guessed."""
        super().__init__()
        hidden, inner, self._head_size = config.hidden_size, config.intermediate_size, config.head_size
        queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size

        def linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({f"{name}_proj": nn.Linear(*size, bias=False) for name, size in sizes.items()})

        norms = "hidden_norm", "input_layernorm", "post_attention_layernorm"
        self.fc = nn.Linear(features.shape[-1], hidden, bias=False)
        self.midlayer: Any = nn.ModuleDict({name: nn.RMSNorm(hidden, config.rms_norm_eps) for name in norms})
        self.midlayer.self_attn = linears(
            q=(2 * hidden, queries), k=(2 * hidden, keys), v=(2 * hidden, keys), o=(queries, hidden)
        )
        self.midlayer.mlp = linears(gate=(hidden, inner), up=(hidden, inner), down=(inner, hidden))
        self.norm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = nn.Linear(hidden, len(first_head), bias=False)
        # What all tokens' rows have in common moves no probability, and would only cost precision.
        self.lm_head.weight.data = first_head.float().cpu() - first_head.float().cpu().mean(dim=0)
        # Channels differ in size a thousandfold. They are evened out here, and `published` folds that into `fc`.
        sizes = features.float().abs().flatten(0, -2).quantile(0.7, dim=0).cpu()
        self.register_buffer("feature_scales", 1 / sizes.clamp(min=1e-6))

    def published(self) -> dict[str, Tensor]:
        tensors = {name: parameter.detach() for name, parameter in self.named_parameters()}
        return tensors | {"fc.weight": tensors["fc.weight"] * self.feature_scales}

    def unroll(self, features: Tensor, embedded: Tensor, steps: int) -> Iterator[Tensor]:
        """For each step s, [chats, tokens, hidden]: from state i and tokens up to i + 1 + s, what follows those.

        A step sees the first step's keys up to its own index, and the later steps' at that index alone.
        """
        layer, x, length = self.midlayer, self.fc(features * self.feature_scales).float(), features.shape[1]
        is_later = torch.ones((length, length), dtype=torch.bool, device=x.device).triu(1)
        keys, values = [], []
        for step in range(steps):
            h = torch.cat([layer.input_layernorm(embedded.roll(-1 - step, 1).float()), layer.hidden_norm(x)], dim=-1)
            q, k, v = (self._heads(layer.self_attn[f"{name}_proj"](h)) for name in "qkv")
            q, k, group = _rotate(q, step) * self._head_size**-0.5, _rotate(k, step), q.shape[1] // k.shape[1]
            keys.append(k.repeat_interleave(group, 1))
            values.append(v.repeat_interleave(group, 1))
            scores = [(q @ keys[0].mT).masked_fill(is_later, -torch.inf)]
            weights = torch.cat(scores + [(q * key).sum(-1, keepdim=True) for key in keys[1:]], dim=-1).softmax(-1)
            mixed = weights[..., :length] @ values[0]
            for later, value in enumerate(values[1:]):
                mixed = mixed + weights[..., length + later, None] * value
            x = x + layer.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
            h = layer.post_attention_layernorm(x)
            x = x + layer.mlp.down_proj(functional.silu(layer.mlp.gate_proj(h)) * layer.mlp.up_proj(h))
            yield self.norm(x)

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], -1, self._head_size).transpose(1, 2)


def _rotate(x: Tensor, first_position: int) -> Tensor:
    length, half = x.shape[-2], x.shape[-1] // 2
    positions = torch.arange(first_position, first_position + length, device=x.device)
    angles = positions[:, None] * ROPE_THETA ** (-torch.arange(half, device=x.device) / half)
    low, high, cosines, sines = x[..., :half], x[..., half:], angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([low * cosines - high * sines, high * cosines + low * sines], dim=-1)
