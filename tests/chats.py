"""Short ways to write chats, and the text that the engine makes of them."""

from tiny_tokenizers import byte_level

from rollout.text.chat.formatter import Formatter
from rollout.text.chat.messages import read_chat
from rollout.text.chat.options import read_options
from rollout.text.chat.rewrites import Chat
from rollout.text.chat.tools import read_tools
from rollout.text.template import template_source, template_variables

# Prints all that it is given, so that two chats with one text are the same to any template.
VERBATIM = (
    "{{ tools | tojson(sort_keys=true) }}{% for m in messages %}<|turn|>{{ m.role }} {{ m.tool_call_id }} {{ m.name }}"
    "{{ m.reasoning_content }}|{{ m.content + '' if m.content }}"
    "{% for call in m.tool_calls %}{{ call.id }}{{ call.function | tojson(sort_keys=true) }}{% endfor %}{% endfor %}"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(name, arguments, call_id=None):
    made = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return made if call_id is None else {"id": call_id, **made}


def calling(*calls, content=None, **more):
    return say("assistant", content, tool_calls=list(calls), **more)


def tool(name, **properties):
    described = {key: {"type": kind, "description": f"The {key}."} for key, kind in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def reads_variable(tokenizer, name):
    return name in template_variables(template_source(tokenizer))


class Renderer:
    def __init__(self, template):
        self.tokenizer = byte_level()
        self.tokenizer.chat_template = template
        self._formatter = Formatter(self.tokenizer)

    def __call__(self, messages, tools=None, **options):
        options = read_options(options)
        chat = self._formatter.fit(Chat(read_chat(messages)[0], read_tools(tools)), options)
        return self._formatter.render(chat, options)

    def by_transformers(self, messages, tools=None, **options):
        """Empty if the template raises."""
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools, tokenize=False, add_generation_prompt=True, **options
            )
        except Exception:
            return ""
