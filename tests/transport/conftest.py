import os

import pytest
import serving
from torch_sender import TorchSender, own_port

# Gloo would listen on whatever the host's name resolves to. Set on import, so that the shared server has it too.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def sender(server):
    return TorchSender(server.url)


class Spare:
    """A server of these tests' own, with an API key, which keeps its port when it is killed and started again."""

    def __init__(self, saved, port):
        self._saved, self._port, self.client = saved, port, None

    def start(self, **options):
        self.stop()
        options = {
            "api_key": "key",
            "device": "cpu",
            "logit_processors": {"linger": "transport.pace:linger"},
            **options,
        }
        self.client = serving.launch(self._saved.folder, pytest.MonkeyPatch(), port=self._port, **options)

    def stop(self):
        if self.client is not None:
            self.client.shutdown()
        self.client = None


@pytest.fixture(scope="session")
def spare(saved):
    with own_port() as port:
        spare = Spare(saved[0], port)
        yield spare
        spare.stop()


@pytest.fixture
def second(spare, saved):
    """A client of the spare server, ready on A."""
    if spare.client is None:
        spare.start()
    serving.reset(spare.client, saved[0])
    return spare.client
