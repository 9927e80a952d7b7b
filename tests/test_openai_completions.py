"""`/v1/completions`, through the openai package, against real servers."""

import openai
import pytest
from openai.types.completion_create_params import CompletionCreateParamsBase

from headrace.server.completions import CompletionRequest

PROMPT = "The café on the corner sells"


def complete(server, prompt=PROMPT, **fields):
    return server.openai.completions.create(model="any", prompt=prompt, **{"temperature": 0} | fields)


def test_every_field_that_the_openai_package_knows_is_handled():
    assert set(CompletionCreateParamsBase.__annotations__) <= set(CompletionRequest.__struct_fields__)


def test_sixteen_tokens_by_default(smol_server):
    reply = complete(smol_server)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason, reply.object) == (
        16,
        "length",
        "text_completion",
    )


def test_the_four_forms_of_prompt_agree(smol_server, smol_tokenizer):
    prompts = [PROMPT, "One, two,"]
    ids = [smol_tokenizer.encode(prompt) for prompt in prompts]
    wanted = [complete(smol_server, prompt).choices[0].text for prompt in prompts]
    assert complete(smol_server, ids[0]).choices[0].text == wanted[0]
    for batch in (prompts, ids):
        reply = complete(smol_server, batch, n=2)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(
            enumerate(t for t in wanted for _ in "ab")
        )
        assert reply.usage.prompt_tokens == sum(map(len, ids))


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_count_from_the_start_of_the_prompt(smol_server, smol_tokenizer, echo, as_ids):
    choice = complete(smol_server, smol_tokenizer.encode(PROMPT) if as_ids else PROMPT, echo=echo, logprobs=1).choices[
        0
    ]
    whole = choice.text if echo else PROMPT + choice.text
    assert whole.startswith(PROMPT)
    assert "".join(choice.logprobs.tokens) == choice.text
    assert all(
        whole.startswith(token, at)
        for token, at in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    )


def test_scoring_as_evaluation_harnesses_do_it(smol_server, smol_tokenizer):
    ids = smol_tokenizer.encode("The capital of France is Paris")
    for new in (0, 1):
        logprobs = (
            complete(smol_server, [ids], echo=True, logprobs=1, max_tokens=new, logit_bias={"2": 100})
            .choices[0]
            .logprobs
        )
        assert len(logprobs.tokens) == len(logprobs.token_logprobs) == len(logprobs.top_logprobs) == len(ids) + new
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        assert logprobs.token_logprobs[len(ids) - 1] == max(logprobs.top_logprobs[len(ids) - 1].values())
        assert all(token in top for token, top in zip(logprobs.tokens[1:], logprobs.top_logprobs[1:], strict=True))


def test_a_stream_adds_up_to_the_whole_reply(smol_server):
    fields = {"echo": True, "logprobs": 2, "seed": 3, "temperature": 1, "stop": " and", "max_tokens": 30}
    whole = complete(smol_server, **fields).choices[0]
    parts = [chunk.choices[0] for chunk in complete(smol_server, stream=True, **fields)]
    assert "".join(part.text for part in parts) == whole.text
    assert [part.finish_reason for part in parts if part.finish_reason] == [whole.finish_reason]
    for name, wanted in whole.logprobs.to_dict().items():
        assert [value for part in parts for value in getattr(part.logprobs, name)] == wanted


def test_best_of_keeps_the_likeliest_per_token(smol_server):
    fields = {"seed": 8, "temperature": 1}
    candidates = complete(smol_server, n=5, logprobs=0, **fields)
    ranked = sorted(candidates.choices, key=lambda c: -sum(c.logprobs.token_logprobs) / len(c.logprobs.tokens))
    best = complete(smol_server, n=2, best_of=5, **fields)
    assert [(choice.text, choice.logprobs) for choice in best.choices] == [(choice.text, None) for choice in ranked[:2]]
    assert best.usage.completion_tokens == candidates.usage.completion_tokens


def test_a_prompt_that_ends_inside_a_character_is_not_sent_back(smol_server, smol_tokenizer):
    ids = smol_tokenizer.encode("Smile: 😀😀😀😀")[:-1]
    text = "".join(chunk.choices[0].text for chunk in complete(smol_server, ids, max_tokens=1, stream=True))
    assert text == "😀"


def test_suffix_uses_the_models_infill_tokens(tiny_server):
    spelled_out = complete(tiny_server, "<fim_prefix>def f(<fim_suffix>return x<fim_middle>")
    assert complete(tiny_server, "def f(", suffix="return x").choices == spelled_out.choices


def test_no_prompt_is_the_start_of_a_document(tiny_server):
    assert complete(tiny_server, None).choices == complete(tiny_server, [1]).choices


def test_text_that_brings_its_own_bos_gets_no_second(tiny_server):
    assert (
        complete(tiny_server, "<s><turn>").usage.prompt_tokens
        == complete(tiny_server, "<turn>").usage.prompt_tokens
        == 2
    )


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [1, "a"]}, "list of token ids"),
        ({"prompt": [49152]}, "49151"),
        ({"prompt": [-1]}, "token id -1"),
        ({"prompt": "x" * 5_000_000}, "characters"),
        ({"prompt": ["x"] * 200, "n": 100}, "sequences"),
        ({"n": 128, "logprobs": 100, "max_tokens": 8000}, "fewer logprobs"),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"best_of": 2, "stream": True}, "streamed"),
        ({"suffix": "end"}, "fill-in-the-middle"),
        ({"logprobs": 500}, "logprobs"),
    ],
)
def test_bad_input_gets_a_400_that_names_it(smol_server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        complete(smol_server, **fields)
