"""Images on every route, to a server that may fetch from one host of this test's and read no file."""

import asyncio
import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
import serving
from plain_http import Http, altered, stopped
from transformers import AutoProcessor
from vision_models import picture, reference, tiny_processor, tiny_vision_model

IMAGE, TEXT = picture(20, 12), "w1 <image>w5 w2"
IMAGE.save(_buffer := io.BytesIO(), "PNG")
PNG = _buffer.getvalue()
DATA_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
MODEL = tiny_vision_model("idefics3")
SAMPLING = {"logit_bias": {str(MODEL.config.image_token_id): -1e9}, "logprob_mode": "raw"}


def chat(image):
    parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": "w5"}]
    return [{"role": "user", "content": parts}]


ROUTES = {
    "/generate": lambda image: {"text": TEXT, "image_data": image, "sampling_params": {"max_new_tokens": 1}},
    "/rollout": lambda image: {"prompts": [chat(image)], "sampling": {"max_new_tokens": 1}},
    "/iter_rollouts": lambda image: {"prompts": [chat(image)], "sampling": {"max_new_tokens": 1}},
    "/continue_rollout": lambda image: altered(stopped(image_data=[image]), prompt_ids=[[MODEL.config.image_token_id]]),
    "/logprobs": lambda image: {
        "prompt_ids": [[MODEL.config.image_token_id]],
        "completion_ids": [[5]],
        "image_data": [image],
    },
    "/tokenize": lambda image: {"prompt": chat(image)},
    "/v1/chat/completions": lambda image: {"messages": chat(image), "max_tokens": 1, "return_token_ids": True},
}


class RankService(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked += 1
        self.server.open.wait(15)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(PNG)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), RankService) as host:
        host.asked, host.open, host.url = 0, threading.Event(), f"http://127.0.0.1:{host.server_port}/a.png"
        host.open.set()
        threading.Thread(target=host.serve_forever, args=(0.05,), daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    MODEL.save_pretrained(folder)
    tiny_processor("idefics3").save_pretrained(folder)
    IMAGE.save(folder / "a.png")
    return folder


@pytest.fixture(scope="module")
def client(folder, host):
    options = {"allowed_media_domains": [f"127.0.0.1:{host.server_port}"], "allowed_local_media_path": "None"}
    options["max_queued_requests"] = 32
    with serving.launch(folder, pytest.MonkeyPatch(), device="cpu", context_length=64, **options) as client:
        yield client


@pytest.fixture(scope="module")
def check(folder):
    """Compares a completion's logprobs with transformers', and returns the prompt's ids."""
    processor = AutoProcessor.from_pretrained(folder)

    def check(completion, logprobs):
        prompt, expected = reference(MODEL, processor, TEXT, [IMAGE], completion)
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        return prompt

    return check


def test_the_descriptions(client):
    http = Http(client.url)
    assert http.get("/model_info")["has_image_understanding"] is True
    assert http.get("/server_info")["allowed_local_media_path"] is None


def test_the_client_sends_each_kind_of_image(client, folder, host, check):
    kinds = [IMAGE, PNG, folder / "a.png", DATA_URL, base64.b64encode(PNG).decode(), host.url, {"url": IMAGE}]
    bare = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "w5"}]}]
    chats, options = [*map(chat, kinds[:-1])], {"max_new_tokens": 2, **SAMPLING}
    for batch in (
        client.rollout([TEXT] * len(kinds), image_data=kinds, **options),
        asyncio.run(client.async_rollout([*chats, bare], image_data=[*[None] * len(chats), [IMAGE]], **options)),
    ):
        for prompt, completion, logprobs in zip(batch.prompt_ids, batch.completion_ids, batch.logprobs, strict=True):
            assert prompt == check(completion, logprobs)
    assert chats[0] == chat(IMAGE)
    assert client.tokenize(chat(IMAGE)) == client.tokenize(TEXT, image_data=PNG) == prompt
    check([5, 6], client.logprobs([prompt], [[5, 6]], image_data=[IMAGE])[0])
    check([5, 6], asyncio.run(client.async_logprobs([prompt], [[5, 6]], image_data=[IMAGE]))[0])
    call = {"prompt": TEXT, "sampling_params": options, "image_data": IMAGE, "return_logprob": True}
    for reply in (list(client.generate(**call, stream=True))[-1], asyncio.run(client.async_generate(**call))):
        check(reply["output_ids"], [triple[0] for triple in reply["meta_info"]["output_token_logprobs"]])


