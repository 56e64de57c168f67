"""/v1/completions"""

from __future__ import annotations

import codecs
from collections import defaultdict
from typing import Any

from rollout.calls.generate import Reply
from rollout.calls.intake import blame
from rollout.server.openai.exchange import Exchange, Json, spell
from rollout.server.openai.schema import CompletionRequest
from rollout.server.service import Service


class _Offsets:
    """Where each token starts in the text that all the tokens spell."""

    def __init__(self) -> None:
        self._decoder, self._length = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def place(self, piece: bytes) -> int:
        start = self._length
        self._length += len(self._decoder.decode(piece))
        return start


class Completion(Exchange):
    id_prefix, reply_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionRequest) -> None:
        super().__init__(service, body)
        if body.best_of not in (None, self.n):
            raise ValueError("best_of is not supported; ask for n choices with their logprobs")
        self._body = body
        batched = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        self._given: list[Any] = list(body.prompt) if batched else [body.prompt]
        service.admit(len(self._given))
        for index, given in enumerate(self._given):
            with blame(index):
                self.prompts.append(service.engine.tokenize(given))
        if body.logprobs is not None:
            start = 0 if body.echo else -1
            self.options.update(return_logprob=True, top_logprobs_num=body.logprobs, logprob_start_len=start)
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)
        self._spaces: dict[int, str] = {}

    def content(self, index: int, reply: Reply, first: bool, streaming: bool) -> Json:
        text, given = reply.get("text", ""), self._given[index // self.n]
        if first and reply["output_ids"]:
            self._spaces[index] = self._lost_space(reply["output_ids"][0])
        if text:
            text = self._spaces.pop(index, "") + text
        if first and self._body.echo and self.tokenizer is not None:
            text = (given if isinstance(given, str) else self.tokenizer.decode(given)) + text
        return {"text": text, "logprobs": None if self._body.logprobs is None else self._logprobs(index, reply)}

    def _lost_space(self, token: int) -> str:
        """SentencePiece drops the space at the start of a text, but this text continues the prompt."""
        if self.tokenizer is None or not self.piece(token).startswith(b" "):
            return ""
        return " " if self.tokenizer.decode([token]).encode() == self.piece(token)[1:] else ""

    def _logprobs(self, index: int, reply: Reply) -> Json:
        meta = reply["meta_info"]
        entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
        tops = meta.get("input_top_logprobs", []) + meta.get("output_top_logprobs", []) or [[]] * len(entries)
        pieces = [self.piece(token) for _, token, _ in entries]
        return {
            "tokens": [spell(piece) for piece in pieces],
            "token_logprobs": [logprob for logprob, _, _ in entries],
            # The drawn token is always among them. Where two tokens have one spelling, the likelier stands.
            "top_logprobs": [
                None if entry[0] is None else self._by_spelling([*top, entry])
                for entry, top in zip(entries, tops, strict=True)
            ],
            "text_offset": [self._offsets[index].place(piece) for piece in pieces],
        }

    def _by_spelling(self, entries: list[list[Any]]) -> dict[str, float]:
        found: dict[str, float] = {}
        for logprob, token, _ in entries:
            found.setdefault(spell(self.piece(token)), logprob)
        return found
