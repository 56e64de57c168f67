"""LLaMA-Factory's chat, API server and scoring on this engine. docs/llamafactory.md is the manual."""

from integrations.llamafactory.chat_model import ChatModel
from integrations.llamafactory.engine import RolloutChatEngine

__all__ = ["ChatModel", "RolloutChatEngine"]
