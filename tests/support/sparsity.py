"""Random channel files, and Double Sparsity written out plainly inside transformers' models."""

import json

import numpy as np
import torch
import transformers

from headrace.engine.messages import LogprobRequest, Submit
from tests.support.checkpoints import VOCAB, load_reference, reference_logprobs, save_model
from tests.support.cores import Driver, Scripted, knowing_drafter, real_driver
from tests.support.families import CASES, PROMPT

CHANNELS, TOKENS = 6, 81


def sparse_flags(folder, threshold=0):
    """Writes a file with a ranking for each query head."""
    config, generator = json.loads((folder / "config.json").read_text()), np.random.default_rng(0)
    orders = {
        f"model.layers.{layer}.self_attn.qk_proj": [
            generator.permutation(config["head_dim"]).tolist() for _ in range(config["num_attention_heads"])
        ]
        for layer in range(config["num_hidden_layers"])
    }
    (path := folder / "channels.json").write_text(json.dumps(orders))
    sizes = {"ds_heavy_channel_num": CHANNELS, "ds_heavy_token_num": TOKENS, "ds_sparse_decode_threshold": threshold}
    return {"enable_double_sparsity": True, "ds_channel_config_path": str(path)} | sizes


def sparse_logprobs(folder, ids, dense_tokens):
    orders, model = json.loads((folder / "channels.json").read_text()), load_reference(folder)

    def attend(module, q, k, v, _, scaling, sliding_window=None, **__):
        group, out = q.shape[1] // k.shape[1], torch.empty_like(q)
        ranks = np.argsort(orders[f"model.layers.{module.layer_idx}.self_attn.qk_proj"])
        for head, position in np.ndindex(k.shape[1], q.shape[2]):
            own, keys, values = slice(head * group, (head + 1) * group), k[0, head], v[0, head]
            seen = list(range(position + 1))[-(sliding_window or 0) :]
            if position >= dense_tokens and not sliding_window:
                heavy = ranks[own].sum(axis=0).argsort(kind="stable")[:CHANNELS]
                scores = (q[0, own, position][:, heavy] @ keys[:, heavy].T).sum(dim=0).tolist()
                seen = seen[:4] + sorted(seen[4:-64], key=lambda entry: -scores[entry])[: TOKENS - 68] + seen[-64:]
            out[0, own, position] = (q[0, own, position] @ keys[seen].T * scaling).softmax(-1) @ values[seen]
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("plainly_sparse", attend)
    model.set_attn_implementation("plainly_sparse")
    return reference_logprobs(model, ids)


def assert_is_sparse_as_specified(case, folder, new_tokens=14, **flags):
    """A request that is sparse from its reply on, and one that crosses the threshold; then both with trees."""
    save_model(folder, CASES[case][0], **CASES[case][1])
    everything = LogprobRequest(probes=list(range(VOCAB)))
    specs = [Submit(i, PROMPT[:length], new_tokens, logprobs=everything) for i, length in enumerate((150, 98))]
    with real_driver(folder, **sparse_flags(folder, threshold=100) | flags) as driver:
        results = driver.run(*specs)
        texts = [spec.prompt + result.tokens for spec, result in zip(specs, results, strict=True)]
        drafter = Scripted(knowing_drafter(texts, VOCAB, seed=1, most_nodes=new_tokens))
        guessed = Driver(driver.backend, driver.capacity, drafter).run(*specs)
    assert "d" in guessed[0].origins + guessed[1].origins
    for spec, text, *runs in zip(specs, texts, results, guessed, strict=True):
        wanted = sparse_logprobs(folder, text[:-1], max(len(spec.prompt), 100))[-new_tokens:]
        assert np.abs(wanted - reference_logprobs(load_reference(folder), text[:-1])[-new_tokens:]).max() > 0.02
        for result in runs:
            np.testing.assert_allclose([score.probes for score in result.scores], wanted, atol=1e-3)
