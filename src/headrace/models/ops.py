"""The fused ops that models are written in, and that each back end supplies.

Tensors, weights, KV and the step are opaque here: a model passes them on and never looks inside. Back ends trace a
model's functions once, so those must not branch on values. Quantised formats, adapters and collectives belong to the
ops.
"""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from headrace.models.rope import Rope

Tensor: TypeAlias = Any  # [tokens, width]
Loaded: TypeAlias = Any  # a table entry as the back end holds it
Weights: TypeAlias = dict[str, Loaded]  # of one layer
Share: TypeAlias = Any  # this rank's term of a tensor that is a sum over ranks
KV: TypeAlias = Any  # one layer's share of the page pool
StepInputs: TypeAlias = Any  # the step as the back end holds it
Activation = Literal["silu", "gelu_tanh"]
PoolingMode = Literal["lasttoken", "cls", "mean", "mean_sqrt_len_tokens", "weightedmean", "max"]


@dataclass(frozen=True)
class Attention:
    """The constants of one layer's attention."""

    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int | None  # a token sees this many positions, its own included
    norm_eps: float  # for the query and key norms, where there are any
    score_cap: float | None = None  # scaled scores are squeezed into (-cap, cap) by tanh
    temperature_length: int | None = None  # past it, scores are then multiplied by log(position) / log(this)
    heavy_tokens: int = 0  # how many a sparse token attends to, or 0 if none is sparse in this layer
    first_entry: int = 0  # tokens from this position on do not see those before it


@dataclass(frozen=True)
class Routing:
    """How a token picks its experts: by a softmax over all of them, of which it keeps the largest."""

    experts: int
    chosen: int
    activation: Activation
    renormalise: bool  # whether the kept weights are scaled to sum to 1
    cap: float | None = None  # on the router's logits


class Ops(Protocol):
    def embed(self, step: StepInputs, table: Loaded, scale: float = 1.0) -> Tensor:
        """Start the residual stream from the step's tokens."""

    def norm(self, x: Tensor, scale: Loaded, eps: float) -> Tensor:
        """RMS-normalise the residual stream, ready for a product."""

    def linear(self, h: Tensor, weight: Loaded) -> Tensor:
        """h @ weight.T + bias."""

    def gated_linear(self, h: Tensor, weight: Loaded, activation: Activation) -> Tensor:
        """activation(gate(h)) * up(h), ready for a product."""

    def add_linear(self, x: Tensor, h: Tensor, weight: Loaded) -> Tensor:
        """x + linear(h). `x` is consumed."""

    def add_normed_linear(
        self, x: Tensor, h: Tensor, weight: Loaded, scale: Loaded, eps: float, plus: Share | None = None
    ) -> Tensor:
        """x + norm(linear(h) + plus). `x` and `plus` are consumed."""

    def experts(self, h: Tensor, weights: Weights, step: StepInputs, routing: Routing) -> Share:
        """The weighted sum of each token's experts. Only those are computed."""

    def add_experts(self, x: Tensor, h: Tensor, weights: Weights, step: StepInputs, routing: Routing) -> Tensor:
        """x + experts(h). `x` is consumed."""

    def attention(
        self,
        qkv: Tensor,
        kv: KV,
        step: StepInputs,
        spec: Attention,
        query_scale: Loaded | None = None,
        key_scale: Loaded | None = None,
    ) -> tuple[Tensor, KV]:
        """Normalise each head of q and k if given scales, rotate them, store k and v, and attend. `kv` is consumed."""

    def states(self, x: Tensor, scale: Loaded, eps: float) -> Tensor:
        """`norm`, in float32 and for the host to read."""

    def copy(self, x: Tensor) -> Tensor:
        """The residual stream as it is now, kept from the ops that consume it."""

    def join(self, *parts: Tensor) -> Tensor:
        """Residual streams or `states` side by side, ready for a product."""

    def remember(self, x: Tensor, states: KV, step: StepInputs, is_guess: bool = False) -> KV:
        """Keep each token's row at its slot, or a draft's where the step says. `states` is consumed."""

    def recall(self, states: KV, step: StepInputs) -> Tensor:
        """A residual stream of what was kept for the token before each."""

    def logits(self, h: Tensor, weight: Loaded, cap: float | None = None, scale: float = 1.0) -> Tensor:
        """scale * linear(h) in float32, squeezed into (-cap, cap) by tanh if there is a cap."""
