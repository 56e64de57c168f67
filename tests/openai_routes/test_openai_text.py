"""/v1/models, /v1/completions and /v1/chat/completions, through the `openai` package."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai_serving import CHAT, connect, on_a_thread, say
from serving import until
from support import VOCAB, random_prompts, reference_logits, reference_logprobs
from tiny_tokenizers import BOS, EOS, TURN, byte_level, ids_of, sentencepiece

from rollout.text.pieces import piece_bytes

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of /v1/completions

TOKENIZER = byte_level()
IDS = {"extra_body": {"return_token_ids": True, "ignore_eos": True}}
SLOWLY = {"custom_logit_processor": "dawdle", "ignore_eos": True}


@pytest.fixture
def client(server):
    with connect(server.url) as client:
        yield client


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def either(request, saved):
    """A server for each kind of tokenizer."""
    with on_a_thread(saved[0].model, request.param()) as served:
        yield served


def complete(client, prompt="the cat", **options):
    return client.completions.create(**{"model": "tiny", "prompt": prompt, **options})


def chat(client, messages=CHAT, **options):
    return client.chat.completions.create(**{"model": "tiny", "messages": messages, **options})


def parts_of(chunks, index=0):
    return [choice for chunk in chunks for choice in chunk.choices if choice.index == index]


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 512)
    assert client.models.retrieve("tiny") == model


@pytest.mark.parametrize(
    "call",
    [lambda c: c.models.retrieve("org/other"), lambda c: complete(c, model="org/other")]
    + [lambda c, stream=stream: chat(c, model="org/other", stream=stream) for stream in (False, True)],
)
def test_an_unknown_model_is_not_found(client, call):
    with pytest.raises(openai.NotFoundError, match="org/other"):
        call(client)


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_batch_of_prompts_is_the_engines_samples_in_order(client, server, as_ids):
    texts = ["the cat", "answer 12 sat"]
    prompts = [TOKENIZER.encode(text) for text in texts]
    reply = complete(client, prompts if as_ids else texts, n=3, seed=5, max_tokens=7, temperature=0.8, **IDS)
    own = server.generate(texts, {"n": 3, "seed": 5, "max_new_tokens": 7, "temperature": 0.8, "ignore_eos": True})
    assert [(c.index, c.text, c.token_ids, c.prompt_token_ids, c.finish_reason) for c in reply.choices] == [
        (index, sample["text"], sample["output_ids"], prompts[index // 3], "length") for index, sample in enumerate(own)
    ]
    read = sum(map(len, prompts))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (read, 42, read + 42)


@pytest.mark.parametrize("create", [complete, chat])
def test_seeds_repeat_and_choices_differ(client, create):
    def draw(seed):
        return [tuple(choice.token_ids) for choice in create(client, n=3, max_tokens=8, seed=seed, **IDS).choices]

    assert draw(0) == draw(0)
    assert len({*draw(0), *draw(-1), *draw(None), *draw(None)}) == 12


def test_default_lengths_and_cached_tokens(client):
    prompt = random_prompts(490)[0]
    assert complete(client, prompt, **IDS).usage.completion_tokens == 16
    usage = chat(client, n=2, extra_body={"input_ids": prompt, "ignore_eos": True}).usage
    assert (usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (44, 480)
    assert chat(client, max_completion_tokens=3, **IDS).usage.completion_tokens == 3


def test_requests_share_the_cache_only_under_the_same_salt(client):
    def cached(**keys):
        reply = complete(client, random_prompts(40, seed=1)[0], max_tokens=1, extra_body=keys)
        return reply.usage.prompt_tokens_details.cached_tokens

    asked = [{"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a", "extra_key": "b"}, {"cache_salt": "a"}]
    assert [cached(**keys) for keys in asked] == [0, 0, 0, 32]


def test_a_whole_number_may_have_a_point(client):
    counts = {"n": 2, "seed": 7, "max_tokens": 3, "logprobs": 1}
    plain, pointed = (complete(client, **{k: kind(v) for k, v in counts.items()}).choices for kind in (int, float))
    assert [choice.logprobs.tokens for choice in pointed] == [choice.logprobs.tokens for choice in plain]


def test_a_streamed_completion_equals_the_whole(client, server):
    call = {"prompt": ["the cat", "sat"], "n": 2, "seed": 1, "max_tokens": 30, "logprobs": 2, "echo": True}
    call["extra_body"] = {**SLOWLY, "custom_params": {"seconds": 0.002}, "return_token_ids": True}
    # The package's types lack the nulls that OpenAI sends too: an unfinished reason, and a first token's logprob.
    with connect(server.url, strict=False) as lax:
        whole = complete(lax, **call)
        *chunks, last = complete(lax, **call, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        parts = parts_of(chunks, choice.index)
        assert len(parts) > 1
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        for key in ("tokens", "text_offset", "token_logprobs"):
            joined = [value for part in parts for value in getattr(part.logprobs, key)]
            assert joined == pytest.approx(getattr(choice.logprobs, key), abs=1e-4)


def test_a_chat_streamed_through_the_async_helper_equals_the_whole(client, server):
    call = {"model": "tiny", "messages": CHAT, "n": 3, "seed": 1, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}

    async def streamed():
        async with (
            connect(server.url, openai.AsyncOpenAI) as own,
            own.chat.completions.stream(**call, stream_options={"include_usage": True}) as stream,
        ):
            await stream.until_done()
            return stream.current_completion_snapshot

    def facts(choice):
        return choice.index, choice.message.role, choice.message.content, [e.bytes for e in choice.logprobs.content]

    whole, joined = chat(client, **call), asyncio.run(streamed())
    assert [*map(facts, joined.choices)] == [*map(facts, whole.choices)]
    assert joined.usage.total_tokens == whole.usage.total_tokens


def test_a_chat_stream_opens_its_choices_in_order(client):
    chunks = list(chat(client, n=3, max_tokens=4, stream=True, **IDS))
    assert [(c.choices[0].index, c.choices[0].delta.role) for c in chunks[:3]] == [(i, "assistant") for i in range(3)]
    assert chunks[0].prompt_token_ids == chat(client, max_tokens=1, **IDS).prompt_token_ids
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    options = {"continuous_usage_stats": True}
    counts = [c.usage.completion_tokens for c in chat(client, max_tokens=4, stream=True, stream_options=options, **IDS)]
    assert (counts[0], counts[-1]) == (0, 4)


def test_a_stop_string_is_trimmed_from_the_text_alone(client):
    call = {"stop": ["t sa", "never"], **say(TOKENIZER, "a cat sat down", return_token_ids=True)}
    [choice] = chat(client, **call).choices
    assert (choice.message.content, choice.finish_reason, choice.matched_stop) == ("a ca", "stop", "t sa")
    assert choice.token_ids == ids_of(TOKENIZER, "a cat sat")
    assert "".join(part.delta.content for part in parts_of(chat(client, **call, stream=True))) == "a ca"
    assert complete(client, **{**call, "stop": "t sa"}).choices[0].text == "a ca"


def test_chat_logprobs_match_transformers(client, saved):
    reply = chat(client, max_tokens=12, temperature=0.7, seed=0, logprobs=True, top_logprobs=3, **IDS)
    assert reply.prompt_token_ids == TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    [choice] = reply.choices
    expected = (reference_logits(saved[0].model, reply.prompt_token_ids, choice.token_ids) / 0.7).log_softmax(-1)
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, expected, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
        assert [bytes(top.bytes) for top in entry.top_logprobs] == [
            piece_bytes(TOKENIZER, top) for top in row.topk(3).indices.tolist()
        ]


@pytest.mark.parametrize(("drawn", "stream"), [(0, False), (0, True), (5, False)])
def test_echo_scores_the_prompt(server, saved, drawn, stream):
    prompt = random_prompts(30)[0]
    with connect(server.url, strict=False) as lax:
        reply = complete(lax, prompt, echo=True, max_tokens=drawn, logprobs=2, stream=stream, **IDS)
        [choice] = parts_of(reply) if stream else reply.choices
    rest, logprobs = prompt[1:] + choice.token_ids, choice.logprobs
    assert (len(choice.token_ids), choice.finish_reason) == (drawn, "length")
    assert choice.text.startswith(TOKENIZER.decode(prompt))
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    expected = reference_logprobs(saved[0].model, prompt[:1], rest).tolist()
    assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    rows = reference_logits(saved[0].model, prompt[:1], rest).log_softmax(-1)
    for top, name, own, row in zip(logprobs.top_logprobs[1:], logprobs.tokens[1:], expected, rows, strict=True):
        assert [*top.values()][:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)
        assert top[name] == pytest.approx(own, abs=1e-4)


def test_impossible_tokens_never_get_a_null_logprob(client):
    call = say(TOKENIZER, " cat")
    first = chat(client, logprobs=True, top_logprobs=3, **call).choices[0].logprobs.content[0]
    assert [(top.token, top.logprob) for top in first.top_logprobs] == [(" cat", 0)]
    assert complete(client, logprobs=3, **call).choices[0].logprobs.top_logprobs[0] == {" cat": 0}


def test_the_bytes_of_tokens_join_to_the_text(either):
    tokenizer, text = either.engine.tokenizer, "12 日本 é🙂<think> the\n\nĠ"
    ids = ids_of(tokenizer, text)
    [choice] = chat(either.client, logprobs=True, **say(tokenizer, ids)).choices
    *entries, end = choice.logprobs.content
    assert (choice.message.content, end.token) == (text, "</s>")
    spelt = b"".join(bytes(entry.bytes) for entry in entries).decode()
    assert spelt == (" " if tokenizer.convert_ids_to_tokens(ids[0]) == "▁" else "") + text
    assert {"bytes:\\xf0", " the", "<think>"} <= {entry.token for entry in entries}
    assert "".join(p.delta.content for p in parts_of(chat(either.client, stream=True, **say(tokenizer, ids)))) == text


@pytest.mark.parametrize(
    ("pieces", "options", "text"),
    [
        ([" cat", " sat"], {}, " cat sat"),
        (["12", " sat"], {}, "12 sat"),
        (["<s>", " cat"], {}, " cat"),
        (["<s>", " cat"], {"skip_special_tokens": False}, "<s> cat"),
        ([" "], {}, " "),
        ([" cat"], {"stop": "cat"}, " "),
        ([" cat"], {"stop_token_ids": "all"}, ""),
    ],
)
def test_a_completion_keeps_its_first_space(either, pieces, options, text):
    names = {piece_bytes(either.engine.tokenizer, token): token for token in range(VOCAB)}
    ids = [names[piece.encode()] for piece in pieces]
    call = say(None, ids, **{key: ids if value == "all" else value for key, value in options.items()})
    assert complete(either.client, **call).choices[0].text == text
    with connect(either.url, strict=False) as lax:
        assert "".join(part.text for part in parts_of(complete(lax, stream=True, **call))) == text


def test_a_message_has_a_first_space_only_where_it_goes_on(either):
    tokenizer = either.engine.tokenizer
    ids = [next(token for token in range(VOCAB) if piece_bytes(tokenizer, token) == b" sat")]
    marks_words = tokenizer.convert_ids_to_tokens(ids[0]) == "▁sat"
    assert chat(either.client, **say(None, ids)).choices[0].message.content == ("sat" if marks_words else " sat")
    begun = [*CHAT, {"role": "assistant", "content": "the cat"}]
    assert (
        chat(either.client, begun, **say(None, ids, continue_final_message=True)).choices[0].message.content == " sat"
    )


@pytest.mark.parametrize("echo", [None, "text", "ids"])
def test_offsets_point_into_the_text(either, echo):
    tokenizer = either.engine.tokenizer
    names = {piece_bytes(tokenizer, token): token for token in range(VOCAB)}
    ids = [names[b" cat"], TURN, *(names[bytes([byte])] for byte in "é".encode() + b"\xe6"), names[b" sat"]]
    prompt = "answer é the"
    with connect(either.url, strict=False) as lax:
        given = tokenizer.encode(prompt) if echo == "ids" else prompt
        [choice] = complete(lax, given, echo=bool(echo), logprobs=0, **say(None, ids)).choices
    assert choice.text.endswith(" caté\ufffd sat")
    places = dict(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    for word in [" cat", " sat", *(["answer", " the"] if echo else [])]:
        assert places[word] == choice.text.index(word)
    assert places["bytes:\\xc3"] == places["bytes:\\xa9"] == choice.text.rindex("é")
    assert places["</s>"] == len(choice.text)


def test_a_server_without_a_tokenizer_speaks_in_ids(saved):
    with on_a_thread(saved[0].model, skip_tokenizer_init=True) as (_, client, _):
        [choice] = complete(client, [5, 6], max_tokens=3, logprobs=4, temperature=0, **IDS).choices
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
        assert [len(top) for top in choice.logprobs.top_logprobs] == [4, 4, 4]
        with pytest.raises(openai.BadRequestError, match="return_token_ids"):
            complete(client, [5, 6])
        tools = [{"type": "function", "function": {"name": "f"}}]
        with pytest.raises(openai.BadRequestError, match="tools need a tokenizer"):
            chat(client, tools=tools, extra_body={"input_ids": [5], "return_token_ids": True})


def test_two_turns_without_tokenising_again(client, saved):
    letters = [ids_of(TOKENIZER, letter)[0] for letter in " cat"]  # the tokenizer would make one token of them
    first = chat(client, **say(None, letters, return_token_ids=True))
    assert (first.choices[0].message.content, first.choices[0].token_ids) == (" cat", [*letters, EOS])
    history = first.prompt_token_ids + first.choices[0].token_ids + ids_of(TOKENIZER, "<|turn|>user\n12")
    second = chat(client, [], max_tokens=6, logprobs=True, extra_body={**IDS["extra_body"], "input_ids": history})
    [choice] = second.choices
    assert (second.prompt_token_ids, choice.weight_version) == (history, "0")
    expected = reference_logprobs(saved[0].model, history, choice.token_ids).tolist()
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("messages", "extra", "text"),
    [
        ([{"role": "developer", "content": "a", "name": None}], {}, "system\na<|turn|>assistant\n"),
        ([{"role": "user", "content": [{"type": "text", "text": "a"}] * 2}], {}, "user\na\na<|turn|>assistant\n"),
        ([{"role": "assistant", "content": None}], {"add_generation_prompt": False}, "assistant\n"),
        ([{"role": "assistant", "content": "a"}], {"continue_final_message": True}, "assistant\na"),
        (CHAT, {"chat_template_kwargs": {"opening": "<think>"}}, "user\nthe cat<|turn|>assistant\n<think>"),
    ],
)
def test_what_the_template_is_given(client, messages, extra, text):
    reply = chat(client, messages, max_tokens=0, extra_body={"return_token_ids": True, **extra})
    assert reply.prompt_token_ids == [BOS, TURN, *ids_of(TOKENIZER, text)]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "猫"]
    tame: bool


class Home(pydantic.BaseModel):
    pet: Pet


def test_a_json_schema_through_the_parsing_helpers(client):
    call = {"model": "tiny", "messages": CHAT, "response_format": Home, "n": 4, "seed": 0}
    whole = [choice.message.parsed for choice in client.chat.completions.parse(**call).choices]
    assert all(isinstance(home, Home) for home in whole)
    with client.chat.completions.stream(**call) as stream:
        assert [choice.message.parsed for choice in stream.get_final_completion().choices] == whole


def test_json_object(client):
    ends = {str(ids_of(TOKENIZER, mark)[0]): 8 for mark in '"}'}  # a random model would ramble
    reply = chat(client, response_format={"type": "json_object"}, n=4, seed=0, logit_bias=ends)
    assert [type(json.loads(choice.message.content)) for choice in reply.choices] == [dict] * 4
    assert chat(client, response_format={"type": "text"}, **say(TOKENIZER, "a")).choices[0].message.content == "a"


@pytest.mark.parametrize("create", [complete, chat])
def test_neutral_and_harmless_fields_change_nothing(client, create):
    neutral = {
        "user": "me",
        "store": True,
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "prompt_cache_key": "k",
        "prompt_cache_options": {"mode": "implicit"},
        "temperature": 1,
        "top_p": 1,
        "top_k": 0,
        "n": 1,
        "best_of": 1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "logit_bias": {},
        "stop": "",
        "logprobs": False,
        "echo": False,
        "suffix": "",
        "tools": [],
        "functions": [],
        "function_call": "none",
        "reasoning_effort": None,
        "regex": "",
        "use_beam_search": False,
        "length_penalty": 1.0,
        "do_sample": True,
        "return_hidden_states": False,
        "lora_path": None,
        "add_special_tokens": create is complete,
        "stream": False,
        "stream_options": None,
    }
    plain, dressed = (create(client, seed=3, max_tokens=8, extra_body=extra).choices for extra in ({}, neutral))
    assert dressed == plain


@pytest.mark.parametrize("create", [complete, chat])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("suffix", "x"),
        ("best_of", 3),
        ("functions", [{"name": "f"}]),
        ("reasoning_effort", "low"),
        ("web_search_options", {}),
        ("structural_tag", "{}"),
        ("temprature", 0),
        ("length_penalty", 0),
        ("length_penalty", True),
        ("do_sample", False),
        ("use_beam_search", 0),
        ("return_hidden_states", True),
        ("enable_thinking", False),
        ("chat_template", "{{ 1 }}"),
    ],
)
def test_a_field_that_we_lack_is_refused_by_name(client, create, name, value):
    with pytest.raises(openai.BadRequestError, match=f"{name} is not supported"):
        create(client, max_tokens=1, extra_body={name: value})


@pytest.mark.parametrize(
    ("create", "fields", "message"),
    [
        (chat, {"add_special_tokens": True}, "add_special_tokens is not supported"),
        (chat, {"stream_options": {"include_usge": True}}, "include_usge"),
        (complete, {"prompt": []}, "the prompt is empty"),
        (complete, {"prompt": ["a", ""]}, "prompt 1: the prompt is empty"),
        (complete, {"prompt": [[1], [VOCAB]]}, "prompt 1: .* outside the vocabulary"),
        (complete, {"prompt": [1, "a"]}, "prompt"),
        (complete, {"max_tokens": 600}, "exceed the context length"),
        (complete, {"logprobs": True}, "logprobs: "),
        (complete, {"logprobs": 5000}, "--max-logprobs"),
        (complete, {"max_tokens": 1.5}, "max_tokens: "),
        (complete, {"seed": 2.0**60}, "seed: "),
        (complete, {"n": 0}, "n must be at least 1"),
        (chat, {"n": 10**9}, "--max-n"),
        (chat, {"temperature": -1}, "temperature must be"),
        (chat, {"temperature": "hot"}, "temperature: "),
        (chat, {"echo": True}, "echo is not supported"),
        (chat, {"modalities": ["audio"]}, "modalities"),
        (chat, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (chat, {"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens and max_completion_tokens"),
        (chat, {"messages": []}, "at least one message"),
        (chat, {"messages": [{"role": "user"}]}, "a role and content"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "needs its image"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image", "image": "a"}]}]}, "reads no images"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "must hold one audio"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "neither text nor an image"),
        (chat, {"lora_path": "a"}, "there is no adapter 'a'"),
        (chat, {"messages": [{"role": "assistant", "content": "", "function_call": {"name": "f"}}]}, "would drop"),
        (chat, {"messages": [{"role": "assistant", "content": "", "tool_calls": "f"}]}, "tool_calls"),
        (chat, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "--chat-template"),
        (chat, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}, "input_ids": [1]}, "--chat-template"),
        (chat, {"response_format": {"type": "structural_tag", "format": {}}}, "structural_tag"),
        (chat, {"response_format": {"type": "json_schema"}}, "has no json_schema"),
        (chat, {"response_format": {"type": "json_object", "schema": {"type": "object"}}}, "cannot have schema"),
        (chat, {"response_format": {"type": "text", "json_schema": {"schema": {}}}}, "cannot have json_schema"),
        (chat, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "not valid"),
        (chat, {"response_format": {"type": "json_object"}, "regex": "a"}, "cannot be combined"),
    ],
)
def test_a_bad_request_is_refused_before_any_stream(client, create, fields, message):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=message):
            create(client, stream=stream, extra_body=fields)


def test_failures_of_the_engine_are_the_packages_exceptions(client, server):
    impossible = say(TOKENIZER, "a", regex="b")
    with pytest.raises(openai.UnprocessableEntityError, match="no valid distribution"):
        chat(client, **impossible)
    with pytest.raises(openai.APIError, match="no valid distribution"):
        list(chat(client, stream=True, **impossible))
    server.release_memory_occupation()
    with pytest.raises(openai.BadRequestError, match="released"):
        chat(client, stream=True)


def test_a_stream_can_be_aborted_or_dropped(server):
    with connect(server.url, strict=False) as lax:  # "abort" is SGLang's reason, which OpenAI lacks
        stream = chat(lax, stream=True, extra_body={**SLOWLY, "rid": "mine"})
        until(lambda: server.stats()["running"])
        server.abort_request("mine")
        assert parts_of(stream)[-1].finish_reason == "abort"
        with chat(lax, stream=True, extra_body={**SLOWLY, "custom_params": {"seconds": 0.05}}):
            until(lambda: server.stats()["running"])
        until(lambda: not server.stats()["running"], 5)
