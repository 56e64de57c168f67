"""verl's agent loops, with tools and images."""

import asyncio
import re

import pytest
import torch
from support import reference_logprobs, tiny_model
from tiny_tokenizers import byte_level
from verl.experimental.agent_loop.agent_loop import DictConfigWrap, ToolListWrap
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.function_tool import FUNCTION_TOOL_REGISTRY, function_tool
from verl.utils.dataset.rl_dataset import RLHFDataset
from vision_models import picture, placeholder, reference, tiny_processor, tiny_vision_model

TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
CALL = re.escape('<tool_call>{"name":"double","arguments":{"x":') + "[1-9]" + re.escape("}}</tool_call>")


@function_tool
def double(x: int) -> str:
    """Doubles a number.

    Args:
        x: The number.
    """
    return f"<{2 * x}>"


def test_the_tool_loop_trains_on_the_tokens_that_were_sampled(make_trainer, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)  # whose configuration has no EOS
    tokenizer = byte_level()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    trainer = make_trainer(
        "rollout.response_length=400",
        "rollout.logprobs_mode=raw_logprobs",
        "rollout.multi_turn.max_assistant_turns=3",
        folder=tmp_path,
    )

    async def run():
        await trainer.step()
        configs = {"trainer_config": DictConfigWrap(trainer.config), "data_config": DictConfigWrap(trainer.config.data)}
        loop = ToolAgentLoop(
            server_manager=trainer.client,
            tokenizer=tokenizer,
            processor=None,
            dataset_cls=RLHFDataset,
            tools=ToolListWrap([FUNCTION_TOOL_REGISTRY["double"]]),
            **configs,
        )
        return await loop.run({"logprobs": True, "regex": CALL}, raw_prompt=[{"role": "user", "content": "Double."}])

    output = asyncio.run(run())
    text = tokenizer.decode(output.response_ids)
    asked, answered = re.findall(r'"x":(\d)', text), re.findall(r"<(\d+)>", text)
    assert len(asked) == 3
    assert answered == [str(2 * int(x)) for x in asked[:2]]
    expected = reference_logprobs(trainer.model, output.prompt_ids, output.response_ids)
    mask = torch.tensor(output.response_mask, dtype=torch.bool)
    assert (expected - torch.tensor(output.response_logprobs))[mask].abs().max() < 1e-4
    assert trainer.engine.stats()["cached_tokens"] > 0


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_images_survive_verls_patches_of_the_model(make_trainer, tmp_path, family):
    model, processor = tiny_vision_model(family), tiny_processor(family)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    images, completion = [picture(24, 16)], [5, 9]
    prompt, expected = reference(model, processor, f"w1 {placeholder(family)} w2", images, completion)
    trainer = make_trainer("rollout.logprobs_mode=raw_logprobs", folder=tmp_path)

    async def draw(ids, bias):
        params = {"logprobs": True, "max_tokens": 1, "logit_bias": bias}
        return await trainer.client.generate("id", prompt_ids=ids, sampling_params=params, image_data=images)

    async def run():
        await trainer.worker.update_weights(0)
        for index, token in enumerate(completion):
            output = await draw(prompt + completion[:index], {token: 100, model.config.image_token_id: 200})
            assert output.token_ids == [token]
            assert output.log_probs == pytest.approx([expected[index].item()], abs=1e-4)

    asyncio.run(run())
