"""A server as other programs see it: a command, and plain HTTP."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
import serving
from processes import python_path
from serving import until
from support import random_prompts, reference_logprobs

PATIENCE = 120  # for a start on a loaded machine
PROMPT = random_prompts(40)[0]
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if name != "ROLLOUT_API_KEY"},
    "PYTHONPATH": python_path(serving.TESTS, Path(serving.TESTS).parent),
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
PROCESSORS = {**serving.PROCESSORS, "crash": "server.mishaps:crash", "hang": "server.mishaps:hang"}
ODD_VALUES = [
    True,
    -1,
    0,
    2,
    2**63,
    10**400,
    0.5,
    1e-45,
    1e300,
    float("nan"),
    float("-inf"),
    "",
    "a",
    "\0(",
    [],
    [None],
    [[]],
    [1],
    [[2**40]],
    ["a", 1],
    [{}],
    {},
    {"1": 1e30},
    {"²": None},
]


class Http:
    def __init__(self, url, key=None):
        self.url, self._headers = url, {} if key is None else {"Authorization": f"Bearer {key}"}

    def send(self, method, path, body=None, headers=None, **options):
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            headers = {**self._headers, **(headers or {})}
            return session.request(method, self.url + path, json=body, headers=headers, timeout=60, **options)

    def get(self, path):
        return _good(self.send("GET", path))

    def post(self, path, body=None):
        return _good(self.send("POST", path, body))

    def later(self, path, body=None):
        """A future of the response."""
        pool = ThreadPoolExecutor(1)
        future = pool.submit(self.send, "POST", path, body)
        pool.shutdown(wait=False)
        return future

    def refusal(self, path, body, status=400):
        response = self.send("POST", path, body)
        assert response.status_code == status, response.text
        return response.json()["error"]["message"]

    def load(self):
        [load] = self.get("/v1/loads?include=core")["loads"]
        return load["num_running_reqs"], load["num_waiting_reqs"]

    def start_slow(self, tokens=400, **fields):
        """A future of a request that has drawn some tokens, and takes seconds more."""
        before = self.get("/stats")["generated_tokens"]
        future = self.later("/generate", slow(tokens, **fields))
        until(lambda: self.get("/stats")["generated_tokens"] > before + 2)
        return future

    def assert_serves(self, model):
        assert_logprobs(model, PROMPT, self.post("/generate", request()))


def _good(response):
    assert response.status_code == 200, response.text
    return response.json() if response.content else None


def request(tokens=6, sampling=None, **fields):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True, **(sampling or {})}
    return {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True, **fields}


def slow(tokens=400, **fields):
    return request(tokens, {"custom_params": {"seconds": 0.02}}, **{"custom_logit_processor": "dawdle", **fields})


def stopped(rows=1, sampling=None, **remainder):
    """A body for /continue_rollout: a group that was aborted after its first token."""
    row = {"completion_ids": [7], "logprobs": [-1.0], "weight_versions": [0], "seeds": 1, "prompt_indices": 0}
    row["remainders"] = {"max_new_tokens": 2, "sampling": sampling or {}, "lora_path": None, "image_data": []}
    row["remainders"] |= remainder
    columns = {name: [value] * rows for name, value in {**row, "finish_reasons": "abort"}.items()}
    return {"batch": {"prompt_ids": [[5, 6]], "n": rows, **columns}}


def altered(body, **columns):
    return {**body, "batch": {**body["batch"], **columns}}


def events(content):
    """Of a whole stream, whose framing must be exact."""
    *frames, done, rest = content.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert all(frame.startswith(b"data: {") and b"\n" not in frame for frame in frames)
    return [json.loads(frame[6:]) for frame in frames]


def assert_deliberate(status, content, what):
    assert status < 500 or status == 503, (what, content)
    assert b'"type":"server_error"' not in content, (what, content)  # in a stream


def assert_survives_odd_values(http, path, good, names):
    http.post(path, good)
    for body in ({**good, name: value} for name in names for value in ODD_VALUES):
        response = http.send("POST", path, data=json.dumps(body))
        assert_deliberate(response.status_code, response.content, body)


def assert_logprobs(model, prompt, reply, temperature=1.0):
    triples = reply["meta_info"]["output_token_logprobs"]
    assert [triple[1] for triple in triples] == reply["output_ids"] != []
    expected = reference_logprobs(model, prompt, reply["output_ids"], temperature).tolist()
    assert [triple[0] for triple in triples] == pytest.approx(expected, abs=1e-4)


class Command:
    """`rollout serve` on a free port, in `folder`. It starts in the background, and cannot outlive the tests."""

    def __init__(self, model, folder, *flags, key=None, open_files=None):
        self._key, self._log = key, folder / "log"
        words = [sys.executable, "-m", "rollout", "serve", model, "--port=0", f"--owner-pid={os.getpid()}"]
        words += ["--device=cpu", *(f"--{name.replace('_', '-')}={n}" for name, n in serving.ENGINE_OPTIONS.items())]
        words += ["--logit-processors", *(f"{name}={path}" for name, path in PROCESSORS.items()), *flags]
        if open_files is not None:
            words = ["sh", "-c", f'ulimit -S -n {open_files} && exec "$@"', "sh", *words]
        with self._log.open("wb") as log:
            environment = ENVIRONMENT if key is None else {**ENVIRONMENT, "ROLLOUT_API_KEY": key}
            self.process = subprocess.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    def loading(self):
        return self._when(r"(http://\S+) answers 503")

    def ready(self):
        return self._when(r"Serving .* at (http://\S+)\n")

    def _when(self, pattern):
        until(lambda: re.search(pattern, self.log) or self.process.poll() is not None, PATIENCE)
        assert self.process.poll() is None, self.log
        return Http(re.search(pattern, self.log)[1], self._key)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
