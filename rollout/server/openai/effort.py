"""`reasoning_effort` and `thinking` as variables of the chat template."""

from __future__ import annotations

from functools import partial
from typing import Any

from rollout.server.openai.parsing.dialect import Dialect
from rollout.server.openai.parsing.harmony import ANALYSIS

_SWITCHES = ("enable_thinking", "thinking")
_NO_EFFORT = "no such effort"


def _prompt(dialect: Dialect, options: dict[str, Any], /, **changes: Any) -> str | None:
    given = {name: value for name, value in options.items() if name != "continue_final_message"}
    return dialect.render(**{**given, "add_generation_prompt": True, **changes})


def _switches(dialect: Dialect, options: dict[str, Any], thinks: bool) -> dict[str, Any]:
    prompt = partial(_prompt, dialect, options)
    return {name: thinks for name in _SWITCHES if prompt(**{name: True}) != prompt(**{name: False})}


def with_thinking(dialect: Dialect, options: dict[str, Any], thinks: bool) -> dict[str, Any]:
    """The template's options for Anthropic's `thinking`. Without a switch, the model decides."""
    switches = _switches(dialect, options, thinks)
    for name in switches:
        if options.get(name) not in (None, thinks):
            raise ValueError(f"thinking disagrees with {name}={options[name]!r:.40} in chat_template_kwargs")
    if not (thinks or switches):
        opened = (_prompt(dialect, options) or "").rstrip().endswith(dialect.reasoning.opener)
        if opened or dialect.reasoning == ANALYSIS:
            raise ValueError("thinking cannot be disabled, since this model's chat template has no switch for it")
    return {**options, **switches}


def with_effort(dialect: Dialect, options: dict[str, Any], effort: str | float) -> dict[str, Any]:
    """The template's options. An effort that would not show in the prompt is refused."""
    prompt, thinks = partial(_prompt, dialect, options), effort != "none"
    switches = _switches(dialect, options, thinks)
    wanted = switches if switches and not thinks else {**switches, "reasoning_effort": effort}
    for name, value in wanted.items():
        if options.get(name) not in (None, value):
            raise ValueError(
                f"reasoning_effort is {effort!r}, but chat_template_kwargs has {name}={options[name]!r:.40}"
            )
    if "reasoning_effort" not in wanted:
        return {**options, **wanted}
    if dialect.reasoning == ANALYSIS and effort not in ("low", "medium", "high"):  # its template prints any word
        raise ValueError(f"reasoning_effort must be 'low', 'medium' or 'high' for this model, not {effort!r}")
    # A template that raises gives its own reason later. One may also take all that it does not know for its default.
    shown = prompt(**wanted)
    is_default = shown is not None and shown == prompt() == prompt(reasoning_effort=_NO_EFFORT)
    if is_default and f"effort: {effort}" not in str(shown).lower():
        hint = "; only 'none' has an effect, which turns reasoning off" if switches else ""
        raise ValueError(f"reasoning_effort is not supported as {effort!r} by this model's chat template{hint}")
    return {**options, **wanted}
