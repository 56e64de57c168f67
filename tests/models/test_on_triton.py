"""Each kind of block on the GPU's kernels, which the interpreter runs where there is no GPU."""

import pytest
from serving import with_adapter
from support import gaps, random_prompts
from zoo import LARGE_GEMMA4, build, projections

MODELS = {
    "gemma4": ("gemma4_text", {}),
    "gemma4_large": ("gemma4_text", LARGE_GEMMA4),
    "gpt_oss": ("gpt_oss", {}),
    "glm4_moe_lite": ("glm4_moe_lite", {}),
    "lfm2": ("lfm2", {}),
    "nemotron_h": ("nemotron_h", {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_in_16_bits_with_fused_gemms(make_engine, name):
    family, overrides = MODELS[name]
    model = build(family, **overrides)
    options = {"attention_backend": "triton", "dtype": "float16", "max_running_requests": 2, "page_size": 16}
    engine = make_engine(model, **options)
    if name == "glm4_moe_lite":
        model = with_adapter(model, targets=projections(model))
        engine.load_lora_adapter("tuned", model)
    lora_path = "tuned" if name == "glm4_moe_lite" else None
    batch = engine.rollout(random_prompts(5), n=2, max_new_tokens=2, seed=0, lora_path=lora_path)
    assert gaps(model, batch).max() < 0.05
