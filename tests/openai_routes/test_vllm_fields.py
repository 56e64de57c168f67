"""The fields that vLLM adds to completions and chats."""

import openai
import pytest
from openai_serving import CHAT
from support import reference_logits

PROMPT = [5, 90, 200, 17, 33, 260]


def assert_scores(model, ids, positions, count):
    expected = reference_logits(model, ids[:1], ids[1:]).log_softmax(-1)
    assert positions[0] is None
    for token, row, position in zip(ids[1:], expected, positions[1:], strict=True):
        by_rank = sorted(position, key=lambda name: position[name]["rank"])
        assert [*map(int, by_rank)] == list(dict.fromkeys([*row.topk(count).indices.tolist(), token]))
        for name, entry in position.items():
            assert entry["rank"] == 1 + (row > row[int(name)]).sum()
            assert entry["logprob"] == pytest.approx(row[int(name)].item(), abs=1e-4)


@pytest.mark.parametrize(("count", "logprobs"), [(0, None), (3, 1), (1, 4)])
def test_each_completion_has_its_prompts_logprobs_apart_from_its_own(served, saved, count, logprobs):
    prompts = [PROMPT, PROMPT[::-1]]
    options = {"max_tokens": 2, "n": 2, "temperature": 0, "logprobs": logprobs}
    extra = {"prompt_logprobs": count, "return_tokens_as_token_ids": True}
    reply = served.client.completions.create(model="tiny", prompt=prompts, **options, extra_body=extra)
    assert len(reply.choices) == 4
    for choice in reply.choices:
        assert_scores(saved[0].model, prompts[choice.index // 2], choice.prompt_logprobs, count)
        sizes = choice.logprobs and [*map(len, choice.logprobs.top_logprobs)]
        assert sizes == (logprobs and [logprobs] * 2)


def test_a_chat_has_its_prompts_logprobs_once(served, saved):
    extra = {"prompt_logprobs": 3, "return_token_ids": True}
    reply = served.client.chat.completions.create(
        model="tiny", messages=CHAT, max_tokens=2, logprobs=True, top_logprobs=1, extra_body=extra
    )
    assert_scores(saved[0].model, reply.prompt_token_ids, reply.prompt_logprobs, 3)
    cat = served.engine.tokenizer.encode(" cat", add_special_tokens=False)[0]
    assert reply.prompt_logprobs[reply.prompt_token_ids.index(cat)][str(cat)]["decoded_token"] == " cat"
    assert [len(entry.top_logprobs) for entry in reply.choices[0].logprobs.content] == [1, 1]


@pytest.mark.parametrize(("count", "stream"), [(1, True), (-1, False)])
def test_prompt_logprobs_are_refused_in_a_stream_and_for_the_whole_vocabulary(served, count, stream):
    with pytest.raises(openai.BadRequestError, match="prompt_logprobs"):
        served.client.completions.create(
            model="tiny", prompt=PROMPT, stream=stream, extra_body={"prompt_logprobs": count}
        )


def test_trl_reads_the_ids_of_tokens_from_their_names(served):
    from trl.generation.vllm_client import parse_logprobs

    extra = {"return_tokens_as_token_ids": True, "return_token_ids": True}
    options = {"model": "tiny", "max_tokens": 4, "temperature": 0, "extra_body": extra}
    completion = served.client.completions.create(prompt=PROMPT, logprobs=2, **options)
    chat = served.client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **options)
    for choice in (completion.choices[0], chat.choices[0]):
        _, [ids] = parse_logprobs([choice.logprobs.model_dump()])
        assert [likeliest for likeliest, _ in ids] == choice.token_ids


def test_only_requests_with_the_same_salt_share_a_prefix(served):
    def cached(salt):
        options = {"model": "tiny", "max_tokens": 1, "extra_body": {"cache_salt": salt}}
        completion = served.client.completions.create(prompt=PROMPT * 8, **options)
        chat = served.client.chat.completions.create(messages=CHAT * 5, **options)
        return [reply.usage.prompt_tokens_details.cached_tokens > 0 for reply in (completion, chat)]

    assert [cached(salt) for salt in ("v0", "v1", "v0")] == [[False, False], [False, False], [True, True]]


def test_trl_reads_a_teachers_top_k(served, saved, monkeypatch):
    from trl.generation import vllm_client

    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    client = vllm_client.VLLMClient(served.url)
    with client.session:
        found = client.get_sequence_logprobs([PROMPT], [2], top_logprobs=3)
    expected = reference_logits(saved[0].model, PROMPT[:2], PROMPT[2:]).log_softmax(-1)
    assert found["logprob_token_ids"] == [expected.topk(3).indices.tolist()]
    own = [logprob for [logprob] in found["actual_logprobs"][0]]
    assert own == pytest.approx(expected[range(4), PROMPT[2:]].tolist(), abs=1e-4)
