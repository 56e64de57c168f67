"""What only the client has to get right. test_engine_or_client.py has what it shares with the engine."""

import asyncio
import multiprocessing
import pickle
import socket
import subprocess
import sys
import time
from contextlib import aclosing, contextmanager

import pytest
from plain_http import ENVIRONMENT, PROMPT, Http
from serving import until
from support import assert_matches
from tiny_tokenizers import byte_level, ids_of

from rollout import RolloutClient, StateError
from rollout.errors import ContextLengthError
from rollout.protocol.sockets import listen

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

SLOWLY = {"custom_logit_processor": "dawdle", "custom_params": {"seconds": 0.1}, "ignore_eos": True}
GUEST = """
import contextlib, gc, logging, os, random, resource, signal, sys, threading, warnings

def state():
    return (
        dict(os.environ), random.getstate(), [signal.getsignal(number) for number in signal.valid_signals()],
        sys.excepthook, threading.excepthook, sys.getswitchinterval(), gc.get_freeze_count(), list(sys.path),
        list(logging.root.handlers), logging.getLogger("rollout").level, resource.getrlimit(resource.RLIMIT_NOFILE),
        threading.active_count(), sorted(os.listdir("/proc/self/fd")),
    )

before = state()
from rollout import RolloutClient

with RolloutClient(sys.argv[1]) as client, client.awake():
    assert len(client.rollout(["the"], n=2, max_new_tokens=2).texts) == 2
    assert list(client.generate("the", {"max_new_tokens": 2}, stream=True))
    client.abort_request("early", within=10)
    assert not client.continue_rollout(*client.iter_rollouts(["the"], max_new_tokens=2, rid="early")).aborted_rows
    for call in (lambda: client.load_lora_adapter("a", "/nowhere"), lambda: client.score(["a"], image_data=[b"BM"])):
        with contextlib.suppress(ValueError):
            call()
try:
    RolloutClient.launch("/nowhere", api_key="key", enable_dp_attention=True)
except ValueError:
    pass
assert state() == before, [pair for pair in zip(before, state()) if pair[0] != pair[1]]
assert not {"torch", "transformers", "fastapi"} & sys.modules.keys()
"""
HOLDER = """
import os, sys
from rollout import RolloutClient

client = RolloutClient(sys.argv[1])
with client.awake():
    if os.fork():  # a data loader's worker, which outlives its parent
        print("awake", flush=True)
    sys.stdin.read()
    os._exit(0)
"""
CRAMPED = """
import asyncio, resource, sys
from rollout import RolloutClient

async def main(client):
    await asyncio.gather(*(client.async_rollout(["the"], max_new_tokens=1) for _ in range(64)))

resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
asyncio.run(main(RolloutClient(sys.argv[1])))
"""


def python(script, server):
    return [sys.executable, "-c", script, server.url]


