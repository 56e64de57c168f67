"""The generation engine for RL training of language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollout.common.limits import MAX_CALL_TOKENS, MAX_SAMPLES
from rollout.errors import OutOfMemoryError, StateError, UnsupportedError
from rollout.results import Rollouts
from rollout.version import __version__ as __version__

if TYPE_CHECKING:
    from rollout.api.engine import RolloutEngine
    from rollout.client.client import RolloutClient
    from rollout.server.openai.local import Session as Session  # not in `__all__`: it needs the server extra
    from rollout.text.chat.formatter import normalize_chat
    from rollout.training.logprobs import token_logprobs

__all__ = [
    "MAX_CALL_TOKENS",
    "MAX_SAMPLES",
    "OutOfMemoryError",
    "RolloutClient",
    "RolloutEngine",
    "Rollouts",
    "StateError",
    "UnsupportedError",
    "normalize_chat",
    "token_logprobs",
]

# The engine brings torch and transformers, which take seconds to import.
_LAZY = {
    "RolloutEngine": "rollout.api.engine",
    "RolloutClient": "rollout.client.client",
    "Session": "rollout.server.openai.local",
    "normalize_chat": "rollout.text.chat.formatter",
    "token_logprobs": "rollout.training.logprobs",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'rollout' has no attribute {name!r}")
