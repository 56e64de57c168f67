"""The source of a chat template: in a file, in a tokenizer, and which variables it reads."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes


def read_template(path: str) -> str:
    """From a Jinja file, or from a JSON file with the key "chat_template", such as a tokenizer_config.json."""
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
        # JSON that holds a template is valid Jinja too, and would be printed into every prompt.
        if path.endswith(".json") or re.match(r'\s*\{\s*"', template):
            template = _from_json(template)
        if all(node.name != "messages" for node in _parse(template).find_all(jinja2.nodes.Name)):
            raise ValueError("it holds no Jinja template that reads `messages`")
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template {path} cannot be used: line {error.lineno}: {error.message}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"the chat template {path} cannot be used: {error}") from None
    return template


def template_source(tokenizer: Any, name: Any = None, tools: Any = None) -> str | None:
    """The template that transformers would take, by `name` or for these tools. None if the tokenizer has none."""
    if name is not None and not isinstance(name, str):
        raise ValueError(f"chat_template must be a string, not a {type(name).__name__}")
    templates = getattr(tokenizer, "chat_template", None)
    if not isinstance(templates, dict):
        return name or templates
    name = name or ("tool_use" if tools and "tool_use" in templates else None)
    return templates.get("default") if name is None else templates.get(name, name)


@lru_cache(maxsize=64)
def template_variables(source: str) -> frozenset[str]:
    try:
        return frozenset(jinja2.meta.find_undeclared_variables(_parse(source)))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template failed: line {error.lineno}: {error.message}") from None


def _parse(source: str) -> jinja2.nodes.Template:
    # `generation` is a block tag that transformers adds.
    plain = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if 1"), source)
    return jinja2.Environment(extensions=[jinja2.ext.loopcontrols]).parse(plain)


def _from_json(text: str) -> str:
    values = json.loads(text)
    template = values.get("chat_template") if isinstance(values, dict) else None
    if isinstance(template, list):
        raise ValueError("it holds a list of templates; save the one to use in a file of its own")
    if not isinstance(template, str):
        raise ValueError('it is JSON without a Jinja template under "chat_template"')
    return template
