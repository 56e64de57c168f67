"""TRL's trainers on the packed pass take the same steps as on their own."""

import numpy as np
import pytest
import tool_use
import torch
from peft import LoraConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from training import EOS, PROMPTS, logged, policy
from transformers import TrainerCallback
from trl import GRPOTrainer, RLOOTrainer
from trl_training import assert_on_policy, trainer_for
from zoo import build

import rollout
from integrations.trl import merging, use_rollout

# Four groups a step, in four micro-batches. Plain SGD, because Adam would magnify rounding in a gradient near zero.
SIZES = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.05,
}


@pytest.fixture
def calls(monkeypatch):
    """The prompts of each packed pass that has gradients."""
    seen, run = [], rollout.token_logprobs

    def watched(model, prompts, *arguments, **options):
        result = run(model, prompts, *arguments, **options)
        seen.extend([{tuple(ids) for ids in prompts}] * torch.is_grad_enabled())
        return result

    monkeypatch.setattr(rollout, "token_logprobs", watched, raising=False)
    return seen


def assert_same_run(make, packed=True):
    """`make` gives a new trainer each time."""
    runs = []
    for setting in (False, packed):
        trainer = make()
        start = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        use_rollout(trainer, packed=setting)
        trainer.temperature *= 2  # which neither TRL's head nor the sampler follows
        trainer.train()
        change = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - start
        runs.append((logged(trainer, "loss"), logged(trainer, "grad_norm"), change))
    (losses, norms, change), (packed_losses, packed_norms, packed_change) = runs
    assert min(norms) > 0
    assert packed_losses == pytest.approx(losses, rel=1e-4, abs=1e-5)
    assert packed_norms == pytest.approx(norms, rel=1e-4)
    assert (packed_change - change).norm() <= 2e-4 * change.norm()


def ending_often():
    """Its completions differ in length, so that a wrong weight on a token would show."""
    model = policy()
    model.generation_config.eos_token_id = [EOS, *range(100, 160)]
    return model


