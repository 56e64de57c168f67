"""A language model that is launched to embed, with an adapter; and a checkpoint whose embeddings are not normalised."""

import asyncio
import json

import openai
import pytest
import requests
import serving
import torch
from openai_serving import connect, ended, on_a_thread, rows, submit
from tiny_tokenizers import byte_level

TEXTS = ["the cat", "the cat sat"]
IDS = [byte_level().encode(text) for text in TEXTS]


@pytest.fixture(scope="module")
def adapted(saved):
    return serving.with_adapter(saved[0].model)


@pytest.fixture(scope="module")
def embedder(saved, adapted, tmp_path_factory):
    adapted.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    options = {"is_embedding": True, "lora_paths": {"a": folder}, "served_model_name": "tiny", "max_batch_size": 4}
    with serving.launch(saved[0].folder, pytest.MonkeyPatch(), device="cpu", **options) as server:
        yield server


@pytest.fixture
def client(embedder):
    with connect(embedder.url, strict=False) as client:  # a strict one refuses base64, which the package asks for
        yield client


@torch.no_grad()
def vector(model, ids, dimensions=None, normalized=True):
    hidden = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0, -1, :dimensions]
    return pytest.approx((hidden / hidden.norm() if normalized else hidden).tolist(), abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 8}])
@pytest.mark.parametrize(("given", "ids"), [(TEXTS[0], IDS[:1]), (TEXTS, IDS), (IDS[0], IDS[:1]), (IDS, IDS)])
def test_embeddings_are_those_of_transformers(client, saved, given, ids, options):
    reply = client.embeddings.create(model="tiny", input=given, **options)
    expected = [vector(saved[0].model, each, options.get("dimensions")) for each in ids]
    assert [(each.index, each.embedding) for each in reply.data] == list(enumerate(expected))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))


def test_the_native_routes_and_the_client(embedder, client, saved, adapted):
    def send(method, path, body=None):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, embedder.url + path, json=body, timeout=60).json()

    plain = [vector(saved[0].model, ids) for ids in IDS]
    assert [each["embedding"] for each in send("POST", "/encode", {"text": TEXTS})] == embedder.encode(TEXTS) == plain
    assert send("PUT", "/encode", {"input_ids": IDS[0]})["embedding"] == plain[0]
    assert asyncio.run(embedder.async_encode(IDS[:1], lora_path="a")) == [vector(adapted, IDS[0])]
    assert client.embeddings.create(model="a", input=TEXTS[0]).data[0].embedding == vector(adapted, IDS[0])
    assert send("GET", "/model_info")["is_generation"] is False
    assert send("GET", "/health_generate") == {"state": "ready"}
    assert "cannot generate" in send("POST", "/generate", {"text": "a"})["message"]
    assert "is there to encode" in send("POST", "/classify", {"text": "a"})["message"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": []}, "the prompt is empty"),
        ({"input": ["a"] * 5}, "--max-batch-size"),
        ({"input": [1] * 600}, "more than the context length"),
        ({"dimensions": 65}, "have only 64"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens is not supported"),
    ],
)
def test_a_bad_request_is_refused(client, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.embeddings.create(model="tiny", input="a", extra_body=fields)


def test_a_batch_of_embeddings_outlasts_an_abort(embedder, client, saved):
    embedder.pause_generation()
    lines = [json.dumps({"custom_id": text, "body": {"input": text}}) for text in (*TEXTS, "")]
    batch = submit(client, lines, "/v1/embeddings")
    serving.until(lambda: embedder.stats()["waiting"] == 2)
    embedder.abort_request(abort_all=True)
    embedder.continue_generation()
    batch = ended(client, batch)
    found = [row["response"]["body"]["data"][0]["embedding"] for row in rows(client, batch.output_file_id)]
    assert found == [vector(saved[0].model, ids) for ids in IDS]
    assert batch.request_counts.failed == 1


def test_dimensions_normalise_only_what_was_normalised(saved, tmp_path):
    saved[0].model.model.save_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Transformer"}]')
    with on_a_thread(tmp_path) as served:
        reply = served.client.embeddings.create(model="tiny", input=IDS[0], dimensions=8, encoding_format="float")
    assert reply.data[0].embedding == vector(saved[0].model, IDS[0], 8, normalized=False)
