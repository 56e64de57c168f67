"""Nodes prove a shared secret, each to the other."""

import socket

import pytest
from core.harness import PATIENCE, in_thread

from rollout.client.child import Child
from rollout.common.secret import KEY_VARIABLE, SECRET_VARIABLE, find_secret
from rollout.distributed import rendezvous


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (KEY_VARIABLE, SECRET_VARIABLE):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def listener():
    with rendezvous.listen("127.0.0.1", 0) as listener:
        yield listener


def invitation(listener, secret):
    return rendezvous.Invitation(*listener.getsockname(), 2, secret, PATIENCE)


def test_only_a_node_with_the_secret_gets_a_rank(listener):
    accepted = in_thread(rendezvous.accept, listener, invitation(listener, "right"), lambda: None)
    for secret in ("", "wrong"):
        with pytest.raises(ValueError, match="it has another secret"):
            rendezvous.connect(invitation(listener, secret), 1)
    assert not accepted.done()
    with rendezvous.connect(invitation(listener, "right"), 1) as theirs, accepted.result(PATIENCE)[0] as ours:
        assert ours.getpeername() == theirs.getsockname()


def test_an_impostor_of_rank_0_is_left_and_learns_nothing_that_it_could_replay(listener):
    joining = in_thread(rendezvous.connect, invitation(listener, "the secret"), 1)
    with listener.accept()[0] as connection:
        connection.sendall(bytes(32))
        heard = connection.recv(88, socket.MSG_WAITALL)
        connection.sendall(b"\0" + heard[-32:])  # the node's own proof
        with pytest.raises(ValueError, match="could not prove"):
            joining.result(PATIENCE)
    assert b"the secret" not in heard

    accepted = in_thread(rendezvous.accept, listener, invitation(listener, "the secret"), lambda: None)
    with socket.create_connection(listener.getsockname()) as replay:
        replay.recv(32, socket.MSG_WAITALL)
        replay.sendall(heard)
        assert b"another secret" in replay.recv(500)
    with rendezvous.connect(invitation(listener, "the secret"), 1), accepted.result(PATIENCE)[0]:
        pass


def test_where_the_secret_comes_from(monkeypatch, tmp_path):
    own, file = find_secret(), tmp_path / ".cache/rollout/dist_secret"
    assert (find_secret(), len(own), file.stat().st_mode & 0o777) == (file.read_text(), 64, 0o600)
    file.chmod(0o644)
    with pytest.raises(ValueError, match="other users can read it"):
        find_secret()
    monkeypatch.setenv(KEY_VARIABLE, "key in the environment")
    assert (find_secret(), find_secret(api_key="key")) == ("key in the environment", "key")
    monkeypatch.setenv(SECRET_VARIABLE, "in the environment")
    assert (find_secret(api_key="key"), find_secret("given")) == ("in the environment", "given")


@pytest.mark.parametrize("given", [{}, {"api_key": "hidden"}, {"dist_secret": "hidden"}], ids=str)
def test_a_launched_node_0_has_a_secret_that_the_others_can_know(given):
    child = Child("unread", {"nnodes": 2, **given})
    child.stop()
    assert child._environment[SECRET_VARIABLE] == ("hidden" if given else find_secret())
    assert "hidden" not in " ".join(child._flags)
