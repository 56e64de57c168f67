"""Bodies and replies that are too large or too slow, on a server with a cap on its memory. And SGLang's last flags."""

import json
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from plain_http import PROMPT, Command, events, request, stopped
from serving import until, with_adapter

from rollout import RolloutClient

MB = 1 << 20
CONTEXT = 4096
FLAGS = f"""
    --context-length {CONTEXT} --max-body-seconds 5 --max-body-values 3000000 --max-reply-bytes {4 * MB}
    --max-queued-bytes {100 * MB} --weight-version step-7 --max-loaded-loras 2 --max-lora-rank 4
    --logit-processors cumem=server.mishaps:tell_cumem
    --json-model-override-args {{"max_position_embeddings":{CONTEXT}}}
"""


@pytest.fixture(scope="module")
def command(saved, tmp_path_factory):
    with Command(saved[0].folder, tmp_path_factory.mktemp("limited"), *FLAGS.split()) as command:
        command.ready()
        process = psutil.Process(command.process.pid)
        cap = process.memory_info().data + 2048 * MB  # each thread's stack counts
        process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        yield command


@pytest.fixture
def http(command):
    return command.ready()


@contextmanager
def lightly(command, megabytes=250, seconds=4):
    """The server's processor time and not the clock's, which says more of the machine's load."""
    process, folder = psutil.Process(command.process.pid), Path(f"/proc/{command.process.pid}")
    (folder / "clear_refs").write_text("5")  # resets the peak
    memory, spent = process.memory_info().rss, sum(process.cpu_times()[:2])
    yield
    peak = int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) << 10
    assert peak - memory < megabytes * MB
    assert sum(process.cpu_times()[:2]) - spent < seconds


