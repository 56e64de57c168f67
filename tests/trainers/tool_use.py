"""A policy with so few words, one of them a whole tool call, that it calls the tool by chance."""

from support import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl.chat_template_utils import qwen3_template

WORDS = ["<pad>", "<|im_end|>", "?", "user", "assistant", "tool", "a", "b", "c", "d"]
CALL_TEXT = '<tool_call>{"name": "look_up", "arguments": {"key": "a"}}</tool_call>'
END, CALL = 1, len(WORDS)
CHATS = [[{"role": "user", "content": text}] for text in ("a b c d", "d c b a", "a a b b", "c c d d")]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} "
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }} {% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<|im_end|>", chat_template=_TEMPLATE
    )
    made.add_tokens([CALL_TEXT])
    made.response_template = {**qwen3_template, "start_anchor": "assistant"}
    return made


def policy():
    return tiny_model(vocab_size=CALL + 1, eos_token_id=END, pad_token_id=0, initializer_range=0.03)


def parts(result="b c"):
    """For the trainer. In a completion, each call gets `tool b c <|im_end|>`, and then comes `assistant`."""

    def look_up(key: str) -> str:
        """Look a key up.

        Args:
            key: The key.
        """
        return result

    return {"tools": [look_up], "processing_class": tokenizer()}
