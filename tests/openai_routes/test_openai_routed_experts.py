"""Routing replay through the `openai` package, against what /generate gives for the same samples."""

import json

import openai
import pytest
import requests
from openai_serving import CHAT, connect, ended, on_a_thread, rows, submit
from tiny_tokenizers import byte_level
from zoo import pair

TOKENIZER = byte_level()
CHAT_IDS = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
PROMPTS = {"/v1/completions": {"prompt": CHAT_IDS}, "/v1/chat/completions": {"messages": CHAT}}
CALL = {"model": "tiny", "max_tokens": 5, "seed": 3}
ASKING = {"return_routed_experts": True}


@pytest.fixture(scope="module")
def mixture():
    with on_a_thread(pair("mixtral")[0], TOKENIZER) as served, connect(served.url, strict=False) as client:
        yield served._replace(client=client)  # the package's types want a finish_reason in each chunk of a completion


def create(served, route, extra, **options):
    completions = served.client.chat.completions if "chat" in route else served.client.completions
    return completions.create(**{**CALL, **PROMPTS[route], **options}, extra_body=extra)


def native(served, extra, n=1, input_ids=CHAT_IDS):
    body = {"input_ids": input_ids, "sampling_params": {"max_new_tokens": 5, "seed": 3, "n": n}, **extra}
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        replies = session.post(f"{served.url}/generate", json=body, timeout=30).json()
    replies = replies if isinstance(replies, list) else [replies]
    extensions = [{"routed_experts": reply["meta_info"]["routed_experts"]} for reply in replies]
    assert len({each["routed_experts"] for each in extensions}) == len(extensions)  # or a mix-up would not show
    return extensions


def extensions_of(things):
    return [thing.model_extra.get("sglext") for thing in things]


@pytest.mark.parametrize("route", PROMPTS)
@pytest.mark.parametrize(("n", "start"), [(1, None), (1, 4), (3, 0), (3, len(CHAT_IDS) + 1)])
def test_whole_streamed_and_in_a_batch(mixture, route, n, start):
    extra = {**ASKING, "routed_experts_start_len": start}
    expected = native(mixture, extra, n)
    on_choices = expected if n > 1 else [None]

    reply = create(mixture, route, extra, n=n)
    assert (reply.sglext, extensions_of(reply.choices)) == (expected[0], on_choices)

    *chunks, routed, usage = create(mixture, route, extra, n=n, stream=True, stream_options={"include_usage": True})
    assert (routed.choices, routed.sglext, usage.usage.completion_tokens) == ([], expected[0], 5 * n)
    choices = sorted((chunk.choices[0] for chunk in chunks), key=lambda choice: choice.index)
    assert extensions_of(choice for choice in choices if choice.finish_reason) == on_choices
    assert not any(extensions_of([*chunks, usage, *(choice for choice in choices if not choice.finish_reason)]))

    line = {"custom_id": "a", "body": {**CALL, **PROMPTS[route], **extra, "n": n}}
    batch = ended(mixture.client, submit(mixture.client, [json.dumps(line)], route))
    body = rows(mixture.client, batch.output_file_id)[0]["response"]["body"]
    assert (body["sglext"], [choice.get("sglext") for choice in body["choices"]]) == (expected[0], on_choices)


def test_each_of_several_prompts_has_its_own(mixture):
    prompts = [CHAT_IDS, [5, 6, 7]]
    reply = create(mixture, "/v1/completions", ASKING, prompt=prompts)
    assert extensions_of(reply.choices) == native(mixture, ASKING, input_ids=prompts)


def test_the_stream_helper_takes_the_chunk_without_choices(mixture):
    with mixture.client.chat.completions.stream(**CALL, messages=CHAT, n=2, extra_body=ASKING) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    assert chunks[-1].sglext == native(mixture, ASKING, n=2)[0]


@pytest.mark.parametrize("route", PROMPTS)
@pytest.mark.parametrize("extra", [{}, {"return_routed_experts": False, "routed_experts_start_len": 4}])
def test_nothing_is_added_unless_it_is_asked_for(mixture, route, extra):
    reply, chunks = create(mixture, route, extra, n=2), list(create(mixture, route, extra, stream=True))
    assert not any(extensions_of([reply, *reply.choices, *chunks]))
    assert all(chunk.choices for chunk in chunks)


@pytest.mark.parametrize("route", PROMPTS)
@pytest.mark.parametrize("stream", [False, True])
def test_refusals(mixture, served, route, stream):
    for start in (-1, 1000, "4", [4]):
        with pytest.raises(openai.BadRequestError, match="routed_experts_start_len"):
            create(mixture, route, {**ASKING, "routed_experts_start_len": start}, stream=stream)
    with pytest.raises(openai.BadRequestError, match="needs a model with experts"):
        create(served, route, ASKING, stream=stream)