def repeated(item, size=60 * MB):
    return (item + b",") * (size // (len(item) + 1)) + item


def test_the_first_weights_have_the_given_version(http):
    assert http.post("/generate", request())["meta_info"]["weight_version"] == "step-7"


def test_nccl_is_set_as_sglangs_trainers_set_it_until_a_sender_says_otherwise(http):
    def setting():
        return http.refusal("/generate", request(custom_logit_processor="cumem"), 500).split()[-1]

    assert (setting(), http.get("/weight_sync")["cumem"]) == ("0", None)
    link = {"kind": "nccl", "address": "127.0.0.1", "port": 1, "rank": 1, "size": 2, "timeout": 1}
    for senders in (True, False):  # NCCL reads it once, so the second sender comes too late
        assert "NCCL needs a GPU" in http.refusal("/weight_sync/links", {"link": {**link, "cumem": senders}})
        assert (setting(), http.get("/weight_sync")["cumem"]) == ("None", True)


@pytest.mark.parametrize(
    ("path", "frame", "item", "message"),
    [
        ("/generate", b'{"input_ids":[%b]}', b"7", "context length"),
        ("/generate", b'{"input_ids":[%b]}', b"[%b]" % repeated(b"300", 50_000), "context length"),
        ("/v1/completions", b'{"prompt":[%b]}', b"300", "context length"),
        ("/generate", b'{"input_ids":[%b]}', b"[7]", "limit of"),
        ("/rollout", b'{"prompts":[%b]}', b'"a"', "entries"),
        ("/v1/chat/completions", b'{"messages":[%b]}', b"{}", "--max-body-values"),
        ("/pause_generation", b'{"junk":[%b]}', b"[%b]" % repeated(b"[]", 3000), "--max-body-values"),
        ("/abort_request", b"[%b]", b"[%b]" % repeated(b"0.5", 3000), "--max-body-values"),
        ("/generate", b'{"text":"%b"}', b"the cat " * 99, "context length"),
    ],
    ids=range(9),
)
def test_sixty_megabytes_get_a_quick_refusal(command, http, path, frame, item, message):
    with lightly(command):
        response = http.send("POST", path, data=frame % repeated(item))
    assert (response.status_code, message in response.json()["message"]) == (400, True), response.text


def test_many_keys(command, http):
    with lightly(command):
        assert "unknown keys" in http.refusal("/generate", {**request(), **dict.fromkeys(map(str, range(10**5)), 1)})


def test_each_bad_item_does_not_get_an_error_of_its_own(command, http):
    body = stopped()
    body["batch"]["completion_ids"] = [["a"] * 1000] * 2000
    with lightly(command):
        assert "completion_ids.0.0" in http.refusal("/continue_rollout", body)
        assert "characters" in http.refusal("/continue_rollout", stopped(1, json.dumps([[]] * 5_000_000)))


def test_many_at_once_leave_health_answering(command, http):
    body, waits, done = b'{"prompts":[%b]}' % repeated(b"[%b]" % repeated(b"0.5", 3000), 20 * MB), [], threading.Event()

    def watch():
        while not done.wait(0.02):
            start = time.monotonic()
            http.get("/health")
            waits.append(time.monotonic() - start)

    with ThreadPoolExecutor(9) as pool, lightly(command, seconds=10):
        watching, start = pool.submit(watch), time.monotonic()
        statuses = set(pool.map(lambda _: http.send("POST", "/generate", data=body).status_code, range(8)))
        done.set()
        watching.result()
    assert 503 in statuses <= {400, 503}
    assert max(waits) < max((time.monotonic() - start) / 2, 1)
    assert http.post("/tokenize", {"prompt": ["the cat"] * 50_000})["count"][-1] > 0  # their memory counts no more


def test_a_large_batch_is_read_and_answered_whole(http):
    ids = [[(row + place) % 250 for place in range(CONTEXT)] for row in range(100)]
    texts = http.post("/detokenize", {"tokens": ids})["text"]
    assert texts[::33] == [http.post("/detokenize", {"tokens": row})["text"] for row in ids[::33]]
    replies = http.post("/generate", request(40, {"n": 8, "temperature": 0}, top_logprobs_num=300))
    assert {len(row) for reply in replies for row in reply["meta_info"]["output_top_logprobs"]} == {300}
    assert [len(reply["output_ids"]) for reply in replies] == [40] * 8


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", request(1000, {"n": 1000})),
        ("/generate", request(100, {"n": 100, "ignore_eos": False}, top_logprobs_num=100)),
        ("/generate", request(0, {"n": 1000}, input_ids=[5] * 1000, logprob_start_len=0)),
        ("/generate", request(100, {"n": 100, "return_candidates": True})),
        ("/generate", request(2000, stream=True, coalesce=False)),
        ("/rollout", {"prompts": [PROMPT], "n": 10, "sampling": {"token_ids_logprob": [*range(100)]}}),
        ("/iter_rollouts", {"prompts": [[5] * 4000], "n": 4000, "sampling": {"max_new_tokens": 1}}),
        ("/continue_rollout", stopped(100, {"top_logprobs_num": 100}, max_new_tokens=100)),
        ("/v1/completions", {"prompt": "a", "n": 100, "max_tokens": 100, "logprobs": 100}),
    ],
    ids=range(9),
)
def test_a_reply_that_would_be_too_large_is_refused_before_the_work(http, path, body):
    steps = http.get("/stats")["steps"]
    assert "--max-reply-bytes" in http.refusal(path, body)
    assert http.get("/stats")["steps"] == steps


def test_what_only_may_grow_large_is_let_in(http):
    quickly = {"max_new_tokens": 4000, "stop_token_ids": [*range(300)]}
    assert len(http.post("/rollout", {"prompts": [PROMPT], "n": 200, "sampling": quickly})["seeds"]) == 200
    body = {"input_ids": PROMPT, "sampling_params": {**quickly, "n": 8, "top_p": 0.9, "return_candidates": True}}
    assert len(events(http.send("POST", "/generate", {**body, "stream": True, "coalesce": False}).content)) >= 8


