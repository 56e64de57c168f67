"""Which servers a sender can reach by NCCL. test_server_limits.py has the server's side."""

from types import SimpleNamespace

import pytest

from weight_sync.transport import cumem
from weight_sync.transport.staging import machine_name

HERE = machine_name()


@pytest.mark.parametrize(
    ("own", "servers", "reached"),
    [
        (None, [(HERE, None), (HERE, True), (HERE, False)], [True, True, False]),
        ("0", [(HERE, None), (HERE, True), (HERE, False)], [True, False, True]),
        (None, [("other", False), ("other", False)], [True, True]),
        (None, [("other", False), ("other", None), ("third", False)], [False, True, True]),
    ],
)
def test_ranks_on_one_machine_must_agree(monkeypatch, own, servers, reached):
    monkeypatch.delenv(cumem.VARIABLE, raising=False)
    if own is not None:
        monkeypatch.setenv(cumem.VARIABLE, own)
    servers = [SimpleNamespace(machine=machine, cumem=setting) for machine, setting in servers]
    assert [cumem.can_connect(server, servers) for server in servers] == reached
