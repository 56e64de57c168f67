"""A server on a thread, with a storage folder."""

import pytest
import serving
from openai_serving import on_a_thread

from rollout.server.openai import batch_lines, batches


@pytest.fixture(scope="module")
def shared(saved, tmp_path_factory):
    with on_a_thread(saved[0].folder, storage=tmp_path_factory.mktemp("storage")) as served:
        yield served


@pytest.fixture
def served(shared, saved, monkeypatch):
    monkeypatch.setattr(batches, "_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(batch_lines, "RETRY_SECONDS", 0.02)
    serving.reset(shared.engine, saved[0])
    return shared
