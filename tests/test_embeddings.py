"""Embeddings against sentence-transformers, and scores against transformers."""

import json

import numpy as np
import pytest
import torch

import headrace
from headrace.engine.messages import Submit
from tests.support.adapters import SETTINGS, save_adapter, with_adapter
from tests.support.checkpoints import load_reference, reference_logprobs
from tests.support.cores import real_driver
from tests.support.embeddings import TEXTS, assert_embeds_as_sentence_transformers, save_embedder
from tests.support.families import PROMPT
from tests.support.servers import serving


@pytest.mark.parametrize("mode", ["lasttoken", "cls", "mean", "mean_sqrt_len_tokens", "weightedmean", "max"])
def test_each_pooling(mode, tmp_path):
    assert_embeds_as_sentence_transformers(*save_embedder(tmp_path, mode, normalise=mode == "lasttoken"))


def test_older_files_and_a_default_prompt(tmp_path):
    folder, reference = save_embedder(
        tmp_path, "mean", family="mistral", prompts={"q": "Ask: "}, default_prompt_name="q"
    )
    older = {"word_embedding_dimension": 96, "pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(older))
    assert_embeds_as_sentence_transformers(folder, reference)


def test_a_module_that_is_not_run_is_refused(tmp_path):
    folder, _ = save_embedder(tmp_path)
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "sentence_transformers.models.Dense"}]))
    with pytest.raises(headrace.InputError, match=r"modules.json lists the module Dense"):
        headrace.Engine(folder)


@pytest.mark.parametrize("mode", ["lasttoken", "weightedmean"])
def test_chunks_the_cache_and_preemption_change_no_bit(tiny, mode):
    specs = [Submit(id_, PROMPT[:length], 0, pooling=mode) for id_, length in enumerate([300, 1, 290, 64, 300])]
    with real_driver(tiny, is_embedding=True, chunked_prefill_size=-1, disable_radix_cache=True) as driver:
        wanted = [driver.run(spec)[0].embedding for spec in specs]
    with real_driver(tiny, is_embedding=True, chunked_prefill_size=37) as driver:
        results = driver.run(*specs, preempt_every=3)
    assert [result.embedding for result in results] == wanted
    assert len(wanted[0]) == 96 * 4
    assert any(result.cached_tokens for result in results) == (mode == "lasttoken")


def test_the_routes_on_a_text_model_with_an_adapter(tiny, tmp_path):
    adapter = save_adapter(tmp_path, tiny, **SETTINGS["everywhere"])

    @torch.no_grad()
    def wanted(adapter, dimensions=96):
        states = with_adapter(tiny, adapter)(torch.tensor([PROMPT[:20]]), output_hidden_states=True).hidden_states
        return pytest.approx(torch.nn.functional.normalize(states[-1][0, -1, :dimensions], dim=0).tolist(), abs=1e-4)

    with serving(tiny, "--is-embedding", "--dtype", "float32", "--lora-paths", f"tuned={adapter}") as server:
        create = server.openai.embeddings.create
        assert create(model="any", input=PROMPT[:20]).data[0].embedding == wanted(None)
        assert create(model="tuned", input=[PROMPT[:20]], dimensions=8, encoding_format="float").data[
            0
        ].embedding == wanted(adapter, 8)
        batch, native = create(model="any", input=TEXTS), server.http.post("/encode", json={"text": TEXTS}).json()
        assert [entry.embedding for entry in batch.data] == [reply["embedding"] for reply in native]
        assert batch.usage.prompt_tokens == sum(reply["meta_info"]["prompt_tokens"] for reply in native)
        assert not server.http.get("/model_info").json()["is_generation"]
        for route, body, named in [
            ("/generate", {"text": "Hi"}, "/v1/embeddings"),
            ("/v1/embeddings", {"input": []}, "empty"),
            ("/v1/embeddings", {"input": "Hi", "dimensions": 97}, "96 dimensions"),
            ("/v1/embeddings", {"input": [1] * 1025}, "context length"),
            ("/encode", {"text": "Hi", "image_data": "x"}, "image_data"),
        ]:
            refused = server.http.post(route, json=body)
            assert (refused.status_code, named in refused.json()["message"]) == (400, True)


def test_a_text_model_names_the_flag(tiny_server):
    assert "--is-embedding" in tiny_server.http.post("/encode", json={"text": "Hi"}).json()["message"]


def test_scores(tiny, tiny_server):
    query, items, labels, reference = PROMPT[:30], [PROMPT[40:45], [7]], [3, 9, 2], load_reference(tiny)
    with headrace.Engine(tiny, dtype="float32") as engine:
        after, before = (
            engine.score(query, items, labels),
            engine.score(query, items, labels, item_first=True, apply_softmax=True),
        )
    np.testing.assert_allclose(
        after, [np.exp(reference_logprobs(reference, query + item)[-1, labels]) for item in items], rtol=1e-3
    )
    wanted = np.exp([reference_logprobs(reference, item + query)[-1, labels] for item in items])
    np.testing.assert_allclose(before, wanted / wanted.sum(axis=1, keepdims=True), rtol=1e-3)
    body = {"query": "Is it", "items": [" red", " blue"], "label_token_ids": labels}
    reply = tiny_server.http.post("/v1/score", json=body).json()
    assert (reply["object"], np.shape(reply["scores"])) == ("scoring", (2, 3))
    for change in ({"label_token_ids": [700]}, {"items": [[1]]}, {"query": 5}, {"label_token_ids": []}):
        assert tiny_server.http.post("/v1/score", json=body | change).status_code == 400
