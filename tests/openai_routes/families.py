"""The real chat templates that TRL installs, on a tiny tokenizer that has their markers."""

import json
from pathlib import Path

import pytest
from tiny_tokenizers import byte_level
from tokenizers import AddedToken

from rollout.server.openai.parsing.dialect import CALL_FORMATS, REASONING_FORMATS, parser_for
from rollout.text.chat.formatter import normalize_chat

TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(Path(pytest.importorskip("trl", "1.20").__file__).with_name("chat_templates").glob("*.jinja"))
}
# TRL has no template with Mistral's older form, nor its rule for ids.
TEMPLATES["old_mistral"] = """{{ bos_token }}
{%- for m in messages %}
    {%- if m.role == 'tool' %}
        {%- if m.tool_call_id | length != 9 or not m.tool_call_id.isalnum() %}{{ raise_exception('bad id') }}{% endif %}
        {{- '[TOOL_RESULTS]' + m.tool_call_id + ':' + m.content + '[/TOOL_RESULTS]' }}
    {%- elif m.tool_calls %}
        {{- '[TOOL_CALLS] [' }}
        {%- for call in m.tool_calls %}
            {%- if call.id | length != 9 or not call.id.isalnum() %}{{ raise_exception('bad id') }}{% endif %}
            {{- (call.function | tojson)[:-1] + ', "id": "' + call.id + '"}' + ('' if loop.last else ', ') }}
        {%- endfor %}
        {{- ']' + eos_token }}
    {%- elif m.role == 'user' %}
        {{- (tools | tojson if tools and loop.first else '') + '[INST]' + m.content + '[/INST]' }}
    {%- else %}{{ m.content + eos_token }}{% endif %}
{%- endfor %}"""

# One template for each format.
FAMILIES = {
    "qwen3": "hermes",
    "qwen3_5_think": "qwen_xml",
    "llama3_1": "llama3",
    "old_mistral": "mistral_list",
    "mistral_medium_3_5": "mistral",
    "deepseekv3": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
    "deepseekv4_1_flash": "deepseek_v41",
    "glm4moe": "glm45",
    "glm4_7": "glm47",
    "gptoss": "harmony",
    "gemma4_v5": "gemma4",
}
FORMATS = [*CALL_FORMATS.values(), *REASONING_FORMATS.values()]
MARKERS = sorted({marker for each in FORMATS for marker in (*each.tags, *each.stops)})
TURN_ENDS = ["</s>", "<|im_end|>", "<|eot_id|>", "<｜end▁of▁sentence｜>", "<turn|>", "</assistant>"]
ASKED = [{"role": "user", "content": "Tide?"}]

PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "d"},
        "deep": {"type": "boolean", "description": "d"},
        "digits": {"type": "string", "description": "d"},
        "place": {"type": "object", "description": "d"},
        "text": {"type": "string", "description": "d"},
    },
    "required": ["digits"],
}
ARGUMENTS = {
    "count": 3,
    "deep": False,
    "digits": "12",
    "place": {"at": [1.5, True, None, 'é"']},
    "text": '  if a < b:\n\t{"c": "<think>\\"}\n',
}


def tool(name, parameters=None, **fields):
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters, **fields}}


TOOLS = [tool("get-tide.v2", PARAMETERS), tool("now")]
FUNCTIONS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
CALLS = [("get-tide.v2", ARGUMENTS), ("now", {})]


def tokenizer_with(markers):
    """They are "special" tokens, "added" ones, or plain "text"."""
    tokenizer = byte_level()
    if markers != "text":
        special = markers == "special"
        tokenizer.add_tokens([AddedToken(marker, special=special, normalized=False) for marker in MARKERS], special)
    return tokenizer


def written(tokenizer, calls=(), content="", reasoning=None, **options):
    """The model's own text for such a turn: what the template renders, less its prompt and the end of the turn."""
    made = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    turn = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": made}
    tools = TOOLS if "tools" in tokenizer.chat_template else None
    if "tool▁calls▁begin" in tokenizer.chat_template:
        tools = None
    chat, tools = normalize_chat(tokenizer, [*ASKED, turn], tools, {"add_generation_prompt": False})
    prompt, whole = (
        tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=asks, **options)
        for messages, asks in ((chat[:1], True), (chat, False))
    )
    prompt, whole = (text.partition("Tide?")[2] for text in (prompt, whole))
    if not whole.startswith(prompt):  # the template opens reasoning in a prompt, and leaves it out of the history
        opened = prompt.rstrip().endswith("<think>")
        shared = prompt.partition("<think>")[0].partition("<|channel>")[0].partition("</think>")[0]
        whole = whole.removeprefix(shared).removeprefix("<think>").removeprefix("</think>")
        whole = f"{reasoning or ''}</think>{whole}" if opened and "</think>" not in whole else whole
    text = whole.removeprefix(prompt)
    for end in TURN_ENDS:
        text = text.partition(end)[0]
    return text


def read(reading, text, cuts=(), cut=False):
    """The reasoning, the content and the calls, when the text arrives in these pieces."""
    reader, ends = parser_for(reading), [*cuts, len(text)]
    pieces = [text[start:end] for start, end in zip([0, *cuts], ends, strict=True)]
    deltas = [reader.read(piece, last=False) for piece in pieces[:-1]] + [reader.read(pieces[-1], cut=cut)]
    calls = [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.calls]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls
