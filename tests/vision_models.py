"""Small random vision-language models with their processors, and transformers' forward pass as the reference."""

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast
from zoo import HYBRIDS, remembering

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe", "idefics3", "smolvlm")
_WORDS = [f"w{index}" for index in range(200)]
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_SPECIAL = [
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    *_TILES,
]
_TEMPLATE = (
    "{% for message in messages %}w1 {% for part in message.content %}"
    "{% if part.type == 'image' %}PLACE{% else %}{{ part.text }} {% endif %}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}w2{% endif %}"
)
_TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def placeholder(family):
    return "<|vision_start|><|image_pad|><|vision_end|>" if family.startswith("qwen") else "<image>"


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def tiny_processor(family):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(_WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, unk_token="w0")
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    parts = {"tokenizer": tokenizer, "chat_template": _TEMPLATE.replace("PLACE", placeholder(family))}
    if family.startswith("qwen"):
        sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
        kind = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(family, "Qwen3VL")
        video = transformers.Qwen3VLVideoProcessor if kind == "Qwen3VL" else transformers.Qwen2VLVideoProcessor
        parts |= {"image_processor": transformers.Qwen2VLImageProcessor(**sizes), "video_processor": video()}
        return getattr(transformers, f"{kind}Processor")(**parts)
    # SmolVLM's own processor is this one with video, for which it needs more libraries.
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return transformers.Idefics3Processor(image_processor=images, image_seq_len=4, **parts)


def tiny_vision_model(family, seed=0, **overrides):
    token = {name: len(_WORDS) + index for index, name in enumerate(_SPECIAL)}
    tower = {"patch_size": 4, "hidden_size": 32, "intermediate_size": 48, "initializer_range": 0.2}
    if family.startswith("qwen"):
        tower |= {"depth": 2, "num_heads": 2} | {
            "qwen2_vl": {"embed_dim": 32, "hidden_size": 64},
            "qwen2_5_vl": {"out_hidden_size": 64, "window_size": 16, "fullatt_block_indexes": [1]},
            "qwen3_vl": {"out_hidden_size": 64, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        }.get(family, {"out_hidden_size": 64, "num_position_embeddings": 16})
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
        own = {"head_dim": 16} if family == "qwen3_vl" else {}
        if family.startswith("qwen3_5"):
            own = {**HYBRIDS[f"{family}_text"], "head_dim": 32}
            rope["partial_rotary_factor"] = 0.5
        settings = {
            "text_config": {**_TEXT, "rope_parameters": rope, **own},
            "image_token_id": token["<|image_pad|>"],
            "video_token_id": token["<|video_pad|>"],
            "vision_start_token_id": token["<|vision_start|>"],
            "vision_end_token_id": token["<|vision_end|>"],
        }
    else:
        tower |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
        settings = {"text_config": {**_TEXT, "model_type": "llama"}, "image_token_id": token["<image>"]}
        settings |= {"scale_factor": 2, "pad_token_id": None}
    config = AutoConfig.for_model(family, vision_config=tower, **{**settings, **overrides})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            else:
                parameter.normal_(0, 0.15)
    return remembering(model.eval())


def never_drawn(model):
    """A logit_bias against image and video tokens, for which transformers' forward pass would want pixels."""
    ids = (model.config.image_token_id, getattr(model.config, "video_token_id", None))
    return {"logit_bias": {token: -torch.inf for token in ids if token is not None}, "logprob_mode": "raw"}


@torch.no_grad()
def reference(model, processor, text, images, completion):
    """The prompt's ids, and the completion's logprobs."""
    inputs = dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))
    prompt = inputs["input_ids"][0].tolist()
    inputs["input_ids"] = torch.tensor([prompt + completion])
    del inputs["attention_mask"]
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).int()
    model.model.rope_deltas = None  # which Qwen's keep from their last call
    logits = model(**{name: value.to(model.device) for name, value in inputs.items()}, use_cache=False).logits
    return prompt, logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)[range(len(completion)), completion].cpu()
