"""TRL applies the chat template itself, so its chats are first given the form that the template needs."""

from __future__ import annotations

from typing import Any

from rollout import normalize_chat


def template_options(trainer: Any) -> dict[str, Any]:
    template = getattr(trainer, "chat_template", None)  # TRL's own, where the tokenizer's does not suit tool calls
    return {**({"chat_template": template} if template else {}), **trainer.chat_template_kwargs}


_IMAGE_TYPES = ("image", "image_url")


def fit_chats(prompts: list[Any], trainer: Any) -> list[Any]:
    """Reward functions still get the dataset's chats, unless there are images."""
    reader, options = trainer.processing_class, template_options(trainer)
    fitted = [each if isinstance(each, str) else normalize_chat(reader, each, None, options)[0] for each in prompts]
    if _has_parts(fitted, _IMAGE_TYPES):  # TRL renders its list once more, to place them in its own pass
        prompts[:] = fitted
    return fitted


def check_images(prompts: list[Any], trainer: Any) -> None:
    """Through the public seam, TRL's own pass gets only the images of the dataset's columns."""
    if _has_parts(prompts, ("video", "video_url", "audio", "audio_url", "input_audio")):
        raise ValueError("a prompt has a video or audio part, which TRL's loss would not see")
    dataset = trainer.train_dataset if trainer.model.training else trainer.eval_dataset
    columns = getattr(dataset, "column_names", None)
    if isinstance(columns, list) and not {"image", "images"} & set(columns) and _has_parts(prompts, _IMAGE_TYPES):
        raise ValueError(
            "with rollout_func, TRL's loss does not see images that are inside the messages: "
            "put them in an 'images' column, or use use_rollout(trainer)"
        )


def _has_parts(prompts: list[Any], types: tuple[str, ...]) -> bool:
    contents = (message.get("content") for prompt in prompts if not isinstance(prompt, str) for message in prompt)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type") in types for part in parts)
