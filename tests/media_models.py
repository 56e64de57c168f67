"""Small random models that read video or audio, files for them, and transformers' forward pass as the reference."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np
import torch
import transformers
from support import OLD_TRANSFORMERS
from tokenizers.pre_tokenizers import ByteLevel
from vision_models import tiny_vision_model

_QWEN = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
_GEMMA3 = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA4 = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "video_token": "<|video|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}
# As in the real vocabularies, these join the text of an expansion to the prompt's.
_MERGES = [(".", "<"), ("Ġ", "<"), ("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("ĊĊ", "ĊĊ")]
_TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "bos_token_id": None,
    "eos_token_id": None,
}
_TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def placeholders(family):
    if family.startswith("qwen"):
        return {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
    if family == "gemma3":
        return {"image": "<start_of_image>"}
    return {kind: f"<|{kind}|>" for kind in ("image", "video", "audio")}


def media_processor(family):
    special = _QWEN if family.startswith("qwen") else _GEMMA3 if family == "gemma3" else _GEMMA4
    words = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), *map("".join, _MERGES)]
    vocab = {word: index for index, word in enumerate(words)}
    tokenizer = transformers.Qwen2Tokenizer(vocab, _MERGES, extra_special_tokens=special)
    places = "".join(f"{{% elif part.type == '{kind}' %}}{text}" for kind, text in placeholders(family).items())
    template = (
        "{% for message in messages %}{{ message.role[0] }}:{% for part in message.content %}"
        f"{{% if part.type == 'text' %}}{{{{ part.text }}}}{places}{{% endif %}}{{% endfor %}}{{% endfor %}}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    parts = {"tokenizer": tokenizer, "chat_template": template}
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(image_processor=images, image_seq_length=4, **parts)
    if family.startswith("gemma4"):
        sizes = {"patch_size": 2, "max_soft_tokens": 70, "pooling_kernel_size": 2}
        return transformers.Gemma4Processor(
            feature_extractor=transformers.Gemma4AudioFeatureExtractor(feature_size=16),
            image_processor=transformers.Gemma4ImageProcessor(**sizes),
            video_processor=transformers.Gemma4VideoProcessor(**sizes, num_frames=2),
            **parts,
        )
    kind = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(family, "Qwen3VL")
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 8192}}
    video = transformers.Qwen3VLVideoProcessor if kind == "Qwen3VL" else transformers.Qwen2VLVideoProcessor
    parts |= {"image_processor": transformers.Qwen2VLImageProcessor(**sizes), "video_processor": video(**sizes)}
    return getattr(transformers, f"{kind}Processor")(**parts)


processor_of = cache(media_processor)  # a test that changes one builds its own


@cache
def model_of(family, seed=0):
    """`gemma4` has what the small ones have, audio and inputs for each layer; `gemma4_large` is bidirectional."""
    ids = processor_of(family).tokenizer.convert_tokens_to_ids
    if family.startswith("qwen"):
        return tiny_vision_model(family, seed, **{f"{name}_id": ids(token) for name, token in _QWEN.items()})
    if family == "gemma3":
        config = transformers.Gemma3Config(
            text_config={**_TEXT, "query_pre_attn_scalar": 16},
            vision_config={**_TOWER, "intermediate_size": 48, "image_size": 16, "patch_size": 4},
            mm_tokens_per_image=4,
            **{f"{name}_index": ids(token) for name, token in _GEMMA3.items()},
        )
    else:
        small = family == "gemma4"
        text = {"hidden_size_per_layer_input": 8 * small, "vocab_size_per_layer_input": 320, "global_head_dim": 32}
        if OLD_TRANSFORMERS and not small:  # where no window applies within an image
            text["sliding_window"] = 72
        vision = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128}
        vision |= {"patch_size": 2, "pooling_kernel_size": 2, "use_clipped_linears": small, "standardize": not small}
        config = transformers.Gemma4Config(
            text_config={**_TEXT, **text, "use_bidirectional_attention": None if small else "vision"},
            vision_config={**_TOWER, **vision},
            audio_config={**_TOWER, "subsampling_conv_channels": [16, 8], "output_proj_dims": 24} if small else None,
            **{f"{name}_id": ids(token) for name, token in _GEMMA4.items() if name != "eoa_token"},
        )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter)) if parameter.ndim == 1 else parameter.normal_(0, 0.1)
        for name, buffer in model.named_buffers():  # which a checkpoint holds too
            if name.endswith(("put_min", "put_max", "std_bias", "std_scale")):
                buffer.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
    return model.eval()


def token_ids(model):
    """Of those that stand for features."""
    ids = {kind: getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
    return {kind: token for kind, token in ids.items() if token is not None}


def never_drawn(model):
    tokens = {*token_ids(model).values(), getattr(model.config, "boi_token_id", 0)}
    return {"logit_bias": dict.fromkeys(tokens, -torch.inf), "logprob_mode": "raw", "ignore_eos": True}


@torch.no_grad()
def reference(model, processor, text, completion, after=(), **media):
    """The prompt's ids, which go on with those `after`, and the completion's logprobs. `media` is for the processor."""
    inputs = dict(processor(text=[text], return_tensors="pt", **media))
    prompt = [*inputs["input_ids"][0].tolist(), *after]
    inputs["input_ids"] = torch.tensor([prompt + completion])
    del inputs["attention_mask"]
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(after) + len(completion)))
    model.model.rope_deltas = None  # which Qwen's keep from their last call
    logits = model(**inputs, use_cache=False).logits
    return prompt, logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)[range(len(completion)), completion]


def clip(frames, width=16, height=16, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (frames, height, width, 3), np.uint8)


def sound(seconds, rate=16000, seed=0):
    time, random = np.arange(round(seconds * rate)) / rate, np.random.default_rng(seed)
    return (0.3 * np.sin(2000 * (1 + seed) * time * (1 + time)) + random.normal(0, 0.05, len(time))).astype(np.float32)


def video_file(frames, fps=4, container="mp4", codec="libx264"):
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate=Fraction(fps))
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        for frame in (*(av.VideoFrame.from_ndarray(each, format="rgb24") for each in frames), None):
            output.mux(stream.encode(frame))
    return file.getvalue()


def audio_file(waveform, rate=16000, container="wav", codec="pcm_f32le"):
    """`waveform` is [samples] or [2, samples]."""
    layout = "mono" if waveform.ndim == 1 else "stereo"
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.atleast_2d(waveform), format="fltp", layout=layout)
        frame.sample_rate = rate
        for each in (frame, None):
            output.mux(stream.encode(each))
    return file.getvalue()
