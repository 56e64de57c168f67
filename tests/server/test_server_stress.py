"""Many requests, and strange ones."""

import asyncio
import dataclasses
import json
import os
import resource

import aiohttp
import hypothesis
import psutil
import pytest
import schemathesis
import serving
from plain_http import ODD_VALUES, Command, altered, assert_deliberate, assert_logprobs, events, request, stopped
from serving import until
from support import random_prompts

from rollout import RolloutClient
from rollout.common.modalities import MEDIA_ARGUMENTS
from rollout.common.sampling_params import SamplingParams
from rollout.server.openai import batch_routes
from rollout.server.openai import routes as openai
from rollout.server.returned import Returned
from rollout.server.routes import control, generation, info, rollouts, scoring
from rollout.server.vllm import generate as vllm_generate

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "10"))  # for each operation
# Not /awake, which stays open, nor the routes that open a path, a hub name, an address or a handle of the request's.
PARTS = control, generation, rollouts, scoring, info, openai, batch_routes, vllm_generate
FUZZED = {route.path_format for part in PARTS for route in part.router.routes}
FUZZED -= {"/awake"}
FUZZED |= {"/unload_lora_adapter", "/update_weight_version", "/get_weights_by_name", "/weights_checksum"}


@pytest.fixture(scope="module")
def command(saved, tmp_path_factory):
    flags = ["--max-batch-size=16", "--context-length=64"]  # so that nothing a fuzzer asks for takes long
    with Command(saved[0].folder, tmp_path_factory.mktemp("stress"), *flags, open_files=256) as command:
        yield command


@pytest.fixture
def client(command):
    with RolloutClient(command.ready().url) as client:
        yield client


