"""A chat template in a file."""

import json
import re
from pathlib import Path

import jinja2
import jinja2.ext


def read_template(path: str) -> str:
    """From a Jinja file, or from a JSON file with the key "chat_template", such as a tokenizer_config.json."""
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
        if path.endswith(".json"):
            values = json.loads(template)
            template = values.get("chat_template") if isinstance(values, dict) else None  # type: ignore[assignment]
        if not isinstance(template, str) or "messages" not in template:
            raise ValueError("it holds no Jinja template that reads `messages`")
        # `generation` is a block tag that transformers adds.
        plain = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), template)
        jinja2.Environment(extensions=[jinja2.ext.loopcontrols]).parse(plain)
    except (OSError, ValueError, jinja2.TemplateSyntaxError) as error:
        raise ValueError(f"the chat template {path} cannot be used: {error}") from None
    return template
