"""Regex, JSON-schema and EBNF constraints, through llguidance."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from itertools import compress, count
from typing import Any

import llguidance
from llguidance import LLExecutor, LLMatcher

from rollout.common.limits import MAX_GRAMMAR_OPTIONALS, MAX_SCHEMA_REFERENCES
from rollout.common.sandbox import check_cost

# With free whitespace, a weak model can fill its whole budget with it.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_LEXERS, _SAMPLES_PER_LEXER = 16, 64
_LEXER_SECONDS = 0.25  # for compiling all of a grammar's


class Matcher:
    """One sample's place in its grammar."""

    def __init__(self, compiled: LLMatcher, eos_ids: Sequence[int], executor: LLExecutor) -> None:
        self._compiled, self._eos_ids, self._executor = compiled, eos_ids, executor

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copied at the first use, so that a sample that waits takes no memory for it."""
        return self._compiled.deep_copy()

    def fill_masks(self, grammars: Sequence[Matcher], masks: Any) -> dict[int, ValueError]:
        from llguidance.numpy import fill_next_token_bitmask_par  # a trial's process starts sooner without NumPy

        matchers = [each._matcher for each in grammars]
        fill_next_token_bitmask_par(self._executor, list(zip(matchers, count())), masks)
        first, *others = self._eos_ids  # llguidance is told of only one
        cells = masks.view("uint8")
        for token in others:
            cells[:, token // 8] |= (cells[:, first // 8] >> first % 8 & 1) << token % 8
        return {line: _failure(matchers[line]) for line in compress(count(), map(LLMatcher.is_error, matchers))}

    def advance(self, grammars: Sequence[Matcher], tokens: list[int]) -> dict[int, ValueError | None]:
        eos_ids = self._eos_ids  # allowed only where the text is complete
        ended: dict[int, ValueError | None] = {line: None for line, token in enumerate(tokens) if token in eos_ids}
        going = [line for line in range(len(tokens)) if line not in ended] if ended else range(len(tokens))
        pairs = [(grammars[line]._matcher, tokens[line]) for line in going]
        taken = zip(going, self._executor.consume_token_par(pairs) if pairs else (), strict=True)
        return ended | {line: _failure(grammars[line]._matcher) for line, success in taken if not success}


def _failure(matcher: LLMatcher) -> ValueError:
    return ValueError(f"the constraint cannot be followed any further: {matcher.get_error():.2000}")


class _Vocabulary:
    """The model's ids as llguidance reads them.

    Left to itself, it takes any added token in angle brackets, such as <think>, for a special one, and then fails
    where a constraint spells it.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Sequence[int]) -> None:
        from llguidance import hf  # which imports transformers, too slowly for a trial's process

        known = set(tokenizer.get_vocab().values())
        self._own = hf.from_tokenizer(tokenizer, n_vocab=max(known) + 1, slices=[])
        known -= {*eos_ids, *(index for index, token in tokenizer.added_tokens_decoder.items() if token.special)}
        self.eos_token_id = eos_ids[0]
        # A token without bytes is never allowed.
        self.tokens = [self._own.decode_bytes([index]) if index in known else b"" for index in range(vocab_size)]
        self._byte_ids = {text[0]: index for index, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for text that a constraint leaves no choice about."""
        ids: list[int] = []
        for token in self._own.tokenize_bytes(text):
            if token < len(self.tokens) and self.tokens[token]:
                ids.append(token)
            else:
                ids += [self._byte_ids.get(byte, token) for byte in self._own.decode_bytes([token])]
        return ids


class _Lexers:
    """A grammar, compiled several times. A matcher's copies share its lexer and a lock, and so cannot run in parallel.

    Samples that are made together lie side by side in a step, and go to one thread, so they get the same lexer.
    """

    def __init__(self, compile: Callable[[], LLMatcher]) -> None:
        self._nth = cache(lambda index: compile())
        started = time.thread_time()
        self._nth(0)
        affordable = int(_LEXER_SECONDS / max(time.thread_time() - started, 1e-4))
        self._count = max(1, min(_MAX_LEXERS, len(os.sched_getaffinity(0)), affordable))
        self._taken = count()

    def take(self) -> LLMatcher:
        return self._nth(next(self._taken) // _SAMPLES_PER_LEXER % self._count)


class Grammars:
    """Keeps the constraints that it has compiled."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Sequence[int]) -> None:
        if not eos_ids:
            raise ValueError("a constraint needs an EOS token to end on, and the model declares none")
        self._eos_ids = eos_ids
        vocabulary = _Vocabulary(tokenizer, vocab_size, eos_ids)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary))
        self._executor = LLExecutor()  # threads that fill masks
        self._compiled = lru_cache(maxsize=256)(self._compile)

    def matcher(self, kind: str, source: str) -> Matcher:
        return Matcher(self._compiled(kind, source).take(), self._eos_ids, self._executor)

    def _compile(self, kind: str, source: str) -> _Lexers:
        _check_size(kind, source)
        check_cost(kind, try_grammar, kind, source, self._tokenizer.vocab_size)
        return _Lexers(partial(compile_grammar, kind, source, self._tokenizer))


def _check_size(kind: str, source: str) -> None:
    optionals = sum(map(source.count, ("?", "*", "{0", "{,", "(|", "|)")))
    if optionals > MAX_GRAMMAR_OPTIONALS:
        raise ValueError(f"{kind} has {optionals} optional parts, and the limit is {MAX_GRAMMAR_OPTIONALS}")
    references = len(set(re.findall(r'"\$ref"\s*:\s*"([^"]*)"', source)))
    if references > MAX_SCHEMA_REFERENCES:
        raise ValueError(f"{kind} refers to {references} definitions, and the limit is {MAX_SCHEMA_REFERENCES}")


def try_grammar(kind: str, source: str, vocab_size: int) -> None:
    compile_grammar(kind, source, _byte_tokenizer(vocab_size))


class _Bytes:
    """Enough of a vocabulary for a trial. It has as many ids as the real one, because a grammar can name them."""

    bos_token_id, eos_token_id = None, 256

    def __init__(self, vocab_size: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b""] * max(1, vocab_size - 256)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@lru_cache(maxsize=1)
def _byte_tokenizer(vocab_size: int) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes(vocab_size)), slices=[])


def compile_grammar(kind: str, source: str, tokenizer: llguidance.LLTokenizer) -> LLMatcher:
    try:
        if kind == "json_schema":
            grammar = LLMatcher.grammar_from_json_schema(source, defaults=JSON_STYLE)
        else:
            grammar = llguidance.grammar_from("regex" if kind == "regex" else "gbnf", source)
    except MemoryError:
        raise
    except Exception as error:  # the EBNF reader raises plain exceptions
        raise ValueError(f"{kind} is not valid: {error!s:.2000}") from error
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    matcher.compute_bitmask()  # some faults show only here
    if matcher.is_error():
        raise ValueError(f"{kind} is not valid: {matcher.get_error():.2000}")
    return matcher
