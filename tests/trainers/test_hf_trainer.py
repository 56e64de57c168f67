"""RolloutCallback inside transformers' Trainer."""

import threading

import pytest
import torch
from accelerate import ParallelismConfig
from support import assert_matches, random_prompts
from tiny_tokenizers import byte_level, sentencepiece
from training import PROMPTS, Reinforce, arguments, logged, policy
from transformers import EarlyStoppingCallback, TrainerCallback

from integrations.hf_trainer import DriftWarning, RolloutCallback
from weight_sync import WeightSync

pytestmark = pytest.mark.filterwarnings("error::integrations.drift.DriftWarning")


def trainer_for(tmp_path, callback, model=None, late=False, **changes):
    settings = {"per_device_train_batch_size": 2, "prediction_loss_only": True, **changes}
    return Reinforce(policy() if model is None else model, arguments(tmp_path, **settings), callback, late)


def engines_running():
    return sum(thread.name == "rollout-loop" for thread in threading.enumerate())


@pytest.fixture
def pushes(monkeypatch):
    versions, push = [], WeightSync.push
    monkeypatch.setattr(WeightSync, "push", lambda sync, version: versions.append(version) or push(sync, version))
    return versions


@pytest.mark.parametrize("late", [False, True], ids=["given at the start", "added later"])
def test_a_loss_gets_rollouts_of_the_present_weights_with_one_push_a_step(tmp_path, pushes, late):
    callback, held, before = RolloutCallback(), [], engines_running()

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            held.append(callback.engine.stats()["bytes"]["kv_cache"])

    trainer = trainer_for(tmp_path, callback, late=late, gradient_accumulation_steps=2)
    trainer.add_callback(Watch())
    trainer.train()
    assert pushes == [0, 1, 2]
    assert [batch.weight_versions[0][0] for batch in trainer.batches] == [0, 0, 1, 1, 2, 2]
    assert max(trainer.gaps) < 1e-4
    assert len({seed for batch in trainer.batches for seed in batch.seeds}) == 6 * 4
    assert held == [0, 0, 0]
    assert (callback.engine, engines_running()) == (None, before)
    assert logged(trainer, "rollout/tokens") == [48] * 3
    assert [gap < 1e-4 for gap in logged(trainer, "rollout/logprob_gap_max")] == [True] * 3
    for name in ("generate", "sync", "handover"):
        assert all(seconds > 0 for seconds in logged(trainer, f"rollout/{name}_seconds"))


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_shuts_the_engine_down(tmp_path, monkeypatch, late, error):
    callback, before = RolloutCallback(), engines_running()
    trainer = trainer_for(tmp_path, callback, late=late)

    def fail(*args, **kwargs):
        assert engines_running() == before + 1
        raise error

    monkeypatch.setattr(trainer.accelerator, "backward", fail)
    with pytest.raises(error):
        trainer.train()
    assert engines_running() == before
    for seed in (1, 2):
        trainer.model.load_state_dict(policy(seed).state_dict())
        trainer.evaluate()
        assert (trainer.gaps[-1] < 1e-4, engines_running()) == (True, before)


def test_a_resumed_run_draws_what_the_whole_one_did(tmp_path):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
    whole = trainer_for(tmp_path, RolloutCallback(), **settings)
    whole.train()
    resumed = trainer_for(tmp_path, RolloutCallback(), policy(seed=1), **settings)
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert [batch.completion_ids for batch in resumed.batches] == [batch.completion_ids for batch in whole.batches[4:]]
    assert max(resumed.gaps) < 1e-4


@pytest.mark.parametrize("kind", ["engine", "client", "url"])
def test_a_given_engine_ends_ready_on_the_best_checkpoint(tmp_path, make_engine, server, kind):
    engine, scores = make_engine(policy(seed=1), byte_level()) if kind == "engine" else server, iter([0.1, 0.9, 0.2])
    options = {"eval_prompts": PROMPTS, "eval_sampling": {"max_new_tokens": 2}}
    callback = RolloutCallback(engine.url if kind == "url" else engine, **options, eval_metric=lambda *_: next(scores))
    best = {"load_best_model_at_end": True, "metric_for_best_model": "rollout/metric", "save_strategy": "steps"}
    trainer = trainer_for(tmp_path, callback, eval_strategy="steps", eval_steps=1, save_steps=1, **best)
    trainer.train()
    assert trainer.state.best_global_step == 2
    assert max(trainer.gaps) < 1e-4
    assert_matches(trainer.model.eval(), engine.rollout(random_prompts(5), max_new_tokens=8))


