"""One request of a session: its prompt, from the ids that were sampled, and the record of its choices."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from rollout.api.base import BaseEngine
from rollout.api.generate import Reply
from rollout.common.modalities import as_arguments
from rollout.server.openai.sessions.fingerprints import digest, fingerprint
from rollout.server.openai.sessions.record import Question, Record, Turn
from rollout.server.openai.sessions.splice import Render, splice
from rollout.text.chat.messages import is_parts, with_media
from rollout.text.chat.tools import Json
from rollout.text.media.sources import Media


class Exchange:
    """`setting` is all that shapes the prompt beside the messages. If `prefilled`, the reply continues the last one."""

    def __init__(
        self,
        record: Record,
        engine: BaseEngine,
        render: Render,
        messages: list[Json],
        media: Media,
        setting: Any,
        *,
        prefilled: bool,
        claims: bool,
    ) -> None:
        self._record, self._engine, self._render = record, engine, render
        self._messages, self._media, self._claims = messages, media, claims
        self._place = len(messages) - prefilled  # of the reply
        self._question = question = self._ask(digest(setting), messages[-1] if prefilled else {})
        question.retried = record.aborted_answers(question)
        self.prompt = [*(() if question.parent is None else question.parent.all_ids()), *question.ids]
        self._turns: dict[int, Turn] = {}
        self._deltas: defaultdict[int, list[Json]] = defaultdict(list)

    def _ask(self, setting: bytes, prefill: Json) -> Question:
        prints = [*map(fingerprint, with_media(self._messages, self._media))]
        turns = self._record.matches(setting, prints)
        cut_off = [turn for turn in turns if turn.place == self._place and turn.finish_reason != "stop"]
        if cut_off:  # and the prefill is its reply
            turn = cut_off[-1]
            if not turn.can_go_on:
                raise ValueError(
                    "the last message cannot be continued, since it was cut off in a marker, under a grammar "
                    "or among tool calls; ask again without it"
                )
            return Question(setting, turn.question.after, turn.question.messages, turn, array("i"), prefill)
        after, ids = next((turn for turn in reversed(turns) if turn.place < self._place), None), None
        if after is not None:
            after.claimed |= self._claims
            with suppress(ValueError):  # if the chat itself is at fault, it fails again below
                ids = splice(self._render, self._engine.tokenizer, self._messages, after.place, after.ids)
        if ids is None:
            after, ids = None, self._render(self._messages)
        start = 0 if after is None else after.place + 1
        return Question(setting, after, prints[start : self._place], after, self._spelt_out(ids, start), prefill)

    def _spelt_out(self, ids: list[int], start: int) -> array[int]:
        """With the tokens of the media from this message on, in place of their placeholders."""
        contents = (message.get("content") for message in self._messages[:start])
        earlier = Counter(part["type"] for content in contents if is_parts(content) for part in content or ())
        media = {kind: rest for kind, sources in self._media.items() if (rest := sources[earlier[kind] :])}
        return array("i", self._engine.tokenize(ids, **as_arguments(media)) if media else ids)

    def note(self, index: int, reply: Reply, delta: Json, can_go_on: bool) -> None:
        """What is new in a choice. It is recorded at its end, before its client can learn of that and ask again."""
        if index not in self._turns:
            self._turns[index] = Turn(self._question, self._place)
        turn, meta = self._turns[index], reply["meta_info"]
        turn.ids.extend(reply["output_ids"])
        turn.logprobs.extend(logprob for logprob, _, _ in meta["output_token_logprobs"])
        turn.versions.extend(meta["output_token_weight_versions"])
        self._deltas[index].append(delta)
        if meta["finish_reason"] is not None and turn.ids:
            turn.finish_reason, turn.can_go_on = meta["finish_reason"]["type"], can_go_on
            turn.reply = fingerprint(_joined([self._question.prefill, *self._deltas.pop(index)]))
            self._record.add(turn, len(self.prompt))


def _joined(deltas: list[Json]) -> Json:
    texts = {key: "".join(str(each.get(key) or "") for each in deltas) for key in ("content", "reasoning_content")}
    return {"role": "assistant", **texts, "tool_calls": [c for each in deltas for c in each.get("tool_calls", ())]}