@pytest.mark.parametrize(
    ("changes", "regroups"),
    [
        *(({"loss_type": name}, True) for name in ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo")),
        ({"loss_type": "vespo", "vllm_importance_sampling_mode": "token_truncate"}, True),
        ({"loss_type": "bnpo"}, False),
        ({"entropy_coef": 0.01}, False),
        ({"num_iterations": 2, "max_steps": 3, "top_k": 30, "temperature": 0.8}, True),
        ({"steps_per_generation": 8, "mask_truncated_completions": True, "gradient_checkpointing": True}, None),
    ],
    ids=str,
)
def test_the_same_losses_and_weights(tmp_path, calls, monkeypatch, changes, regroups):
    monkeypatch.setattr(merging, "_SHARE", 0 if regroups else 9)
    assert_same_run(
        lambda: trainer_for(
            tmp_path, model=ending_often(), prompts=[*PROMPTS, *map(str.upper, PROMPTS)], **{**SIZES, **changes}
        )
    )
    if regroups is not None:
        assert (max(map(len, calls)) == 1) == regroups


@pytest.mark.parametrize(
    ("changes", "passes"),
    [
        ({"loss_type": "grpo", "beta": 0.0, "gradient_checkpointing": True}, 2),
        ({"num_iterations": 2, "max_steps": 3, "top_k": 30, "temperature": 0.8}, 3),
        ({"steps_per_generation": 2}, 4),
    ],
    ids=str,
)
def test_micro_batches_that_fit_share_a_pass(tmp_path, calls, monkeypatch, changes, passes):
    monkeypatch.setattr(merging, "_SHARE", 9)
    assert_same_run(lambda: trainer_for(tmp_path, model=ending_often(), **{**SIZES, **changes}))
    assert len(calls) == passes


def test_a_pass_has_fewer_tokens_than_trls_would_have_cells():
    prompt, other = np.arange(100), np.arange(1, 101)
    parts = [merging.Samples([ids] * 4, [ids[:10]] * 4, None) for ids in (prompt, prompt, other)]
    assert [merging.fitting(parts, cells) for cells in (1, 239, 240, 426, 427)] == [1, 1, 2, 2, 3]


def test_after_an_epoch_that_ends_inside_an_optimizer_step(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_SHARE", 9)
    sizes = {**SIZES, "steps_per_generation": 3, "gradient_accumulation_steps": 2, "max_steps": 3}
    assert_same_run(lambda: trainer_for(tmp_path, prompts=PROMPTS[:3], **sizes))


def test_with_dropout_auto_changes_nothing(tmp_path):
    sizes = {**SIZES, "max_steps": 1}
    assert_same_run(lambda: trainer_for(tmp_path, model=policy(attention_dropout=0.3), **sizes), "auto")


def test_a_quantile_of_entropies_keeps_its_micro_batch(tmp_path, calls):
    """Siblings tie on their first token, so here rounding can change the step, and two runs cannot be compared."""
    trainer = trainer_for(tmp_path, top_entropy_quantile=0.5, **SIZES)
    use_rollout(trainer)
    trainer.train()
    assert max(map(len, calls)) > 1


@pytest.mark.parametrize(("kind", "lora"), [(GRPOTrainer, False), (GRPOTrainer, True), (RLOOTrainer, False)])
def test_with_a_kl_term(tmp_path, kind, lora):
    ending_often().save_pretrained(tmp_path / "policy")

    def make():
        extras = {"peft_config": LoraConfig(target_modules="all-linear", lora_alpha=64)} if lora else {}
        torch.manual_seed(0)
        return trainer_for(tmp_path, kind, str(tmp_path / "policy"), extras=extras, beta=0.5, **SIZES)

    assert_same_run(make)


def test_with_tool_masks(tmp_path, calls):
    trainers = []

    def make():
        parts = {"model": tool_use.policy(), "prompts": tool_use.CHATS, "extras": tool_use.parts()}
        trainers.append(trainer_for(tmp_path, **parts, max_completion_length=24, **{**SIZES, "learning_rate": 1.0}))
        return trainers[-1]

    assert_same_run(make)
    assert calls
    assert max(logged(trainers[-1], "tools/call_frequency")) > 0


def test_with_the_auxiliary_loss_of_experts(tmp_path, calls):
    assert_same_run(
        lambda: trainer_for(tmp_path, model=build("qwen3_moe", eos_token_id=EOS, router_aux_loss_coef=0.5), **SIZES)
    )
    assert calls


@pytest.mark.parametrize(
    "changes", [{}, {"bf16": True, "top_p": 0.9, "temperature": 0.7, "num_iterations": 2}], ids=str
)
def test_deterministic_training_is_on_policy_to_the_bit(tmp_path, changes):
    extras = {"peft_config": LoraConfig(target_modules="all-linear", lora_alpha=64)} if changes else {}
    trainer = trainer_for(tmp_path, extras=extras, per_device_train_batch_size=4, **changes)
    use_rollout(trainer, packed=True, deterministic=True)
    trainer.train()
    assert min(logged(trainer, "grad_norm")) > 0
    assert logged(trainer, "sampling/sampling_logp_difference/max") == [0.0] * 3
    assert logged(trainer, "sampling/importance_sampling_ratio/min") == [1.0] * 3


@pytest.mark.parametrize("how", ["named", "shared", "shared by a given engine"])
def test_an_adapter_that_the_engine_keeps_apart_is_not_exact(tmp_path, make_engine, how):
    trainer = trainer_for(tmp_path, extras={"peft_config": LoraConfig(target_modules="all-linear")}, max_steps=1)
    options = {"sync_options": {"adapter": "policy"}} if how == "named" else {"share_weights": True}
    if "given" in how:
        options = {"engine": make_engine(trainer.model, trainer.processing_class, deterministic=True, **options)}
    use_rollout(trainer, packed=True, deterministic=True, **options)
    with pytest.raises(ValueError, match="does not merge the adapter"):
        trainer.train()


class OwnInputs(GRPOTrainer):
    def _prepare_inputs(self, batch):
        inputs = super()._prepare_inputs(batch)
        return {**inputs, "advantages": 0 * inputs["advantages"]}


def test_a_subclass_prepares_its_own_inputs(tmp_path):
    trainer = trainer_for(tmp_path, **{**SIZES, "max_steps": 1})
    trainer.__class__ = OwnInputs
    use_rollout(trainer)
    trainer.train()
    assert logged(trainer, "grad_norm") == [0]


class Skipping(GRPOTrainer):
    def training_step(self, model, inputs, num_items_in_batch):
        if self._step % 4 < 3:
            return super().training_step(model, inputs, num_items_in_batch)
        self._step += 1
        return torch.zeros(())


def test_a_subclass_that_skips_a_micro_batch_loses_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_SHARE", 9)

    def make():
        trainer = trainer_for(tmp_path, **{**SIZES, "max_steps": 1})
        trainer.__class__ = Skipping
        return trainer

    assert_same_run(make)


def test_a_run_that_stops_inside_a_step_keeps_no_activations(tmp_path, monkeypatch):
    class Stopping(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            assert merged._open is not None
            control.should_training_stop = True

    monkeypatch.setattr(merging, "_SHARE", 9)
    trainer = trainer_for(tmp_path, extras={"callbacks": [Stopping()]}, **SIZES)
    use_rollout(trainer)
    merged = trainer._get_per_token_logps_and_entropies._merged
    trainer.train()
    assert merged._open is None


def test_a_model_that_has_sharded_itself_gets_a_pass_for_each_micro_batch(tmp_path, process_group):
    trainer = trainer_for(tmp_path)
    assert merging.may_merge(trainer)
    fully_shard(trainer.model, mesh=init_device_mesh("cpu", (1,)))
    assert not merging.may_merge(trainer)


class OwnPass(GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, *args, **kwargs):
        return super()._get_per_token_logps_and_entropies(*args, **kwargs)


@pytest.mark.parametrize(
    ("model", "kind", "options", "reason"),
    [
        (lambda: build("phi", eos_token_id=EOS), GRPOTrainer, {}, "this phi is none"),
        (policy, OwnPass, {}, "the trainer has its own"),
        (lambda: build("gemma2", eos_token_id=EOS), GRPOTrainer, {"deterministic": True}, "exact=True covers dense"),
        (policy, GRPOTrainer, {"deterministic": True, "tp_size": 2}, "the engine has several ranks"),
    ],
)
def test_where_it_does_not_apply_auto_says_why_once_and_true_raises(tmp_path, caplog, model, kind, options, reason):
    def make():
        trainer = trainer_for(tmp_path, model=model(), max_steps=2)
        trainer.__class__ = kind
        return trainer

    trainer = make()
    use_rollout(trainer, **options)
    trainer.train()
    assert_on_policy(trainer, steps=2)
    assert [
        reason in each.message for each in caplog.records if each.name == "rollout" and each.levelname == "WARNING"
    ] == [True]
    if "tp_size" not in options:
        trainer = make()
        use_rollout(trainer, packed=True, **options)
        with pytest.raises(ValueError, match=f"packed=True, but .*{reason}"):
            trainer.train()


def test_packed_is_one_of_three(tmp_path):
    with pytest.raises(ValueError, match="packed must be True, False or 'auto'"):
        use_rollout(trainer_for(tmp_path), packed="yes")
