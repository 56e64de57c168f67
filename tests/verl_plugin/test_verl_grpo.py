import pytest
from entry_point import HERE, train
from support import tiny_model
from tiny_tokenizers import EOS, byte_level


@pytest.mark.timeout(1500)  # ten processes each import verl
def test_verls_entry_point_learns_on_two_fsdp_ranks_that_form_one_engine(tmp_path):
    tiny_model("llama", eos_token_id=EOS).save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    steps = train(
        "cpu",
        f"actor_rollout_ref.model.path={tmp_path}",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=2",
        "actor_rollout_ref.rollout.temperature=0.9",
        "actor_rollout_ref.actor.optim.lr=1e-2",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=16",
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=16",
        f"reward.custom_reward_function.path={HERE / 'letters.py'}",
        "trainer.n_gpus_per_node=2",
        "trainer.total_training_steps=6",
    )
    rewards = [step["critic/score/mean"] for step in steps]
    assert len(rewards) == 6
    assert rewards[-1] > rewards[0] + 0.1
    assert all(step["training/rollout_probs_diff_valid"] for step in steps)
    assert max(step["training/rollout_probs_diff_max"] for step in steps) < 1e-4
