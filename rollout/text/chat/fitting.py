"""Gives a chat the form in which a template shows all of it, or refuses it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any

from rollout.text.chat import rewrites
from rollout.text.chat.probes import Probes
from rollout.text.chat.rewrites import Chat, Rewrite
from rollout.text.chat.skeleton import Skeleton

# In the order in which they are applied. As few are used as will do.
_REPAIRS: tuple[Rewrite, ...] = (
    rewrites.fill_content,
    rewrites.join_text_parts,
    rewrites.complete_tools,
    rewrites.renumber_calls,
    rewrites.merge_system_messages,
    rewrites.split_content_from_calls,
    rewrites.split_calls,
    rewrites.null_empty_content,
)
# Under these, some families and some slips of the pen keep calls, results or tools in a message.
_FAMILY_KEYS = ("tool_call", "toolcalls", "toolCalls", "function_calls", "tool_responses", "tools", "functions")
_CACHED_PLANS = 4096
_SHORT = 64  # messages. A longer chat is not rendered with every combination of repairs


class Fitter:
    """For one template with one set of variables. The search is made once for each shape of chat."""

    def __init__(self, render: Callable[[Chat], str], source: str | None) -> None:
        """`source` is None for a tokenizer that formats chats in code."""
        self._render = render
        self._probes = {with_tools: Probes(render, with_tools) for with_tools in (False, True)}
        self._words = None if source is None else frozenset(re.findall(r"\w+", source))
        self._plans: dict[bytes, Sequence[Rewrite]] = {}

    def fit(self, chat: Chat) -> Chat:
        skeleton = Skeleton(chat, self._reads)
        key = hashlib.sha256(ascii(skeleton.chat).encode()).digest()
        plan = self._plans.get(key)
        if plan is None:
            probes = self._probes[bool(chat.tools)]
            plan = probes.rewrites_for(skeleton.chat)
            repairs = self._search(skeleton, _apply(plan, skeleton.chat))
            if repairs is None:
                if chat.has_calls and not probes.shows_calls():
                    raise ValueError("the chat has tool_calls, and the chat template has no place for them")
                return self._checked(skeleton, rewrites.fill_content(_apply(plan, chat)))
            self._check_family_keys(_apply([*plan, *repairs], chat))
            if len(self._plans) >= _CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[key] = [*plan, *repairs]
        return _apply(plan, chat)

    def _reads(self, key: Any) -> bool:
        return self._words is None or key in self._words or key in _FAMILY_KEYS

    def _check_family_keys(self, chat: Chat) -> None:
        for key in _FAMILY_KEYS:
            holders = [index for index, message in enumerate(chat.messages) if message.get(key)]
            if holders and self._render(chat) == self._render(rewrites.drop_key(key, chat)):
                raise ValueError(f"the chat template would drop {key!r} of message {holders[0]}")

    def _search(self, skeleton: Skeleton, chat: Chat) -> Sequence[Rewrite] | None:
        """The repairs under which nothing is lost. None if the template raises whatever is tried."""
        fewest: list[str] | None = None
        for repairs, repaired in _candidates(chat):
            faults = self._faults(skeleton, repaired)
            if faults is None:
                continue
            if not faults:
                return self._needed(repairs, skeleton, chat)
            # This is no repair like the others, since a template that raises at a system message has had its say.
            folded = rewrites.fold_system_messages(repaired)
            if "of message 0 " in faults[0] and self._faults(skeleton, folded) == []:
                return [*repairs, rewrites.fold_system_messages]
            if fewest is None or len(faults) < len(fewest):
                fewest = faults
        if fewest is not None:
            raise ValueError(f"the chat template would {fewest[0]}")
        return None

    def _needed(self, repairs: Sequence[Rewrite], skeleton: Skeleton, chat: Chat) -> Sequence[Rewrite]:
        for repair in tuple(repairs):
            others = [other for other in repairs if other is not repair]
            if others and self._faults(skeleton, _apply(others, chat)) == []:
                repairs = others
        return repairs

    def _faults(self, skeleton: Skeleton, chat: Chat) -> list[str] | None:
        try:
            text = self._render(chat)
        except Exception:  # a template is a program, and may raise anything
            return None
        return skeleton.faults(text)

    def _checked(self, skeleton: Skeleton, chat: Chat) -> Chat:
        """The template's own error for the real chat. It may also take that, and have raised only at the markers."""
        text = self._render(chat)
        for mark in skeleton.marks:
            if mark.text.strip() not in text:
                raise ValueError(f"the chat template would drop {mark.what}")
        return chat


def _candidates(chat: Chat) -> Iterator[tuple[Sequence[Rewrite], Chat]]:
    yield (), chat
    split = rewrites.split_calls(rewrites.split_content_from_calls(chat))  # which makes turns without content
    useful = [repair for repair in _REPAIRS if repair(chat) != chat or repair(split) != split]
    for size in range(1, len(useful) + 1):
        if len(chat.messages) > _SHORT and 1 < size < len(useful) - 1:
            continue
        for repairs in combinations(useful, size):
            yield repairs, _apply(repairs, chat)


def _apply(plan: Sequence[Rewrite], chat: Chat) -> Chat:
    for rewrite in plan:
        chat = rewrite(chat)
    return chat
