"""A model that can be made to play any family, and what a trainer would check of its sessions."""

import json
import re

import pytest
import requests
from families import TEMPLATES, tokenizer_with
from support import reference_logprobs, tiny_model
from tiny_tokenizers import ids_of
from tokenizers import AddedToken

ENDS = ["<|im_end|>", "<|eot_id|>", "<|user|>", "<turn|>", "<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>"]
OTHERS = ["<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<|END_RESPONSE|>"]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "d"}}}
TIDE = {"name": "tide", "description": "d", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TIDE}]
THOUGHT = "<think>\nhm \n\n</think>\n"
# No template would write it so.
CALL = '<tool_call>\n{"name":"tide",  "arguments":{"port":"Cork"}}\n</tool_call>'


def family_tokenizer():
    tokenizer = tokenizer_with("special")
    tokenizer.add_tokens([AddedToken(marker, special=True, normalized=False) for marker in ENDS + OTHERS], True)
    tokenizer.chat_template = TEMPLATES["qwen3"]
    return tokenizer


def family_model(tokenizer, seed):
    ends = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(ENDS)]
    return tiny_model(seed=seed, vocab_size=len(tokenizer), max_position_embeddings=2048, eos_token_id=ends)


def spelt(tokenizer, text):
    """A token for each character, which is not how the tokenizer would split " the" or " cat"."""
    pieces = re.findall("|".join([*map(re.escape, tokenizer.get_added_vocab()), "."]), text, re.DOTALL)
    return [token for piece in pieces for token in ids_of(tokenizer, piece)]


def saying(tokenizer, text):
    """Fields under which the model says this, and its own logprobs are reported all the same."""
    return {
        "custom_logit_processor": "dictate",
        "custom_params": {"ids": spelt(tokenizer, text)},
        "logprob_mode": "raw",
    }


def user(text):
    return {"role": "user", "content": text}


def fetch(url):
    response = requests.get(url, timeout=30)
    assert response.status_code == 200, response.text
    assert list(response.json()) == ["trajectories"]
    return response.json()["trajectories"]


def shown(tokenizer, trajectory):
    """Its text, with «» around what the model drew."""
    pairs = zip(trajectory["input_ids"], trajectory["loss_mask"], strict=True)
    text = "".join(f"«{tokenizer.decode([token])}»" if drawn else tokenizer.decode([token]) for token, drawn in pairs)
    return text.replace("»«", "")


def drawn(tokenizer, trajectory):
    return re.findall("«(.*?)»", shown(tokenizer, trajectory), re.DOTALL)


def assert_matches(models, trajectory):
    """Each drawn token has the logprob that the model of its version gives it after the ids before it."""
    assert list(trajectory) == ["input_ids", "loss_mask", "logprobs", "weight_versions"]
    ids = trajectory["input_ids"]
    expected = [[0.0, *reference_logprobs(model, ids[:1], ids[1:]).tolist()] for model in models]
    assert 1 in trajectory["loss_mask"]
    for index, (_, mask, logprob, version) in enumerate(zip(*trajectory.values(), strict=True)):
        if mask:
            assert logprob == pytest.approx(expected[version][index], abs=2e-4)
        else:
            assert (logprob, version) == (0, -1)


def events_of(response):
    """The names and the data of a stream's events."""
    found = [re.fullmatch("event: (.*)\ndata: (.*)", event) for event in response.text.strip().split("\n\n")]
    return [(event[1], json.loads(event[2])) for event in found]
