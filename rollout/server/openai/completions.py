"""/v1/completions"""

from __future__ import annotations

import codecs
from dataclasses import dataclass, field
from typing import Any

from rollout.api.generate import Reply
from rollout.api.intake import blame
from rollout.server.openai.context import check_length
from rollout.server.openai.handler import Handler, Json
from rollout.server.openai.host import Host
from rollout.server.openai.schema import CompletionRequest, as_batch
from rollout.text.pieces import special_ids


@dataclass
class _Choice:
    """How far a choice's text has come."""

    length: int = 0
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))

    def place(self, piece: bytes) -> int:
        """Where the next token starts. The parts of one character all start where it does."""
        if piece and piece[0] & 0xC0 != 0x80:  # it starts a character, so any unfinished one stays so
            self.length += len(self.decoder.decode(b"", final=True))
        start = self.length
        self.length += len(self.decoder.decode(piece))
        return start


class CompletionHandler(Handler[CompletionRequest]):
    id_prefix = "cmpl"
    reply_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, service: Host, body: CompletionRequest) -> None:
        super().__init__(service, body)
        if body.best_of not in (None, 1, self.n):
            raise ValueError("best_of is not supported; ask for n choices with their logprobs")
        self._given = as_batch(body.prompt)
        service.measure(len(self._given))
        check_length(service, self._given)
        special = body.add_special_tokens is not False
        for index, given in enumerate(self._given):
            with blame(index):
                self.prompts.append(service.engine.tokenize(given, add_special_tokens=special))
        if body.logprobs is not None:
            self.ask_for_logprobs(body.logprobs, of_prompt=bool(body.echo))
        skips = self.tokenizer is not None and self.sampling.get("skip_special_tokens", True)
        self._skipped = special_ids(self.tokenizer) if skips else frozenset()
        self._choices: dict[int, _Choice] = {}

    def content(self, index: int, reply: Reply, streaming: bool) -> Json:
        meta, echoed = reply["meta_info"], ""
        if index not in self._choices:
            echoed = self._echo(self._given[index // self.n])
            self._choices[index] = _Choice(length=len(echoed))
        choice = self._choices[index]
        text = echoed + reply.get("text", "")
        logprobs = None if self._body.logprobs is None else self._logprobs(choice, meta, echoed)
        return {"text": text, "logprobs": logprobs, **self.prompt_logprobs(meta)}

    def _echo(self, given: str | list[int]) -> str:
        if not self._body.echo:
            return ""
        return given if isinstance(given, str) else self._decode(given)

    def _decode(self, ids: list[int]) -> str:
        return "" if self.tokenizer is None else self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _shown(self, token: int) -> bytes:
        return b"" if token in self._skipped else self.piece(token)

    def _logprobs(self, choice: _Choice, meta: Json, echoed: str) -> Json:
        echo, count = self._body.echo, self._body.logprobs
        prompt, generated = meta["input_token_logprobs"] if echo else [], meta["output_token_logprobs"]
        entries = prompt + generated
        prompt_tops = meta.get("input_top_logprobs", []) if echo else []
        tops = prompt_tops + meta.get("output_top_logprobs", []) or [[]] * len(entries)
        offsets = _prompt_offsets([self.piece(token) for _, token, _ in prompt], echoed)
        return {
            "tokens": [self.spell(token) for _, token, _ in entries],
            "token_logprobs": [logprob for logprob, _, _ in entries],
            # The drawn token is always among them. Where two tokens have one spelling, the likelier stands.
            "top_logprobs": [
                None if entry[0] is None else self._by_spelling([*top[:count], entry])
                for entry, top in zip(entries, tops, strict=True)
            ],
            "text_offset": offsets + [choice.place(self._shown(token)) for _, token, _ in generated],
        }

    def _by_spelling(self, entries: list[list[Any]]) -> dict[str, float]:
        found: dict[str, float] = {}
        for logprob, token, _ in entries:
            found.setdefault(self.spell(token), logprob)
        return found


def _prompt_offsets(pieces: list[bytes], text: str) -> list[int]:
    """Counted from the end, because what a tokenizer adds to a text (a BOS, a space) comes at its start."""
    choice = _Choice()
    starts = [choice.place(piece) for piece in pieces]
    added = choice.place(b" ") - len(text)
    return [max(start - added, 0) for start in starts]
