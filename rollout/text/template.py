"""A chat template in a file."""

import json
import re
from pathlib import Path

import jinja2
import jinja2.ext
import jinja2.nodes


def read_template(path: str) -> str:
    """From a Jinja file, or from a JSON file with the key "chat_template", such as a tokenizer_config.json."""
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
        # JSON that holds a template is valid Jinja too, and would be printed into every prompt.
        if path.endswith(".json") or re.match(r'\s*\{\s*"', template):
            template = _from_json(template)
        # `generation` is a block tag that transformers adds.
        plain = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if 1"), template)
        tree = jinja2.Environment(extensions=[jinja2.ext.loopcontrols]).parse(plain)
        if all(node.name != "messages" for node in tree.find_all(jinja2.nodes.Name)):
            raise ValueError("it holds no Jinja template that reads `messages`")
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template {path} cannot be used: line {error.lineno}: {error.message}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"the chat template {path} cannot be used: {error}") from None
    return template


def _from_json(text: str) -> str:
    values = json.loads(text)
    template = values.get("chat_template") if isinstance(values, dict) else None
    if isinstance(template, list):
        raise ValueError("it holds a list of templates; save the one to use in a file of its own")
    if not isinstance(template, str):
        raise ValueError('it is JSON without a Jinja template under "chat_template"')
    return template