def test_a_reply_whose_size_was_not_known_is_held_to_the_limit_too(http):
    with RolloutClient(http.url) as client, pytest.raises(ValueError, match="--max-reply-bytes"):
        client.rollout([PROMPT], n=64, max_new_tokens=80, ignore_eos=True, top_p=0.99999, return_candidates=True)


def connect(http, head):
    connection = socket.create_connection(("127.0.0.1", urlsplit(http.url).port), timeout=60)
    connection.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\n" + head)
    return connection


def test_a_body_that_trickles_is_given_up(http):
    with connect(http, b"Content-Length: 1000\r\n\r\n{") as connection:
        connection.settimeout(0.2)
        for _ in range(300):
            try:
                answer = connection.recv(1000)
                break
            except TimeoutError:
                connection.sendall(b" ")
    assert answer.startswith(b"HTTP/1.1 408")
    assert b"connection: close" in answer


def test_an_endless_header_loses_its_connection(command, http):
    def send_endlessly():
        for _ in range(500):
            connection.sendall(b"a" * MB)

    with lightly(command, 20), connect(http, b"Junk: ") as connection, pytest.raises(ConnectionError):
        send_endlessly()


def test_a_burst_of_commands_takes_few_threads(command, http):
    with RolloutClient(http.url) as client, ThreadPoolExecutor(300) as pool:
        process = psutil.Process(command.process.pid)
        before = process.num_threads()
        counts = pool.map(lambda rid: client.abort_request(str(rid)) or process.num_threads(), range(600))
        assert max(counts) <= before + 70


def test_the_adapter_that_was_used_longest_ago_makes_room(http, saved, tmp_path):
    with_adapter(saved[0].model).save_pretrained(tmp_path)

    def load(name, **fields):
        body = {"lora_name": name, "lora_path": str(tmp_path), **fields}
        return set(http.post("/load_lora_adapter", body)["loaded_adapters"])

    assert (load("a"), load("b"), load("b")) == ({"a"}, {"a", "b"}, {"a", "b"})
    http.post("/generate", request(lora_path="a"))
    assert load("c", pinned=True) == {"a", "c"}
    http.post("/generate", request(lora_path="a"))
    with RolloutClient(http.url) as client:
        client.load_lora_adapter("live", with_adapter(saved[0].model))
        assert set(client.stats()["adapters"]) == {"c", "live"}
    assert load("d", pinned=True) == {"c", "d"}
    assert "all pinned" in http.refusal("/load_lora_adapter", {"lora_name": "e", "lora_path": str(tmp_path)})


def test_an_adapter_of_too_high_a_rank_is_refused_by_every_way_in(http, saved, tmp_path):
    wide = with_adapter(saved[0].model, rank=8)
    wide.save_pretrained(tmp_path)
    by_tensors = {"lora_name": "c", "config_dict": {"r": 4, "rank_pattern": {"q_proj": 8}}, "serialized_tensors": ""}
    assert "--max-lora-rank" in http.refusal("/load_lora_adapter_from_tensors", by_tensors)
    with RolloutClient(http.url) as client:
        for source in (tmp_path, wide):
            with pytest.raises(ValueError, match=r"rank 8, over the limit of 4 \(--max-lora-rank"):
                client.load_lora_adapter("c", source)


def test_a_reader_that_stalls_holds_up_nobody_and_leaves_nothing(command, http):
    body = json.dumps(request(250, {"n": 8}, stream=True, top_logprobs_num=20)).encode()
    drawn = http.get("/stats")["generated_tokens"]
    with lightly(command, 60, seconds=20), connect(http, b"Content-Length: %d\r\n\r\n%b" % (len(body), body)):
        until(lambda: http.get("/stats")["generated_tokens"] == drawn + 2000, 120)  # as events, over 100 MB
        assert len(http.post("/generate", request())["output_ids"]) == 6
    assert http.load() == (0, 0)
