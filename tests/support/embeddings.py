"""Embedding models as sentence-transformers saves and runs them."""

import numpy as np
import torch

import headrace
from tests.support.checkpoints import PROSE, edit_json, save_model, save_tokenizer

TEXTS = [PROSE[:900], "One", PROSE[:300], "高 and more"]


def save_embedder(folder, mode="lasttoken", normalise=True, family="qwen3", dtype=torch.float32, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    base = save_tokenizer(save_model(folder / "base", family, dtype), template=None)
    edit_json(base / "tokenizer_config.json", pad_token="<unk>")
    modules = [Transformer(str(base)), Pooling(96, mode), *[Normalize()] * normalise]
    model = SentenceTransformer(modules=modules, device="cpu", **settings)
    model.save(str(folder / "embedder"), create_model_card=False)
    return folder / "embedder", model


def assert_embeds_as_sentence_transformers(folder, reference, **flags):
    with headrace.Engine(folder, **{"chunked_prefill_size": 50} | flags) as engine:
        ours = [reply["embedding"] for reply in engine.encode(TEXTS)]
    np.testing.assert_allclose(ours, reference.encode(TEXTS), atol=2e-4, rtol=1e-3)
