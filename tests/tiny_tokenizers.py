"""Two small tokenizers of the kinds that models ship, and a way to make a random model say a given text."""

import math

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIALS = ["<pad>", "<s>", "</s>", "<|turn|>"]
PAD, BOS, EOS, TURN = range(4)
WORDS = [" the", " cat", " sat", "answer", "END.", "\n\n", "12", '":']
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}[{{ tool.name }}]{% endfor %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ opening }}{% endif %}"
)


def byte_level():
    """As in GPT-2, Llama 3 and Qwen. One token holds a whole character and part of the next."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [splitter.pre_tokenize_str(word)[0][0] for word in WORDS]
    words.append(splitter.pre_tokenize_str("日本")[0][0][:4])
    backend = Tokenizer(_bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), words))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    return _wrap(backend)


def sentencepiece():
    """As in Llama 2 and Mistral: a space is part of the next word, and rare characters are spelt in byte tokens."""
    words = [word.replace(" ", "▁") for word in WORDS]
    alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + sorted(set("".join(words)))
    backend = Tokenizer(_bpe(alphabet, words, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return _wrap(backend)


def _bpe(alphabet, words, **options):
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    tokens = [*SPECIALS, *alphabet, *map("".join, merges)]
    return models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options)


def _wrap(backend):
    backend.add_special_tokens(SPECIALS)
    backend.add_tokens([AddedToken("<think>", special=False, normalized=False)])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def saying(ids):
    """Sampling options under which any model draws exactly these ids."""

    def dictate(logits, rows):
        forced = torch.full_like(logits, -math.inf)
        forced[range(len(rows)), [ids[len(row["output_ids"])] for row in rows]] = 0
        return forced

    return {"custom_logit_processor": dictate, "max_new_tokens": len(ids)}
