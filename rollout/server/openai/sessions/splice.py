"""The ids that a chat template puts between the model's last sampled token and its next one.

The chat is tokenised twice, with two different marks in place of the model's turn. What the two have in common at
their end is what follows that turn, so nothing needs to be known about the template or searched for in its text.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, Protocol

from rollout.text.chat.messages import RESULT_ROLES
from rollout.text.chat.rewrites import with_fields
from rollout.text.chat.tools import Json
from rollout.text.pieces import piece_bytes, special_ids

_SYSTEM_ROLES = "system", "developer"
_END_OF_MESSAGE = b"<|eom_id|>"  # with which Llama 3 ends a call, where its template has <|eot_id|>


class Render(Protocol):
    def __call__(self, messages: list[Json], *, closed: bool = False) -> list[int]:
        """A `closed` chat has no opening of a next turn."""


def splice(
    render: Render, tokenizer: Any, messages: list[Json], place: int, sampled: Sequence[int]
) -> list[int] | None:
    """What follows `sampled`, which are the ids of `messages[place]`. None if the new messages cannot follow them."""
    before, turn, after = [*map(_brief, messages[:place])], messages[place], messages[place + 1 :]
    marks = _marks(tokenizer)

    def marked(before: list[Json], turn: Json, after: list[Json], closed: bool = False) -> tuple[list[int], list[int]]:
        """The ids up to the end of the mark, and those after it."""
        first, second = (render([*before, _stand_in(turn, mark), *after], closed=closed) for mark in marks)
        if first == second:
            raise ValueError("the chat template does not show the model's turn")
        end = len(first) - _common_length(first[::-1], second[::-1])
        return first[:end], first[end:]

    head, tail = marked(before, turn, after)
    # Some templates gather system messages at the top, or put a result between two calls.
    movable = (*_SYSTEM_ROLES, *(RESULT_ROLES if len(turn.get("tool_calls", ())) > 1 else ()))
    altered = [{**each, "content": f"?{each.get('content')}"} if each["role"] in movable else each for each in after]
    if altered != after and render([*before, _stand_in(turn, marks[0]), *altered])[: len(head)] != head:
        return None

    _, closer = marked([{"role": "user", "content": "?"}], {}, [], closed=True)  # of a turn that is only text
    if "tool_calls" in turn:
        _, written = marked(before, turn, [], closed=True)  # the rest of the call, which the model has written itself
        if closer and written[-len(closer) :] == closer:
            written = written[: -len(closer)]
        elif written and written[-1] in special_ids(tokenizer) and written[-1] not in sampled:
            written, closer = written[:-1], []  # calls have a closer of their own, and the model did not get to it
        else:
            closer = []
        if tail[: len(written)] != written:
            return None
        tail = tail[len(written) :]

    return tail[_already_drawn(tokenizer, sampled, tail, closer) :]


def _already_drawn(tokenizer: Any, sampled: Sequence[int], tail: list[int], closer: list[int]) -> int:
    """How much of the tail the model's own ending stands for. None of it, if the turn was cut off."""
    gap = len([*takewhile(lambda token: piece_bytes(tokenizer, token).isspace(), tail)])
    for count in range(len(closer) + 1, 0, -1):  # GLM has no closer, and ends with the next speaker's token
        if [*sampled[-count:]] == tail[gap : gap + count]:
            return gap + count
    # gpt-oss ends with <|return|>, which its template turns into <|end|> once the chat goes on.
    replaced = sampled[-1] in closer[gap : gap + 1] or piece_bytes(tokenizer, sampled[-1]) == _END_OF_MESSAGE
    return gap + 1 if closer and replaced else 0


@lru_cache(maxsize=8)
def _marks(tokenizer: Any) -> list[str]:
    """Digits, which tokenizers do not merge with the punctuation after them. A vocabulary of words may have none."""
    vocabulary = tokenizer.get_vocab()
    if "1" in vocabulary and "2" in vocabulary:
        return ["1", "2"]
    return sorted(word for word in vocabulary if word.isalnum() and word != tokenizer.unk_token)[:2]


def _stand_in(turn: Json, mark: str) -> Json:
    """The mark is the last thing that the model chose. Calls keep their names and ids, which results may show."""
    if "tool_calls" not in turn:
        return {"role": "assistant", "content": mark}
    *others, last = turn["tool_calls"]
    calls = [*(with_fields(call, arguments={}) for call in others), with_fields(last, arguments={"mark": mark})]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _brief(message: Json) -> Json:
    """Earlier turns count only by their shape. But a template may repeat the system message, or number the images."""
    if message["role"] == "assistant":
        return _stand_in(message, "?")
    is_kept = message["role"] in _SYSTEM_ROLES or not isinstance(message.get("content"), str)
    return message if is_kept else {**message, "content": "?"}


def _common_length(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))
