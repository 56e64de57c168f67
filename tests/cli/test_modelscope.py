"""ModelScope's own package, against a stand-in for its hub."""

import hashlib
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from support import assert_matches, random_prompts, tiny_model
from tiny_tokenizers import byte_level

from rollout.weights.hub import Hub

REPOSITORY = "/api/v1/models/org/tiny"


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        files = self.server.revisions.get(query.get("Revision"))
        status, body = 200, b""
        if files and url.path == f"{REPOSITORY}/repo/files":
            listed = [
                {
                    "Path": name,
                    "Name": name,
                    "Type": "blob",
                    "Size": len(data),
                    "Sha256": hashlib.sha256(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            body = json.dumps({"Code": 200, "Success": True, "Data": {"Files": listed}}).encode()
        elif files and url.path == f"{REPOSITORY}/repo":
            body = files[query["FilePath"]]
        else:
            status = 404
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The model at each revision."""
    models = {"master": tiny_model(seed=0), "v2": tiny_model(seed=1)}
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    server.revisions = {}
    for revision, model in models.items():
        model.save_pretrained(tmp_path / revision)
        byte_level().save_pretrained(tmp_path / revision)
        files = {path.name: path.read_bytes() for path in (tmp_path / revision).iterdir()}
        server.revisions[revision] = {**files, "pytorch_model.bin": b"not wanted"}
    for name, value in {
        "MODELSCOPE_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "MODELSCOPE_HOME": tmp_path / "home",
        "MODELSCOPE_CACHE": tmp_path / "cache",
        "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # or it asks which cloud it runs in
        "no_proxy": "*",
    }.items():
        monkeypatch.setenv(name, str(value))
    # A release that reads other variables must fail here, and not reach the real hub.
    resolve = socket.getaddrinfo

    def only_the_stand_in(host, port, *args, **options):
        assert (host, port) == server.server_address
        return resolve(host, port, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    from modelscope_hub import set_default_config

    set_default_config(None)  # it reads the variables once
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield models
        server.shutdown()


@pytest.mark.parametrize("revision", [None, "v2"])
def test_a_name_resolves_on_modelscope(hub, make_engine, tmp_path, revision):
    engine = make_engine("org/tiny", use_modelscope=True, revision=revision, download_dir=tmp_path / "downloads")
    assert_matches(hub[revision or "master"], engine.rollout(random_prompts(9), max_new_tokens=6))
    assert engine.tokenizer.chat_template == byte_level().chat_template
    assert list((tmp_path / "downloads").rglob("model.safetensors"))
    assert not list((tmp_path / "downloads").rglob("*.bin"))


def test_a_tokenizer_is_fetched_without_weights(hub):
    folder = Hub(None, modelscope=True).find_folder("org/tiny", weights=False)
    assert (folder / "tokenizer.json").exists()
    assert not (folder / "model.safetensors").exists()


def test_an_unknown_name(hub):
    with pytest.raises(ValueError, match=r"'org/other' is not a folder, and could not be fetched from ModelScope.*404"):
        Hub(None, modelscope=True).find_folder("org/other", weights=True)


def test_a_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(ValueError, match="pip install modelscope"):
        Hub(None, modelscope=True).find_folder("org/tiny", weights=True)