@pytest.fixture
def http(command, client, saved):
    """Whatever the test does, the server must log no error, hold no page, and still be right."""
    serving.reset(client, saved[0])
    logged = len(command.log)
    yield command.ready()
    until(lambda: client.stats()["pages"]["held"] == 0)
    serving.reset(client, saved[0])
    command.ready().assert_serves(saved[0].model)
    assert "ERROR" not in command.log[logged:]
    assert "Traceback" not in command.log[logged:]


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_1024_requests_of_which_a_tenth_disconnect(http, command, saved, many_files):
    prompts, process = random_prompts(*[5 + index % 20 for index in range(1024)]), psutil.Process(command.process.pid)
    leaving, descriptors = [index for index in range(1024) if index % 20 in (0, 11)], process.num_fds()

    async def call(session, index):
        body = request(8, input_ids=prompts[index], stream=index % 2 == 1)
        if index in leaving:  # these cannot finish before they leave
            body.update(custom_logit_processor="dawdle")
            body["sampling_params"].update(max_new_tokens=40, custom_params={"seconds": 0.01})
        async with session.post("/generate", json=body) as response:
            assert response.status == 200
            return events(await response.read())[-1] if body["stream"] else await response.json()

    async def when(condition):
        await asyncio.to_thread(until, lambda: condition(*http.load()), 60)

    async def run():
        async with aiohttp.ClientSession(http.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            http.post("/pause_generation")
            calls = {index: asyncio.create_task(call(session, index)) for index in leaving[:40]}
            await when(lambda _, waiting: waiting == 40)
            http.post("/continue_generation")
            await when(lambda running, _: running == 40)
            http.post("/pause_generation", {"mode": "in_place"})
            calls |= {index: asyncio.create_task(call(session, index)) for index in range(1024) if index not in calls}
            await when(lambda *load: load == (40, 984))
            for index in leaving[::2]:
                calls[index].cancel()
            await when(lambda *load: load == (20, 1024 - 20 - len(leaving[::2])))
            for index in leaving[1::2]:  # and these while steps run
                asyncio.get_running_loop().call_later(index / 4000, calls[index].cancel)
            await asyncio.to_thread(http.post, "/continue_generation")
            return {index: await call for index, call in calls.items() if index not in leaving}

    before = http.get("/stats")["generated_tokens"]
    replies = asyncio.run(run())
    assert {reply["meta_info"]["finish_reason"]["length"] for reply in replies.values()} == {8}
    for index in list(replies)[::23]:
        assert_logprobs(saved[0].model, prompts[index], replies[index])
    until(lambda: http.load() == (0, 0) and process.num_fds() <= descriptors + 2)
    assert http.get("/stats")["generated_tokens"] - before < 8 * len(replies) + 20 * len(leaving)


def test_schemathesis_finds_no_500(http, client, saved):
    document = http.get("/openapi.json")
    for body in document["components"]["schemas"].values():
        for name in MEDIA_ARGUMENTS.values():  # which may be paths or URLs
            body.get("properties", {}).pop(name, None)
    schema = schemathesis.openapi.from_dict(document)
    operations = [result.ok() for result in schema.get_all_operations()]
    assert {operation.path for operation in operations} >= FUZZED

    for operation in (operation for operation in operations if operation.path in FUZZED):
        serving.reset(client, saved[0])  # the last one may have paused or released the engine

        @hypothesis.seed(0)
        @hypothesis.settings(
            max_examples=EXAMPLES, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
        )
        @hypothesis.given(hypothesis.strategies.one_of(cases(operation)))
        def fuzz(case):
            response = case.call(base_url=http.url, timeout=60)
            assert_deliberate(response.status_code, response.content, case.as_curl_command())

        fuzz()


def cases(operation):
    """Those that fit the document and, if there is anything to get wrong, those that do not."""
    modes = list(schemathesis.GenerationMode) if operation.body else [schemathesis.GenerationMode.POSITIVE]
    return [operation.as_strategy(generation_mode=mode) for mode in modes]


@pytest.mark.parametrize("path", ["/generate", "/rollout", "/iter_rollouts"])
def test_an_odd_value_in_any_field_of_a_good_request(http, path):
    """The document cannot list the sampling options, so schemathesis seldom gets as far as the engine's step."""
    options = [field.name for field in dataclasses.fields(SamplingParams)] + ["n", "max_new_tokens", "seed"]
    if path == "/generate":
        good, inner, fields = request(2, input_ids=[5, 6]), "sampling_params", generation.Generate.model_fields
    else:
        good = {"prompts": [[{"role": "user", "content": "a"}]], "sampling": {"max_new_tokens": 2}}
        inner, fields = "sampling", rollouts.Rollout.model_fields
        options = ["max_new_tokens", "seed", "rid", "tools", "chat_template_kwargs", "finish_groups", "prompt_indices"]
    bodies = [{**good, name: value} for name in fields if name not in MEDIA_ARGUMENTS.values() for value in ODD_VALUES]
    bodies += [{**good, inner: {**good[inner], name: value}} for name in options for value in ODD_VALUES]
    assert_each_is_served_or_refused(http, path, bodies)


def test_an_odd_value_at_any_depth_of_a_batch_that_comes_back(http):
    asked = {"top_logprobs_num": 1, "return_entropy": True, "return_candidates": True}
    columns = {"top_logprobs": [[[[7, -1.0]]]], "entropies": [[1.0]], "candidates": [[[7]]], "texts": ["a"]}
    good, bodies = altered(stopped(1, asked), **columns), []
    for value in ODD_VALUES:
        bodies += [{**good, name: value} for name in rollouts.ContinueRollout.model_fields]
        bodies += [
            altered(good, **{name: each}) for name in Returned.model_fields for each in (value, [value], [[value]])
        ]
        bodies += [stopped(**{name: value}) for name in ("max_new_tokens", "sampling", "lora_path")]
        bodies += [stopped(1, {name: value}) for name in ("n", "top_logprobs_num", "custom_logit_processor")]
    assert_each_is_served_or_refused(http, "/continue_rollout", bodies)


def assert_each_is_served_or_refused(http, path, bodies):
    statuses = set()
    for body in bodies:
        response = http.send("POST", path, data=json.dumps(body))
        assert_deliberate(response.status_code, response.content, body)
        statuses.add(response.status_code)
    assert {200, 400} <= statuses
