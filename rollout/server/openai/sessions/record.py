"""One session's turns, as a tree: retries, edits and several choices branch off where they differ."""

from __future__ import annotations

import threading
from array import array
from dataclasses import dataclass, field
from typing import Any, TypedDict

from rollout.server.openai.sessions.fingerprints import Fingerprint
from rollout.text.chat.tools import Json

NO_VERSION = -1  # of a token that was given


class Trajectory(TypedDict):
    input_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    weight_versions: list[int]


@dataclass(eq=False, repr=False)
class Question:
    """What the choices of one request share. Each part holds only what is new since the turn that it names."""

    setting: bytes  # of all that shapes the prompt beside its messages
    after: Turn | None  # whose reply comes before `messages`
    messages: list[Fingerprint]
    parent: Turn | None  # whose ids come before `ids`: `after`, or else a turn that was cut off and is now continued
    ids: array[int]
    prefill: Json  # the start of the reply, if the request has one
    retried: list[Turn] = field(default_factory=list)  # aborted answers to the same messages


@dataclass(eq=False, repr=False)
class Turn:
    question: Question
    place: int  # of its reply in the chat
    ids: array[int] = field(default_factory=lambda: array("i"))
    logprobs: array[float] = field(default_factory=lambda: array("f"))
    versions: array[int] = field(default_factory=lambda: array("q"))
    reply: Fingerprint = field(default_factory=lambda: Fingerprint(b""))
    finish_reason: str | None = None
    can_go_on: bool = True  # from where it was cut off
    claimed: bool = False  # a request has gone on from it
    has_child: bool = False  # and that request was answered
    replaced: bool = False  # by a retry

    def all_ids(self) -> list[int]:
        parts, turn = [], self
        while True:
            parts += [turn.ids, turn.question.ids]
            if turn.question.parent is None:
                return array("i", b"".join(reversed(parts))).tolist()
            turn = turn.question.parent


class Record:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._turns: list[Turn] = []  # in the order in which they ended
        self._lock = threading.Lock()
        self.tokens = 0  # in its trajectories

    def matches(self, setting: bytes, messages: list[Fingerprint]) -> list[Turn]:
        """The turns whose chat, with their reply, begins these messages. The one to go on from is the last."""
        known_ids: dict[Turn | None, int] = {None: 0}  # by turn: how many of its chat's replies have our ids of calls
        for turn in self._snapshot():
            question = turn.question
            if question.setting != setting or question.after not in known_ids or turn.place >= len(messages):
                continue
            seen = [*question.messages, turn.reply]
            given = messages[turn.place + 1 - len(seen) : turn.place + 1]
            if all(map(Fingerprint.repeats, given, seen)):
                known_ids[turn] = known_ids[question.after] + (given[-1].call_ids == turn.reply.call_ids)
        # Different ids can spell one reply. Of those, the latest that no request has gone on from is taken.
        return sorted(filter(None, known_ids), key=lambda turn: (turn.place, known_ids[turn], not turn.claimed))

    def aborted_answers(self, question: Question) -> list[Turn]:
        def asked(question: Question) -> tuple[Any, ...]:
            return question.setting, question.parent, question.ids

        return [t for t in self._snapshot() if t.finish_reason == "abort" and asked(t.question) == asked(question)]

    def add(self, turn: Turn, prompt_tokens: int) -> None:
        question = turn.question
        with self._lock:
            appends = question.parent is not None and not question.parent.has_child
            self.tokens += len(turn.ids) + (len(question.ids) if appends else prompt_tokens)
            if question.parent is not None:
                question.parent.has_child = True
            for aborted in question.retried:
                aborted.replaced = True
            self._turns.append(turn)

    def trajectories(self) -> list[Trajectory]:
        """A turn's first child goes on in its trajectory. Any other has it as context, so no token counts twice."""
        found: list[Trajectory] = []
        ends: dict[Turn | None, Trajectory] = {}
        for turn in self._snapshot():
            if turn.replaced and not turn.has_child:
                continue
            parent, given = turn.question.parent, turn.question.ids.tolist()
            trajectory = ends.pop(parent, None)
            if trajectory is None:
                trajectory = Trajectory(input_ids=[], loss_mask=[], logprobs=[], weight_versions=[])
                found.append(trajectory)
                given = given if parent is None else parent.all_ids() + given
            trajectory["input_ids"] += [*given, *turn.ids]
            trajectory["loss_mask"] += [0] * len(given) + [1] * len(turn.ids)
            trajectory["logprobs"] += [0.0] * len(given) + turn.logprobs.tolist()
            trajectory["weight_versions"] += [NO_VERSION] * len(given) + turn.versions.tolist()
            ends[turn] = trajectory
        return found

    def _snapshot(self) -> list[Turn]:
        with self._lock:
            return self._turns.copy()
