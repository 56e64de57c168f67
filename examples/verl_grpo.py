"""verl's GRPO: SmolLM2 learns to answer a sum correctly, and then to stop. It needs a GPU, but not FlashAttention.

python examples/verl_grpo.py [verl's overrides, such as actor_rollout_ref.model.lora_rank=16]
"""

import re
import sys
import tempfile
from pathlib import Path

SETTINGS = """
    actor_rollout_ref.rollout.name=rollout
    actor_rollout_ref.rollout.n=8
    actor_rollout_ref.rollout.tensor_model_parallel_size=1
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=32
    actor_rollout_ref.rollout.agent.num_workers=1
    actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct
    actor_rollout_ref.model.use_remove_padding=False
    +actor_rollout_ref.model.override_config.attn_implementation=sdpa
    actor_rollout_ref.actor.strategy=fsdp2
    actor_rollout_ref.actor.optim.lr=1e-5
    actor_rollout_ref.actor.ppo_mini_batch_size=4
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=32
    algorithm.adv_estimator=grpo
    data.train_batch_size=4
    data.max_prompt_length=64
    data.max_response_length=12
    data.dataloader_num_workers=0
    reward.num_workers=1
    trainer.n_gpus_per_node=1
    trainer.total_training_steps=12
    trainer.val_before_train=False
    trainer.logger=[console]
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
"""


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    """1 if the reply is one short sentence that ends with the sum."""
    return float(re.fullmatch(rf"[^.\n]*\b{ground_truth}\.?", solution_str.strip()) is not None)


def main() -> None:
    from datasets import Dataset  # not at the top, because verl's reward worker imports this file
    from verl.trainer import main_ppo

    system = {"role": "system", "content": "Be brief."}
    sums = [
        {
            "prompt": [system, {"role": "user", "content": f"What is {a}+{b}?"}],
            "data_source": "sums",
            "reward_model": {"ground_truth": str(a + b)},
        }
        for a in range(1, 10)
        for b in range(1, 10)
    ]
    with tempfile.TemporaryDirectory() as folder:
        Dataset.from_list(sums).to_parquet(data := f"{folder}/sums.parquet")
        files = [f"data.train_files={data}", f"data.val_files={data}", f"hydra.run.dir={folder}"]
        sys.argv[1:1] = [*SETTINGS.split(), *files, f"reward.custom_reward_function.path={Path(__file__).resolve()}"]
        main_ppo.main()


if __name__ == "__main__":
    main()
