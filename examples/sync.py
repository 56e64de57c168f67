"""A training loop that keeps an engine on the newest weights, by one of the four ways there are.

python examples/sync.py direct    an engine in this process, with its own copy of the weights
python examples/sync.py shared    an engine in this process, on the trainer's own parameters
python examples/sync.py ipc       a server on the same GPU, by tensor handles (shared memory on the CPU)
python examples/sync.py nccl      a server on a second GPU, by broadcast (gloo on the CPU)
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

from rollout import RolloutClient, RolloutEngine
from weight_sync import WeightSync

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("way", choices=["direct", "shared", "ipc", "nccl"])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--url", help="a server that is already running, for ipc or nccl")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

if args.way in ("direct", "shared"):
    engine = RolloutEngine(model, share_weights=args.way == "shared")
elif args.url:
    engine = RolloutClient(args.url)
else:
    # NCCL refuses two ranks on one GPU. With a single GPU, the server takes the CPU, and the broadcast is gloo's.
    elsewhere = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    engine = RolloutClient.launch(args.model, dtype="float32", device=device if args.way == "ipc" else elsewhere)

with engine, WeightSync(model, engine, "direct" if args.way == "shared" else args.way) as sync:
    for _ in range(3):
        version = sync.push()
        with engine.awake():
            batch = engine.rollout(["The best thing about winter is"], n=4, max_new_tokens=8)

        tensors = batch.to_tensors(device)
        drawn, mask = tensors["completion_ids"], tensors["completion_mask"]
        logits = model(torch.cat([tensors["prompt_ids"], drawn], dim=1)).logits[:, -drawn.shape[1] - 1 : -1]
        logprobs = logits.log_softmax(-1).gather(-1, drawn[..., None])[..., 0] * mask
        gap = (logprobs - tensors["logprobs"]).abs().max().item()
        print(f"version {version}: the engine's logprobs are within {gap:.1e} of the trainer's")

        rewards = torch.tensor([float(len(text)) for text in batch.texts], device=device)  # longer words are better
        (-(rewards - rewards.mean()) * logprobs.sum(1)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
