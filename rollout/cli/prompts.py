"""The input of `rollout generate`: from its lines to the arguments of the engine's calls."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import logging
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout.common import checks
from rollout.common.jsonl import read_lines
from rollout.common.modalities import MEDIA_ARGUMENTS, media_of
from rollout.common.sampling_params import SamplingParams
from rollout.text.chat.messages import is_chat
from rollout.text.chat.options import read_options
from rollout.text.media.sources import media_list
from rollout.text.plain import from_json, unpadded

logger = logging.getLogger("rollout")

TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs")
_READING_OPTIONS = (*TEMPLATE_OPTIONS, "lora_path", *MEDIA_ARGUMENTS.values())  # that may stand beside a prompt
_PROMPT_FIELDS = ("prompt", "messages", "input_ids")
_MAX_SAMPLES = 1 << 16


@dataclass
class Job:
    """One line of the input."""

    line: int
    input: dict[str, Any] | None = None  # None if the line holds no object
    # Made of the line's content and not of its place, so that other lines can be mended, added or taken out.
    id: str = ""
    prompt: Any = None
    options: dict[str, Any] = field(default_factory=lambda: {"n": 1})
    error: str | None = None


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without nulls, with which tables fill their gaps, and with one name for the seed."""
    given = {name: value for name, value in options.items() if value is not None}
    if "sampling_seed" in given:
        if "seed" in given:
            raise ValueError("seed and sampling_seed are the same option; give one")
        given["seed"] = given.pop("sampling_seed")
    return given


def check_options(options: Mapping[str, Any]) -> None:
    """All that can be told without the model."""
    rest = {name: value for name, value in options.items() if name not in _READING_OPTIONS}
    if "lora_path" in options:
        checks.string("lora_path", options["lora_path"])
    checks.integer("n", rest.pop("n"), 1, _MAX_SAMPLES)
    checks.integer("seed", rest.pop("seed", 0))
    most = checks.integer("max_new_tokens", rest.pop("max_new_tokens", sys.maxsize), 0)
    least = SamplingParams.parse(rest, vocab_size=sys.maxsize).min_new_tokens
    if least > most:
        raise ValueError(f"min_new_tokens={least} is more than max_new_tokens={most}")


def read_jobs(path: Path, sampling: Mapping[str, Any], chat: bool) -> list[Job]:
    try:
        lines = read_lines(path.read_bytes(), str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    jobs = []
    seen: Counter[str] = Counter()
    for line in lines:
        try:
            job = Job(line.number, line.parse())
        except ValueError as error:
            job = Job(line.number, error=str(error))
        content = digest(job.input)
        seen[content] += 1
        job.id = digest([content, seen[content]])
        jobs.append(job)

    used = {name for job in jobs for name in job.input or ()}
    # "text" is SGLang's name for a prompt. Beside one of the others it is more likely a document or an answer.
    fields = ("text",) if "text" in used and used.isdisjoint(_PROMPT_FIELDS) else _PROMPT_FIELDS
    for job in jobs:
        if job.input is not None:
            try:
                prompt, job.options = _prompt(job.input, fields), _options(job.input, job.id, sampling)
                job.prompt = _as_chat(prompt, job.options) if chat else prompt
            except ValueError as error:
                job.error = str(error)
    if all(job.error for job in jobs):
        raise ValueError(f"no line of {path} can be run. Line {jobs[0].line}: {jobs[0].error}")
    options = {"n", "max_new_tokens", "max_tokens", "seed", *(one.name for one in dataclasses.fields(SamplingParams))}
    misplaced = ", ".join(sorted(used & options))
    if misplaced:
        logger.warning("These fields are only copied, since they are outside of sampling_params: %s", misplaced)
    return jobs


def _prompt(values: Mapping[str, Any], fields: tuple[str, ...]) -> Any:
    present = [name for name in fields if values.get(name) is not None]
    if not present:
        others = ", ".join(repr(name) for name, value in values.items() if value is not None) or "nothing"
        raise ValueError(f"it needs {' or '.join(map(repr, fields))}, and has {others:.200}")
    if len(present) > 1:
        raise ValueError(f"it has {' and '.join(map(repr, present))}; give one")
    name, prompt = present[0], values[present[0]]
    if name == "messages":
        prompt = from_json("'messages'", prompt) if isinstance(prompt, str) and prompt.startswith("[") else prompt
        if prompt != [] and not is_chat(prompt):
            raise ValueError(f"'messages' must be a list of chat messages, not {prompt!r:.40}")
    if name == "input_ids" and (not isinstance(prompt, list) or any(type(item) is not int for item in prompt)):
        raise ValueError(f"'input_ids' must be a list of token ids, not {prompt!r:.40}")
    if prompt in ("", []):  # once it is wrapped as a message, the engine cannot tell
        raise ValueError("the prompt is empty")
    return prompt


def _as_chat(prompt: Any, options: Mapping[str, Any]) -> Any:
    """A string as a user's message, after the line's media."""
    if not isinstance(prompt, str):
        return prompt
    parts = [{"type": kind} for kind, given in media_of(options).items() for _ in media_list(kind, given)]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": prompt}] if parts else prompt}]


def _options(values: Mapping[str, Any], job_id: str, sampling: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(sampling)
    if "seed" in options:
        options["seed"] = int(digest([options["seed"], job_id]), 16)
    beside = {name: values.get(name) for name in _READING_OPTIONS}
    for given in (_overrides(values.get("sampling_params")), beside):
        # A line that sets one variable of the template leaves the others as the flag has them.
        variables = read_options(options.get("chat_template_kwargs")) | read_options(given.get("chat_template_kwargs"))
        options |= given_options({**given, "chat_template_kwargs": variables or None})
    check_options(options)
    return options


def _overrides(given: Any) -> dict[str, Any]:
    """pandas writes an integer as a float if another row lacks it."""
    given = from_json("sampling_params", given)
    overrides = {} if given is None else checks.mapping("sampling_params", given)
    return {
        name: unpadded(value, from_pandas=True) if type(value) is float else value for name, value in overrides.items()
    }