@pytest.mark.parametrize("late", [False, True])
def test_evaluation_reaches_the_reporters_and_the_result(tmp_path, late):
    seen, heard, before = [], [], engines_running()

    def metric(prompts, completions):
        seen.append((prompts, completions))
        return {"letters": sum(map(len, completions))}

    class Reporter(TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            heard.append(dict(logs))

    sampling = {"n": 2, "max_new_tokens": 5, "temperature": 0}
    callback = RolloutCallback(eval_prompts=PROMPTS, eval_sampling=sampling, eval_metric=metric)
    trainer = trainer_for(tmp_path, callback, late=late)
    trainer.callback_handler.callbacks.insert(0, Reporter())
    for _ in range(2):
        result = trainer.evaluate()
        prompts, completions = seen[-1]
        ids = trainer.processing_class(PROMPTS[1], return_tensors="pt").input_ids
        expected = trainer.model.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
        assert (prompts[2], completions[2]) == (PROMPTS[1], trainer.processing_class.decode(expected, True))
        assert result["eval_letters"] == heard[-1]["eval_letters"] == sum(map(len, completions))
        assert f"{PROMPTS[1]}\n-> {completions[2]}" in heard[-1]["eval_rollout/samples"]
        assert engines_running() == before
        trainer.model.load_state_dict(policy(seed=1).state_dict())  # which no event tells of
    assert seen[0] != seen[1]


def test_early_stopping_can_follow_the_metric(tmp_path):
    callback = RolloutCallback(eval_prompts=PROMPTS, eval_sampling={"max_new_tokens": 1}, eval_metric=lambda *_: 1)
    settings = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "rollout/metric", "max_steps": 9}
    trainer = trainer_for(tmp_path, callback, **settings)
    trainer.callback_handler.callbacks.insert(0, EarlyStoppingCallback())
    assert trainer.train().global_step == 2
    assert logged(trainer, "rollout/tokens") == [24, 24]  # without those of the evaluation between


def narrow_rope(model):
    model.model.rotary_emb.inv_freq = (3 * model.model.rotary_emb.inv_freq).bfloat16()
    return model


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (lambda: policy(attention_dropout=0.5), {}, "dropout is on"),
        (
            policy,
            {"dtype": "bfloat16", "drift_threshold": 1e-3},
            "computes in torch.float32 and the engine in torch.bf",
        ),
        (lambda: narrow_rope(policy()), {}, "RoPE frequencies were rounded"),
        (lambda: policy(family="mixtral", router_jitter_noise=0.9), {}, "router jitter"),
    ],
    ids=["dropout", "dtype", "rope", "jitter"],
)
def test_the_alarm_names_the_cause_first(tmp_path, model, options, cause):
    with pytest.warns(DriftWarning, match=f"At step 0, .* Likely causes: [^;]*{cause}"):
        trainer_for(tmp_path, RolloutCallback(**options), model(), max_steps=1).train()


def test_an_engine_that_is_handed_in_reads_and_stops_as_the_trainer_would(tmp_path, make_engine):
    callback = RolloutCallback(make_engine(policy(), byte_level()))
    trainer, chat = trainer_for(tmp_path, callback), [{"role": "user", "content": "the cat"}]
    [[_, stop, _]] = callback.rollout([chat], max_new_tokens=3, temperature=0).completion_ids
    callback.close()
    trainer.model.generation_config.eos_token_id = stop
    assert callback.rollout([chat], max_new_tokens=3, temperature=0).completion_ids[0][1:] == [stop]
    callback.close()
    trainer.processing_class.chat_template = "{{ messages[0].content }}:"
    assert len(callback.rollout(["the cat"], max_new_tokens=1)) == 1
    with pytest.raises(ValueError, match="the engine's chat template is not the trainer's"):
        callback.rollout([chat])
    callback.close()
    trainer.processing_class = sentencepiece()
    assert len(callback.rollout([[5, 6]], max_new_tokens=1)) == 1
    with pytest.raises(ValueError, match="the engine's tokenizer is not the trainer's"):
        callback.rollout(["the cat"])
    callback.close()


def test_its_own_engine_has_the_trainers_tokenizer(tmp_path):
    callback = RolloutCallback(eval_prompts=[[{"role": "user", "content": "a"}]], eval_sampling={"n": None})
    trainer = trainer_for(tmp_path, callback)
    trainer.processing_class.chat_template = "{{ messages[0].content }}:"
    assert "a\n-> " in trainer.evaluate()["eval_rollout/samples"]
    [ids] = callback.rollout([[{"role": "user", "content": "a"}]], max_new_tokens=1).prompt_ids
    callback.close()
    assert trainer.processing_class.decode(ids) == "a:"


