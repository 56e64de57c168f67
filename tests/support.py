"""Small random models, and transformers' own forward pass as the reference."""

import random

import torch
import transformers
from packaging.version import Version
from transformers import AutoConfig, AutoModelForCausalLM

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 320
OLD_TRANSFORMERS = Version(transformers.__version__) < Version("5.11")  # as verl and LLaMA-Factory pin it
KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # Triton's interpreter is off where there is a GPU

if OLD_TRANSFORMERS:  # whose Mamba layers would each ask the hub for GPU kernels
    from transformers.integrations import hub_kernels

    hub_kernels._kernels_available = False


def tiny_model(family="qwen3", seed=0, **overrides):
    """fp32, with no EOS token. Weights are large enough that two seeds give clearly different logprobs."""
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**shape, **overrides}))
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start as ones and biases as zeros, which would hide a mix-up
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def random_prompts(*lengths, seed=0, vocab=VOCAB):
    generator = random.Random(seed)
    return [[generator.randrange(vocab) for _ in range(length)] for length in lengths]


@torch.no_grad()
def reference_logits(model, prompt, completion):
    """fp32 [len(completion), vocab] on the CPU: what each token of the completion was drawn from."""
    ids = torch.tensor([[*prompt, *completion]], device=next(model.parameters()).device)
    return model(ids)[0][0, len(prompt) - 1 : -1].float().cpu()


def reference_logprobs(model, prompt, completion, temperature=1.0):
    logprobs = (reference_logits(model, prompt, completion) / temperature).log_softmax(-1)
    return logprobs[range(len(completion)), completion]


def gaps(model, batch, temperature=1.0):
    """Every token's distance between the engine's logprob and the model's."""
    rows = zip(batch.prompt_ids, batch.completion_ids, batch.logprobs, strict=True)
    return torch.cat([(reference_logprobs(model, p, c, temperature) - torch.tensor(got)).abs() for p, c, got in rows])


def assert_matches(model, batch, temperature=1.0):
    assert gaps(model, batch, temperature).max() < 1e-4
