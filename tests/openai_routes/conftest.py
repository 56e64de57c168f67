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


@pytest.fixture(scope="module")
def family_models():
    from agents import family_model, family_tokenizer

    tokenizer = family_tokenizer()
    return [family_model(tokenizer, seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def family_server(family_models):
    from agents import family_tokenizer

    with on_a_thread(family_models[0], family_tokenizer()) as served:
        yield served


@pytest.fixture
def qwen(family_server, family_models):
    """A server whose tokenizer has the markers of many families, and Qwen3's template until a test changes it."""
    from families import TEMPLATES

    engine = family_server.engine
    engine.tokenizer.chat_template = TEMPLATES["qwen3"]
    engine.pause_generation("abort")
    engine.update_weights_from_tensor(family_models[0].state_dict(), weight_version=0)
    engine.continue_generation()
    return family_server