def test_images_go_on_with_their_batch_and_travel_once(client, folder, make_engine, check):
    call = {"n": 2, "max_new_tokens": 3, "image_data": [IMAGE], "rid": "early", **SAMPLING}
    for begins in (client, make_engine(str(folder), context_length=64)):
        begins.abort_request("early", within=10)
        batch = client.continue_rollout(begins.rollout([TEXT], **call))
        for completion, logprobs in zip(batch.completion_ids, batch.logprobs, strict=True):
            assert completion
            check(completion, logprobs)
    client.abort_request("early", within=10)
    body = {"prompts": [TEXT], "n": 3, "sampling": {"image_data": [DATA_URL], "rid": "early"}}
    assert Http(client.url).send("POST", "/rollout", body).text.count(DATA_URL) == 1


def test_an_openai_chat_counts_the_images_tokens(client, host, check):
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0) as caller:

        def create(image, extra=(), **options):
            extra = {**SAMPLING, **dict(extra)}
            return caller.chat.completions.create(model="default", messages=chat(image), extra_body=extra, **options)

        reply = create(DATA_URL, {"return_token_ids": True}, max_tokens=3, logprobs=True)
        [choice] = reply.choices
        prompt = check(choice.token_ids, [token.logprob for token in choice.logprobs.content])
        assert choice.prompt_token_ids == prompt
        assert create(DATA_URL, {"input_ids": prompt}, max_tokens=1).usage.prompt_tokens == len(prompt)

        before, usage = host.asked, create(host.url, n=2).usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), 2 * (64 - len(prompt)))
        assert host.asked == before + 1
        for asked in ("include_usage", "continuous_usage_stats"):
            chunks = create(DATA_URL, max_tokens=2, stream=True, stream_options={asked: True})
            assert {chunk.usage.prompt_tokens for chunk in chunks if chunk.usage} == {len(prompt)}


@pytest.mark.parametrize("path", ROUTES)
def test_no_route_reads_what_the_flags_do_not_allow(client, folder, host, path):
    http, before = Http(client.url), host.asked
    for image in (str(folder / "a.png"), (folder / "a.png").as_uri()):
        assert "allowed_local_media_path" in http.refusal(path, ROUTES[path](image))
    assert "allowed_media_domains" in http.refusal(path, ROUTES[path](host.url.replace("127.0.0.1", "localhost")))
    assert host.asked == before


@pytest.mark.parametrize("path", ROUTES)
def test_a_slow_image_holds_up_no_other_request(client, host, path):
    http, before = Http(client.url), host.asked
    host.open.clear()
    with ThreadPoolExecutor() as pool:
        try:
            slow = http.later(path, ROUTES[path](host.url))
            serving.until(lambda: host.asked > before)
            assert pool.submit(http.get, "/health").result(5) == {"state": "ready"}
        finally:
            host.open.set()
    assert slow.result().ok


def test_a_request_whose_image_is_being_read_counts_as_waiting(client, host):
    http, before = Http(client.url), host.asked
    host.open.clear()
    try:
        slow = http.later("/rollout", {**ROUTES["/rollout"](host.url), "n": 32})
        serving.until(lambda: host.asked > before)
        assert "--max-queued-requests" in http.refusal("/generate", ROUTES["/generate"](DATA_URL), 503)
    finally:
        host.open.set()
    assert slow.result().ok
    http.post("/generate", ROUTES["/generate"](DATA_URL))
