"""One engine on the two ranks of a trainer. These join the run of rank_scenarios.py, to share its processes."""

import asyncio
import gc
import sys
import threading
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import trainers
from serving import TESTS, dawdle, until
from support import assert_matches, random_prompts, tiny_model
from tiny_tokenizers import byte_level

from rollout import RolloutEngine, StateError
from rollout.errors import ClosedError
from weight_sync import WeightSync

SCENARIOS = {}
ENDLESS = {"max_new_tokens": 400, "custom_logit_processor": dawdle}


def scenario(function, name=None):
    def run(rank):
        before = set(threading.enumerate())
        with rank:
            function(rank)
        until(lambda: not [each for each in {*threading.enumerate()} - before if each.name.startswith(("roll", "wei"))])
        assert everywhere(rank.number) == [0, 1]  # the trainer's group is as it was

    SCENARIOS[f"one engine, {name or function.__name__}"] = run


def everywhere(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def joint(rank, model=None, **options):
    options = {"process_group": dist.group.WORLD, "dist_timeout": 30, **options}
    return rank.engine(tiny_model() if model is None else model, **options)


def assert_serves(engine, model, **options):
    prompts = random_prompts(*[20, 5][: 1 + dist.get_rank()], seed=dist.get_rank())
    batch = engine.rollout(prompts, max_new_tokens=4, **options)
    assert batch.prompt_ids == prompts
    assert_matches(model, batch)


@scenario
def each_rank_gets_its_own_rows(rank):
    model = tiny_model()
    engine, single = joint(rank, model, tokenizer=byte_level()), rank.engine(model, tokenizer=byte_level())
    assert (engine.stats()["tp_size"], engine.weights_checksum()) == (2, single.weights_checksum())
    assert engine.tokenizer.encode("the cat") == engine.tokenize("the cat")
    for counts in ((1, 3), (0, 2), (2, 0)):
        prompts = random_prompts(*[7] * counts[rank.number], seed=rank.number)
        batch, expected = (each.rollout(prompts, 2, max_new_tokens=5, seed=3) for each in (engine, single))
        assert (batch.completion_ids, batch.texts) == (expected.completion_ids, expected.texts)
    if rank.number:
        with pytest.raises(ValueError, match="prompt 0"):
            engine.rollout([[9999]])
        with pytest.raises(ValueError, match="pickle"):
            engine.rollout([[1]], custom_logit_processor=lambda logits, _: logits)
    assert_serves(engine, model)

    prompts, options = random_prompts(6, 9, seed=rank.number), {"max_new_tokens": [2, 30], "seed": 0}
    first, cut = engine.iter_rollouts(prompts, finish_groups=1, **options)
    assert (first.prompt_indices, cut.aborted_rows) == ([0], [0])
    assert engine.continue_rollout(cut).texts == single.rollout(prompts, **options).texts[1:]

    call = {"input_ids": [5 + rank.number], "sampling_params": {"max_new_tokens": 6, "temperature": 0}}
    whole = single.generate(**call)["output_ids"]
    assert [*engine.generate(**call, stream=True)][-1]["output_ids"] == whole

    async def together():
        stream = await engine.async_generate(**call, stream=True)
        replies = await asyncio.gather(*(engine.async_generate(**call) for _ in range(10)))
        return [*replies, [chunk async for chunk in stream][-1]]

    assert [reply["output_ids"] for reply in asyncio.run(together())] == [whole] * 11


@scenario
def a_call_that_is_given_up_stops_before_the_next_command(rank):
    engine = joint(rank)
    call = {"input_ids": [5], "sampling_params": {"max_new_tokens": 400}, "custom_logit_processor": dawdle}

    async def time_out():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(engine.async_rollout([[5]], **ENDLESS), 0.05)

    async def leave_stream():
        await anext(await engine.async_generate(**call, stream=True))

    for give_up in (
        lambda: asyncio.run(time_out()),
        lambda: asyncio.run(leave_stream()),
        lambda: next(engine.generate(**call, stream=True)),
        lambda: engine.generate(**call, stream=True),
    ):
        give_up()
        engine.release_memory_occupation()  # which a sample that still ran would forbid
        engine.resume_memory_occupation()


@scenario
def unseeded_calls_differ_by_rank_and_can_be_repeated(rank):
    engine, single = joint(rank, random_seed=7), rank.engine(tiny_model(), random_seed=7)

    def draw(source):
        return source.rollout([[1, 2]], max_new_tokens=8).completion_ids

    state, drawn = engine.state_dict(), [draw(engine) for _ in range(2 + rank.number)]
    assert drawn == [draw(single) for _ in drawn]
    first, second = everywhere(drawn[0])
    assert first != second
    engine.load_state_dict(state)
    assert [draw(engine) for _ in drawn] == drawn


@scenario
def memory_is_released_when_all_have_finished(rank):
    engine = joint(rank, model := tiny_model())
    freed = engine.release_memory_occupation()
    assert everywhere(freed) == [freed, freed] != [0, 0]
    with pytest.raises(StateError, match="released"):
        engine.rollout([[1]])
    for slow in (0, 1):
        with engine.awake():
            for _ in range(3 * (rank.number == slow)):
                time.sleep(0.05)
                with engine.awake():
                    assert_serves(engine, model)
        assert engine.stats()["released"] == ["kv_cache"]
        dist.barrier()


def trains(wrap, build, adapter, rank):
    trainer = wrap(build())
    engine = joint(rank, trainer.model)
    assert engine.weight_version == 0
    batches = everywhere(engine.rollout(random_prompts(9), max_new_tokens=4))
    assert_matches(trainer.model, batches[rank.number])
    sync = rank.sync(trainer.model, engine, adapter=adapter)
    sync._source._bucket_bytes = 20_000
    for step in (1, 2, 3):
        trainer.step(step)
        if step == 3:  # a push that builds on the last one is turned down, and made again in full
            engine.release_memory_occupation(["weights"], keep_weights=False)
        assert sync.push() == step
        batch = engine.rollout(random_prompts(9, seed=rank.number), max_new_tokens=4, lora_path=adapter)
        assert_matches(trainer.model, batch)
    part = next(part for part in trainer.parts() if part.numel()).view(-1)
    part[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        sync.push()
    assert engine.rollout([[1]], max_new_tokens=1).weight_versions == [[3]]


for name, case in {
    "ddp": (trainers.ddp, trainers.tied, None),
    "ddp, merged lora": (trainers.ddp, lambda: trainers.adapted(trainers.tied()), None),
    "fsdp2": (trainers.fsdp2, trainers.tied, None),
    "fsdp2, resident lora": (trainers.fsdp2, lambda: trainers.adapted(trainers.tied()), "policy"),
}.items():
    scenario(partial(trains, *case), name)


@scenario
def commands_are_carried_out_once(rank):
    engine, other, tuned = joint(rank), tiny_model(seed=1), trainers.adapted(tiny_model(seed=1))
    assert engine.update_weights_from_tensor(other.named_parameters()) == 1
    engine.load_lora_adapter("tuned", tuned)
    assert_serves(engine, tuned, lora_path="tuned")
    engine.unload_lora_adapter("tuned")
    assert_serves(engine, other)
    with pytest.raises(ValueError, match="tuned"):
        engine.unload_lora_adapter("tuned")


@scenario
def refusals_reach_both_ranks(rank):
    for options, message in (
        ({"model": tiny_model(intermediate_size=97)}, "intermediate_size, 97"),
        ({"model": [tiny_model(), torch.nn.Linear(1, 1)][rank.number]}, "rank 1: "),
        ({"page_size": [16, 3][rank.number]}, "rank 1: page_size"),
        ({"page_size": [16, 32][rank.number]}, "differ in page_size"),
        ({"tp_size": 4}, "process_group has 2 ranks"),
        ({"dp_size": 2}, "dp_size"),
    ):
        with pytest.raises(ValueError, match=message):
            joint(rank, **options)


@scenario
def commands_that_differ_raise_on_both_and_change_nothing(rank):
    engine = joint(rank, model := tiny_model())
    for commands in (
        (engine.release_memory_occupation, engine.pause_generation),
        [partial(engine.release_memory_occupation, [tag]) for tag in ("weights", "kv_cache")],
        (engine.flush_cache, WeightSync(tiny_model(seed=1), engine).push),
    ):
        with pytest.raises(StateError, match=r"rank 0 has called .*, but rank 1"):
            commands[rank.number]()
        assert_serves(engine, model)


@scenario
def a_rank_that_never_comes_times_the_other_out(rank):
    for absent in (0, 1):
        engine = joint(rank, dist_timeout=0.5)
        if rank.number != absent:
            with pytest.raises(ClosedError, match=rf"rank {absent} did not call flush_cache\(\) within dist_timeout"):
                engine.flush_cache()
        dist.barrier()
        until(lambda engine=engine: engine.stats()["state"] == "failed")
        with pytest.raises(ClosedError, match="did not call flush_cache"):
            engine.rollout([[1]])


@scenario
def a_rank_that_fails_ends_the_calls_of_the_other(rank):
    for failing in (0, 1):
        with pytest.raises(KeyError if rank.number == failing else ClosedError), joint(rank) as engine:  # noqa: PT012
            if rank.number == failing:
                until(lambda engine=engine: engine.stats()["running"])
                raise KeyError
            engine.rollout([[5]], **ENDLESS)


@scenario
def a_rank_that_has_finished_stays_for_the_other(rank):
    model = tiny_model()
    for early in (0, 1):
        engine = RolloutEngine(model, process_group=dist.group.WORLD, device="cpu", max_running_requests=8)
        if rank.number == early:
            del engine
            gc.collect()
        dist.barrier()
        if rank.number != early:
            assert_serves(engine, model)
            engine.shutdown()
            assert engine.stats()["state"] == "shut down"


@scenario
def the_callback_builds_it(rank):
    """Rank 0 has no prompt to evaluate."""
    with mock.patch.object(sys, "path", [*sys.path, str(Path(TESTS, "trainers"))]):
        from training import Reinforce, arguments, logged, policy

    from integrations.hf_trainer import RolloutCallback

    evaluation = {"eval_prompts": ["the cat"], "eval_sampling": {"max_new_tokens": 3, "ignore_eos": True}}
    callback = RolloutCallback(process_group=dist.group.WORLD, dist_timeout=30, max_running_requests=8, **evaluation)
    settings = {
        "per_device_train_batch_size": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "prediction_loss_only": True,
    }
    trainer = Reinforce(policy(), arguments(rank.enter_context(TemporaryDirectory()), **settings), callback)
    trainer.train()
    assert [batch.weight_versions[0][0] for batch in trainer.batches[:2]] == [0, 1]
    assert max(trainer.gaps) < 1e-4
    assert set(logged(trainer, "eval_rollout/length")) == {3}