@contextmanager
def forked(work):
    """Yields what `work` returned or raised in a forked child, which lives until the block ends."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        try:
            theirs.send(work())
        except Exception as error:
            theirs.send(error)
        time.sleep(600)

    child = context.Process(target=run, daemon=True)
    child.start()
    try:
        assert ours.poll(30)
        yield ours.recv()
    finally:
        child.kill()
        child.join()


def test_a_client_changes_nothing_in_its_host_and_needs_no_torch(server):
    result = subprocess.run(python(GUEST, server), env=ENVIRONMENT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "Unclosed" not in result.stderr


def test_get_tokenizer_is_the_servers(server):
    ours, theirs, chat = byte_level(), server.get_tokenizer(), [{"role": "user", "content": "the cat 日本<think>"}]
    assert theirs.apply_chat_template(chat) == ours.apply_chat_template(chat)
    assert (theirs.get_vocab(), theirs.special_tokens_map) == (ours.get_vocab(), ours.special_tokens_map)


def test_cache_prefix(server):
    text, seeds = "abcdefghij" * 4, server.state_dict()
    server.cache_prefix(text)
    assert server.state_dict() == seeds
    assert server.generate(text + "more", {"max_new_tokens": 1})["meta_info"]["cached_tokens"] == 32


def test_stream_text(server):
    dictation = {"custom_logit_processor": "dictate", "custom_params": {"ids": ids_of(byte_level(), "日本 🙂 END. no")}}

    async def read(sampling, most=None):
        pieces = []
        async with aclosing(server.stream_text("the", sampling)) as stream:
            async for piece in stream:
                pieces.append(piece)
                if len(pieces) == most:
                    break
        return pieces

    assert "".join(asyncio.run(read({**dictation, "stop": "END"}))) == "日本 🙂 "
    assert len(asyncio.run(read(SLOWLY, most=2))) == 2
    until(lambda: not server.stats()["running"], 5)
    with pytest.raises(ValueError, match="follows one sample"):
        asyncio.run(read({"n": 2}))


def test_an_event_may_span_many_reads(server):
    fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 320}
    chunks = list(server.generate(None, {"max_new_tokens": 2, "ignore_eos": True}, PROMPT * 3, stream=True, **fields))
    assert [len(chunk["meta_info"]["input_top_logprobs"]) for chunk in chunks] == [120, 120]


def test_a_pickled_copy_does_not_own_the_server(server, saved):
    with pickle.loads(pickle.dumps(server)) as copy:
        assert_matches(saved[0].model, copy.rollout([PROMPT], max_new_tokens=4))
    assert server.stats()["state"] == "ready"


def test_a_forked_child_may_call_and_cannot_stop_the_server(server, saved):
    def work():
        with server:
            return server.rollout([PROMPT], max_new_tokens=4)

    with forked(work) as batch:
        assert_matches(saved[0].model, batch)
        assert_matches(saved[0].model, server.rollout([PROMPT], max_new_tokens=4))


def test_a_forked_child_neither_reads_nor_holds_its_parents_stream(server):
    chunks = server.generate("the", SLOWLY, stream=True)
    with forked(lambda: next(chunks)) as error:
        assert isinstance(error, StateError)
        assert len(next(chunks)["output_ids"]) == 1
        chunks.close()
        until(lambda: not server.stats()["running"], 5)


def test_the_blocks_of_two_clients_nest(server, saved):
    with RolloutClient(server.url) as other:
        block = other.awake()
        with server.awake():
            block.__enter__()
        assert_matches(saved[0].model, server.rollout([PROMPT], max_new_tokens=4))
        block.__exit__(None, None, None)
    assert server.stats()["released"] == ["kv_cache"]


def test_a_client_that_dies_ends_its_block(server, saved):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python(HOLDER, server), env=ENVIRONMENT, **pipes) as holder:
        assert holder.stdout.readline() == b"awake\n"
        with server.awake():
            pass
        assert server.stats()["state"] == "ready"
        holder.kill()
        until(lambda: server.stats()["state"] == "released", 10)
    with server.awake():
        assert_matches(saved[0].model, server.rollout([PROMPT], max_new_tokens=4))


def test_calls_that_wait_do_not_block_the_one_that_frees_them(server):
    async def run():
        calls = asyncio.gather(*(server.async_rollout([PROMPT], max_new_tokens=1) for _ in range(150)))
        await asyncio.to_thread(until, lambda: server.stats()["waiting"] == 150)
        server.continue_generation()
        return await calls

    server.pause_generation()
    assert len(asyncio.run(run())) == 150


def test_too_few_file_descriptors_are_not_blamed_on_the_server(server):
    result = subprocess.run(python(CRAMPED, server), env=ENVIRONMENT, capture_output=True, text=True, check=False)
    assert "ConnectionError: each call in flight takes a file descriptor" in result.stderr


def test_an_accepted_connection_probes_a_silent_peer():
    """Else a machine that vanishes would keep its requests running and its blocks open."""
    with listen("127.0.0.1", 0) as port, socket.create_connection(port.getsockname()), port.accept()[0] as accepted:
        assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 60
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_code_is_not_sent(server):
    with pytest.raises(ValueError, match="is code, which a server does not take"):
        server.rollout(["the"], custom_logit_processor=lambda logits, rows: logits)


def test_an_address_without_a_server():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with RolloutClient(url) as client, pytest.raises(ConnectionError, match=f"{url} does not answer"):
            client.stats()
    with pytest.raises(ValueError, match="url must be like"):
        RolloutClient("localhost:30000")


def test_a_prompt_that_is_too_long_has_its_own_error(server):
    ids = [5] * (server.stats()["context_length"] + 1)
    with pytest.raises(ContextLengthError, match="more than the context length"):
        server.rollout([ids])
    body = Http(server.url).send("POST", "/generate", {"input_ids": ids}).json()
    assert (body["code"], body["error"]["code"]) == (400, "context_length_exceeded")
