from contextlib import ExitStack

import pytest
from factory import save_model
from llamafactory.chat import ChatModel as Reference

from integrations.llamafactory import ChatModel


@pytest.fixture(scope="session")
def args(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def ours(args):
    with ChatModel(args) as model:
        yield model


@pytest.fixture(scope="session")
def theirs(args):
    return Reference(args)


@pytest.fixture
def make_model():
    with ExitStack() as stack:
        yield lambda args, **options: stack.enter_context(ChatModel(args, **options))
