"""Random EAGLE heads in the published layouts, and what they compute, written out plainly in the papers' alignment."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from headrace.drafts.opening import open_drafter
from headrace.engine.messages import Sampling, Submit
from tests.support.checkpoints import SIZES, VOCAB, load_reference, save_model
from tests.support.cores import Driver, real_driver
from tests.support.families import PROMPT

HEADS, KV_HEADS, HEAD_SIZE, INNER, DRAFT_VOCAB = 4, 2, 24, 80, 300
FEW_TOKENS = dict.fromkeys((11, 12, 13), 30.0)  # so that lookups are often right, and not always first time


def save_target(folder, dtype=torch.float32, layers=6):
    return save_model(folder, dtype=dtype, num_hidden_layers=layers)


def save_eagle(folder, version, pickled=False, **config):
    generator, width = torch.Generator().manual_seed(version), SIZES["hidden_size"]
    layer, inputs = ("midlayer", 2 * width) if version == 3 else ("layers.0", width)
    shapes = {
        "fc.weight": (width, (3 if version == 3 else 2) * width),
        f"{layer}.self_attn.q_proj.weight": (HEADS * HEAD_SIZE, inputs),
        f"{layer}.self_attn.k_proj.weight": (KV_HEADS * HEAD_SIZE, inputs),
        f"{layer}.self_attn.v_proj.weight": (KV_HEADS * HEAD_SIZE, inputs),
        f"{layer}.self_attn.o_proj.weight": (width, HEADS * HEAD_SIZE),
        f"{layer}.mlp.gate_proj.weight": (INNER, width),
        f"{layer}.mlp.up_proj.weight": (INNER, width),
        f"{layer}.mlp.down_proj.weight": (width, INNER),
        f"{layer}.post_attention_layernorm.weight": (width,),
    }
    if version == 3:
        shapes |= {f"{name}.weight": (width,) for name in ("midlayer.hidden_norm", "midlayer.input_layernorm", "norm")}
        shapes["lm_head.weight"], config["draft_vocab_size"] = (DRAFT_VOCAB, width), DRAFT_VOCAB
    else:
        shapes["fc.bias"] = (width,)
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    tensors = {name: t * t.shape[1] ** -0.5 if t.dim() > 1 else 1 + t / 3 for name, t in tensors.items()}
    if version == 3:
        kept = torch.randperm(VOCAB, generator=generator)[:DRAFT_VOCAB].sort().values
        tensors |= {"d2t": kept - torch.arange(DRAFT_VOCAB), "t2d": torch.isin(torch.arange(VOCAB), kept)}
    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "intermediate_size": INNER}
    sizes |= {"hidden_size": width, "vocab_size": VOCAB, "num_hidden_layers": 1, "max_position_embeddings": 16}
    folder.mkdir()
    config = {"architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5} | sizes | config
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(tensors, folder / "pytorch_model.bin") if pickled else save_file(tensors, folder / "model.safetensors")
    return folder


class PlainEagle:
    def __init__(self, folder, target):
        self.config, self.target = json.loads((folder / "config.json").read_text()), load_reference(target)
        pickled = folder / "pytorch_model.bin"
        tensors = torch.load(pickled) if pickled.exists() else load_file(folder / "model.safetensors")
        self.w = {name.removeprefix("midlayer.").removeprefix("layers.0."): t for name, t in tensors.items()}
        self.is_third = "hidden_norm.weight" in self.w

    @torch.no_grad()
    def features(self, known):
        states = self.target(torch.tensor([known[:-1]]), output_hidden_states=True).hidden_states
        if not self.is_third:
            return states[-1][0]
        depth, named = len(states) - 1, self.config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids")
        layers = [layer + 1 for layer in named] if named else [2, depth // 2, depth - 3]
        return self._linear("fc", torch.cat([states[layer][0] for layer in layers], dim=-1))

    @torch.no_grad()
    def logprobs(self, features, known, guesses):
        """Over the model's vocabulary, after the known tokens and then a path of guesses."""
        for depth in range(len(guesses) + 1):
            h = self._layer(features, known[1:] + guesses[:depth])[-1]
            features = torch.cat([features, h[None]])
        if not self.is_third:
            return self.target.lm_head(h).log_softmax(-1).numpy()
        own = self._linear("lm_head", self._norm("norm", h)).log_softmax(-1)
        everything = torch.full((self.config["vocab_size"],), -torch.inf)
        return everything.index_copy(0, torch.arange(len(own)) + self.w["d2t"], own).numpy()

    def _layer(self, features, tokens):
        embedded = self.target.get_input_embeddings()(torch.tensor(tokens))
        if self.is_third:
            h, x = (
                features,
                torch.cat([self._norm("input_layernorm", embedded), self._norm("hidden_norm", features)], 1),
            )
        else:
            h = x = self._linear("fc", torch.cat([embedded, features], 1))
        size = self.config.get("head_dim", HEAD_SIZE)
        q, k, v = (self._linear(f"self_attn.{n}_proj", x).view(len(x), -1, size).transpose(0, 1) for n in "qkv")
        turns = torch.polar(torch.ones(()), torch.arange(len(x))[:, None] / 1e4 ** (torch.arange(0, size, 2) / size))
        q, k = (torch.complex(*t.chunk(2, dim=-1)) * turns for t in (q, k))
        q, k = (torch.cat([t.real, t.imag], dim=-1) for t in (q, k))
        seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        h = h + self._linear("self_attn.o_proj", seen.transpose(0, 1).flatten(1))
        x = self._norm("post_attention_layernorm", h)
        gated = functional.silu(self._linear("mlp.gate_proj", x)) * self._linear("mlp.up_proj", x)
        return h + self._linear("mlp.down_proj", gated)

    def _linear(self, name, x):
        return functional.linear(x, self.w[f"{name}.weight"].float(), self.w.get(f"{name}.bias"))

    def _norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.w[f"{name}.weight"].float(), self.config["rms_norm_eps"])


