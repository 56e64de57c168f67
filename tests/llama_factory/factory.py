"""Small checkpoints as LLaMA-Factory's users have them."""

import torch
from safetensors.torch import save_file
from support import tiny_model
from tiny_tokenizers import EOS, byte_level

GREEDY = {"do_sample": False, "max_new_tokens": 12}
HELLO = [{"role": "user", "content": "Hello"}]


def save_model(folder, generation=None, **overrides):
    model = tiny_model(**{"eos_token_id": EOS, **overrides})
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return {"model_name_or_path": str(folder), "template": "default", **GREEDY}


def save_value_head(folder):
    weight = torch.randn(1, 64, generator=torch.Generator().manual_seed(0))
    head = {"v_head.summary.weight": weight, "v_head.summary.bias": torch.tensor([0.5])}
    save_file(head, folder / "value_head.safetensors")


def greedy_ids(reference, messages=HELLO):
    engine = reference.engine
    prompt, _ = engine.template.encode_oneturn(engine.tokenizer, [*messages, {"role": "assistant", "content": ""}])
    return engine.model.generate(torch.tensor([prompt]), **GREEDY)[0, len(prompt) :].tolist()
