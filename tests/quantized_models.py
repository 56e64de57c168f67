"""Small models in 4 bits, and the plain models that quantised ones stand for."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from quantized_files import import_bitsandbytes
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.1}


@torch.no_grad()
def in_fp8(model, ranks=1):
    """Each row is rounded under one scale, or under one on each rank that has a part of it."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            for rows in weight.chunk(ranks if "o_proj" in name or "down_proj" in name else 1, -1):
                scales = rows.abs().amax(-1, keepdim=True) / 448
                rows.copy_((rows / scales).to(torch.float8_e4m3fn).float() * scales)
    return model


def in_4_bits(model, folder, kind="nf4", skipped=(), double=True, storage="uint8", device="cpu"):
    import_bitsandbytes()
    model.save_pretrained(folder)
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_quant_storage=storage,
        llm_int8_skip_modules=["lm_head", *skipped],
    )
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map=device)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # where it would compute in bf16
            module.support_avx512bf16_for_cpu = False
    return model


def with_qlora(model, **settings):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        options = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False, **settings}
        return get_peft_model(model, LoraConfig(**options)).eval()