def assert_drafts_plainly(target, head, new_tokens=12, runs=2, **flags):
    """Whatever the head is asked in a real run: after chunks, after right guesses have moved, and after a cache hit."""
    plain, depths, origins = PlainEagle(head, target), [], ""
    flags = {"speculative_num_steps": 3, "speculative_eagle_topk": 4, "chunked_prefill_size": 16} | flags
    with real_driver(target, speculative_algorithm="AUTO", speculative_draft_model_path=str(head), **flags) as usual:
        drafter = open_drafter(usual.opened, is_free=True)
        nursery, guess = drafter._nursery, drafter.guess

        def checked_guess(occasion):
            trees, paths = guess(occasion), []
            if not nursery.size or not nursery.read_counts[0] or occasion.counts[0] > 1:
                return trees
            known = occasion.state.tokens[nursery.rows[0], : nursery.roots[0]].tolist()
            features = plain.features(known)
            for place in range(nursery.read_counts[0]):
                parent, token = nursery.read_parents[0, place], int(nursery.read_tokens[0, place])
                paths.append([*paths[parent], token] if place else [])
                wanted, ours = plain.logprobs(features, known, paths[-1]), nursery.advice_logprobs[0, place]
                np.testing.assert_allclose(ours, wanted[nursery.advice_tokens[0, place]], atol=1e-3)
                np.testing.assert_allclose(ours, np.sort(wanted)[: -len(ours) - 1 : -1], atol=1e-3)
            depths.extend(map(len, paths))
            return trees

        drafter.guess = checked_guess
        driver = Driver(usual.backend, usual.capacity, drafter)
        for seed in range(runs):
            sampling = Sampling(seed=seed, temperature=3.0, logit_bias=FEW_TOKENS)
            prompt = [*PROMPT[:25], 11, 12, 11, 13, 12, 12, 13, 13, 11, 11, 20 + seed, 12]
            (result,) = driver.run(Submit(0, prompt, new_tokens, sampling=sampling))
            assert result.cached_tokens == 35 * seed
            origins += result.origins
    assert max(depths) >= 1 + (new_tokens >= 12)
    assert "d" in origins or new_tokens < 12