def test_a_loss_can_report_its_own_gaps(tmp_path):
    callback = RolloutCallback(measure_drift=False)

    class Report(TrainerCallback):
        def on_step_begin(self, args, state, *_, **kwargs):
            callback.record_gap(torch.tensor([[0.02, -0.04], [0.2, 0.2], [0.3, 0.3], [0.5, 0.5]][state.global_step]))

    trainer = trainer_for(tmp_path, callback, max_steps=4)
    trainer.add_callback(Report())
    with pytest.warns(DriftWarning) as caught:
        trainer.train()
    assert [str(each.message)[:9] for each in caught if each.category is DriftWarning] == ["At step 1", "At step 3"]
    assert logged(trainer, "rollout/logprob_gap") == pytest.approx([0.03, 0.2, 0.3, 0.5])


@pytest.mark.parametrize("sharing", [{"share_weights": True}, {"sync_options": {"adapter": "policy"}}, {}], ids=str)
def test_lora(tmp_path, sharing):
    from peft import LoraConfig, get_peft_model

    trainer = trainer_for(tmp_path, RolloutCallback(**sharing), get_peft_model(policy(), LoraConfig()))
    trainer.train()
    assert max(trainer.gaps) < 1e-4
    with trainer.model.disable_adapter(), pytest.raises(AssertionError):
        assert_matches(trainer.model, trainer.batches[-1])


def test_weights_that_someone_else_has_pushed_are_noticed(tmp_path, make_engine):
    engine = make_engine(policy())

    class Meddle(TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            WeightSync(policy(seed=1), engine).push()

    trainer = trainer_for(tmp_path, RolloutCallback(engine), gradient_accumulation_steps=2)
    trainer.add_callback(Meddle())
    with pytest.raises(RuntimeError, match="version 1, and the trainer last pushed 0"):
        trainer.train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": 3}, "engine must be"),
        ({"engine": "http://127.0.0.1:1", "dtype": "float32"}, "dtype is an option for a new engine"),
        ({"eval_metric": len}, "need eval_prompts"),
        ({"eval_prompts": "one"}, "must be a list"),
        ({"eval_prompts": {"prompt": PROMPTS}}, "give the column"),
        ({"eval_prompts": [{"role": "user", "content": "one"}]}, "not a row or message"),
        ({"eval_prompts": PROMPTS, "eval_sampling": {"seed": (1, 2)}}, "2 entries in seed, for 4 prompts"),
        ({"drift_threshold": 0}, "above 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        RolloutCallback(**options)


def test_ranks_that_share_a_batch_are_refused(tmp_path, monkeypatch):
    trainer = trainer_for(tmp_path, RolloutCallback(), late=True)
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", ParallelismConfig(tp_size=2))
    with pytest.raises(ValueError, match="tensor and context parallelism"):
        trainer.callback.attach(trainer)


def test_a_misspelt_engine_option_costs_no_step(tmp_path):
    trainer = trainer_for(tmp_path, RolloutCallback(context_lenght=64))
    with pytest.raises(ValueError, match="did you mean 'context_length'"):
        trainer.train()
    assert not trainer.batches


def test_a_block_survives_a_log_and_follows_a_change(tmp_path):
    callback, prompts = RolloutCallback(), random_prompts(5)
    trainer = trainer_for(tmp_path, callback)
    with callback.awake():
        trainer.log({"turns": 1})
        assert_matches(trainer.model, callback.rollout(prompts, max_new_tokens=4))
        trainer.model.load_state_dict(policy(seed=1).state_dict())
        callback.weights_changed()
        assert_matches(trainer.model, callback.rollout(prompts, max_new_tokens=4))
    callback.close()


def test_an_optimizer_that_swaps_the_weights_for_an_evaluation(tmp_path):
    class Swapping(torch.optim.SGD):
        """As the schedule-free ones do."""

        factor = 1

        def train(self, factor=1):
            for parameter in self.param_groups[0]["params"]:
                parameter.data *= factor / self.factor
            self.factor = factor

        def eval(self):
            self.train(2)

    model, callback = policy(), RolloutCallback(eval_prompts=PROMPTS, eval_sampling={"max_new_tokens": 1})
    args = arguments(tmp_path, per_device_train_batch_size=2, prediction_loss_only=True, eval_strategy="steps")
    trainer = Reinforce(model, args, callback, optimizers=(Swapping(model.parameters(), 1e-2), None))
    trainer.train()
    assert max(trainer.gaps[::2]) < 1e-4
