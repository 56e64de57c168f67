"""A pool on a real, local Ray instance, against one engine and transformers. An actor takes seconds to start, so the
tests share one pool, and each death is made to show several things."""

import asyncio
import copy
import inspect
import os
import pickle
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pandas
import pytest
import ray
import torch
from datasets import Dataset, load_from_disk
from interrupts import Sweep
from openai.types.chat import ChatCompletionMessage
from peft import get_peft_model_state_dict
from processes import descendants, is_gone
from quantized_models import in_4_bits, with_qlora
from ray.util.placement_group import placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from serving import reset, until, with_adapter
from support import assert_matches, random_prompts, reference_logprobs, tiny_model

from integrations.ray import RolloutPool, backend, sender
from integrations.ray.coordinator import summed
from integrations.ray.pool import REFUSED
from integrations.ray.record import Command, Pushed, Record
from rollout import RolloutEngine, Rollouts, StateError
from weight_sync import Manifest, WeightSync
from weight_sync.sources.model import ModelSource
from weight_sync.transport.fanout import assign_ranks

OPTIONS = {"device": "cpu", "page_size": 16, "max_running_requests": 4, "chunked_prefill_size": 256, "random_seed": 5}
PROMPTS = random_prompts(5, 40, 9, 17, 3, 22)


@pytest.fixture(scope="module")
def trainer(trainers_group, saved):
    @ray.remote(num_cpus=0.5, num_gpus=0.5, scheduling_strategy=PlacementGroupSchedulingStrategy(trainers_group, 0))
    class Trainer:
        def __init__(self, model):
            self.model = model

        def step(self, pool):
            return WeightSync(self.model, pool).push("step-1"), pool.rollout(PROMPTS, max_new_tokens=4)

    return Trainer.remote(saved[1].model)


@pytest.fixture(scope="module")
def shared_pool(trainers_group, trainer, saved):
    share = {"placement_group": trainers_group, "bundles": [0, 0], "gpus_per_actor": 0.25, "cpus_per_actor": 0.25}
    # The timeout must leave both actors the time for their imports, on two busy cores.
    with RolloutPool(saved[0].folder, 2, **share, max_restarts=1, timeout=30, **OPTIONS) as pool:
        yield pool


@pytest.fixture(scope="module")
def own_pool(trainers_group, saved):
    """A future, so that it can start while another test waits for a restart."""
    with ThreadPoolExecutor() as threads:
        yield threads.submit(RolloutPool, saved[0].folder, 1, max_restarts=0, timeout=8, is_embedding=True, **OPTIONS)


@pytest.fixture
def pool(shared_pool, saved):
    until(lambda: all(shared_pool.stats()["actors"]), 120)
    reset(shared_pool, saved[0])
    for name in shared_pool.stats()["adapters"]:
        shared_pool.unload_lora_adapter(name)
    return shared_pool


@pytest.fixture
def engine(make_engine, saved):
    return make_engine(saved[0].folder, **OPTIONS)


@pytest.fixture
def background():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


def each(pool, key):
    return [actor and actor[key] for actor in pool.stats()["actors"]]


def slowly(tokens, seconds=0.01):
    def dawdle(logits, rows):  # a local function travels by value
        time.sleep(seconds)
        return logits

    return {"max_new_tokens": tokens, "ignore_eos": True, "custom_logit_processor": dawdle}


def versions(batch):
    return {version for row in batch.weight_versions for version in row}


def drawn(batch):
    return batch.prompt_ids, batch.completion_ids, batch.seeds, batch.finish_reasons, batch.texts


def test_the_pool_has_or_refuses_every_method_of_the_engine():
    names = {name for name in dir(RolloutEngine) if not name.startswith("_")}
    assert names - set(dir(RolloutPool)) == set(REFUSED)
    for name in names - set(REFUSED):
        if inspect.isfunction(own := getattr(RolloutPool, name)):
            theirs, ours = (inspect.signature(f).parameters for f in (getattr(RolloutEngine, name), own))
            assert theirs.keys() == ours.keys(), name


def test_nccl_seats_one_rank_on_each_gpu():
    assert assign_ranks("a", ["b", "a", "c", "b"]) == ("nccl", [1, None, 2, None])
    assert assign_ranks(None, ["a", "a"]) == assign_ranks("a", [None, "a"]) == ("gloo", [1, 2])


def test_the_record_forgets_only_what_has_been_overwritten():
    record, calls = Record(), [Command(str(number)) for number in range(5)]
    for names, call in zip(("ab", "a", "c", "b"), calls, strict=False):
        record.write(names, call)
    assert record.steps() == calls[1:4]
    record.write_all(calls[4])
    assert record.steps() == calls[4:]


def test_a_qlora_adapter_is_replayed_with_the_push_that_brought_it(saved, tmp_path):
    """Any later push of the model would remove one that was replayed first."""
    record, whole = Record(), ModelSource(with_qlora(in_4_bits(saved[0].model, tmp_path))).read().manifest()
    step = replace(whole, shapes={name: whole.shapes[name] for name in whole.adapter_names}, full=False, base="last")
    for manifest in (whole, step, step):
        record.push(Pushed(manifest, []))
    assert [each.manifest.adapter for each in record.steps()] == [whole.adapter] * 2
    record.push(Pushed(replace(step, shapes={}, adapter=None), []))
    record.write(["model.norm.weight"], Command("later"))
    assert record.steps()[-2].manifest.adapter is None


def test_a_qlora_model_is_pushed(pool, saved, tmp_path):
    model = with_qlora(in_4_bits(saved[1].model, tmp_path))
    with WeightSync(model, pool) as sync:
        for _ in range(2):
            model.base_model.model.model.layers[0].mlp.up_proj.lora_B["default"].weight.data *= -2
            sync.push()
    assert_matches(model, pool.rollout(PROMPTS, max_new_tokens=4))


def test_every_count_of_the_engines_is_summed(make_engine):
    engines = [make_engine(tiny_model(vocab_size=12), speculation="on", dp_size=size) for size in (1, 2)]
    for engine in engines:
        engine.rollout([[7] * 20], temperature=0, max_new_tokens=30)
    one, two = (engine.stats() for engine in engines)
    total = summed([one, two], one)
    assert one["accepted_tokens"] * two["accepted_tokens"]
    assert total["replicas"] == one["replicas"] + two["replicas"]
    for key in one["replicas"][0].keys() - {"pages", "bytes"}:
        assert total[key] == one[key] + two[key], key
    assert (total["pages"]["size"], total["bytes"]["weights"]) == (one["pages"]["size"], 3 * one["bytes"]["weights"])
    assert summed([], one)["steps"] == 0


def test_what_cannot_fit_is_refused_before_anything_starts(trainers_group, saved):
    groups, inside = len(placement_group_table()), {"placement_group": trainers_group}
    for size, options, message in [
        (2, {}, "room for 1 actors"),
        (1, {"tp_size": 2}, "room for 0 actors"),
        (3, {"gpus_per_actor": 0.4, "cpus_per_actor": 0}, "room for 2 actors"),
        (1, {"tp_size": 2, "gpus_per_actor": 0.5}, r"tp_size \* dp_size = 2"),
        (1, inside, "what share of a GPU"),
        (2, {**inside, "gpus_per_actor": 0.5}, "none at 1"),
        (2, {**inside, "gpus_per_actor": 0.6, "cpus_per_actor": 0, "bundles": [0, 0]}, "too little for 2"),
        (0, {}, "size must be at least 1"),
        (1.5, {}, "size must be an integer"),
    ]:
        with pytest.raises(ValueError, match=message):
            RolloutPool("no model is looked for", size, **options)
    with pytest.raises(ValueError, match="start from its checkpoint"):
        RolloutPool(saved[0].model, 1)
    assert len(placement_group_table()) == groups


def test_rollouts_equal_one_engines_row_for_row(pool, engine, saved):
    pool.load_state_dict(engine.state_dict())
    prompts = [*PROMPTS[:2], "the cat", [{"role": "user", "content": "sat"}], PROMPTS[0]]
    before = each(pool, "generated_tokens")
    for sampling in (
        {"max_new_tokens": 6, "seed": 3},
        {"max_new_tokens": [1, [2, 3, 4], 5, 6, 7], "seed": [1, None, 2, 2, 1], "rid": "shared"},
        {"max_new_tokens": 6},
    ):
        batch = pool.rollout(prompts, 3, **sampling)
        assert drawn(batch) == drawn(engine.rollout(prompts, 3, **sampling))
        assert_matches(saved[0].model, batch)
    assert all(now > then for now, then in zip(each(pool, "generated_tokens"), before, strict=True))
    assert len(pool.rollout([])) == 0
    assert pool.state_dict() == engine.state_dict()
    assert pool.tokenize(prompts[3]) == engine.tokenize(prompts[3])
    assert pool.tokenizer.encode("the cat") == engine.tokenize("the cat")


def test_leftovers_of_two_calls_with_one_prompt_keep_their_own_options(pool, engine):
    left = []
    for stops in ([5, 6], [7, 8]):
        engine.abort_request("early", within=10)
        left.append(engine.rollout(PROMPTS[:1], 2, max_new_tokens=9, stop_token_ids=torch.tensor(stops), rid="early"))
    batch = Rollouts.concat(left)
    assert drawn(pool.continue_rollout(batch)) == drawn(engine.continue_rollout(batch))


def test_generate_and_logprobs_equal_one_engines(pool, engine, saved):
    def gist(replies):
        if isinstance(replies, list):
            return [*map(gist, replies)]
        return replies["text"], replies["output_ids"], sorted(replies["meta_info"])

    pool.load_state_dict(engine.state_dict())
    short = {"max_new_tokens": 5}
    for arguments in (
        {"prompt": "the cat", "sampling_params": short},
        {"input_ids": PROMPTS[0], "sampling_params": {**short, "n": 2}, "return_logprob": True},
        {"prompt": ["a", "b"], "sampling_params": [short, {**short, "seed": 1}], "return_logprob": [False, True]},
        {"input_ids": PROMPTS[:2], "sampling_params": short, "return_logprob": True, "token_ids_logprob": [4, 5]},
    ):
        assert gist(asyncio.run(pool.async_generate(**arguments))) == gist(engine.generate(**arguments))
    assert [reply["meta_info"]["id"] for reply in pool.generate(["a", "b"], short, rid="r")] == ["r_0", "r_1"]
    logprobs, top = pool.logprobs(PROMPTS, [[7, 8]] * 6, top_logprobs_num=3)
    assert [[len(each) for each in row] for row in top] == [[3] * len(row) for row in logprobs] == [[3, 3]] * 6
    for prompt, got in zip(PROMPTS, pool.logprobs(PROMPTS, torch.tensor([[7, 8, 9]] * 6), 0.7), strict=True):
        assert got == pytest.approx(reference_logprobs(saved[0].model, prompt, [7, 8, 9], 0.7).tolist(), abs=1e-4)


def test_errors_are_the_engines(pool, engine):
    for call in (
        lambda it: it.rollout([[1], [2], []], max_new_tokens=2),
        lambda it: it.rollout(PROMPTS, max_new_tokens=[1, 2]),
        lambda it: it.rollout([], temprature=1),
        lambda it: it.rollout(PROMPTS, finish_groups=0),
        lambda it: list(it.iter_rollouts([[1], [2], []], max_new_tokens=2)),
        lambda it: it.continue_rollout([]),
        lambda it: it.continue_rollout(it.rollout([]), finish_groups="1"),
        lambda it: it.logprobs([[1], [2]], [[1], [9999]]),
        lambda it: it.score(PROMPTS),
        lambda it: it.encode(PROMPTS),
        lambda it: it.update_weights_from_tensor({"model.norm.weight": torch.ones(3)}),
        lambda it: it.unload_lora_adapter("none"),
        lambda it: it.abort_request(),
        lambda it: WeightSync(tiny_model(hidden_size=32), it).push(),
    ):
        with pytest.raises(ValueError) as theirs:  # noqa: PT011
            call(engine)
        with pytest.raises(ValueError) as ours, pool.awake():  # noqa: PT011
            call(pool)
        assert str(ours.value) == str(theirs.value)
    with pytest.raises(StateError, match="released"):
        pool.rollout(PROMPTS)
    with pytest.raises(StateError, match="released"):
        list(pool.iter_rollouts(PROMPTS))
    with pytest.raises(ValueError, match="cannot stream"):
        pool.generate("a", stream=True)
    with pytest.raises(AttributeError, match="WeightSync"):
        pool.begin_weight_update()
    assert pool.weights_checksum() == engine.weights_checksum()


def test_a_call_that_is_too_large_is_refused_before_an_actor_hears_of_it(pool):
    before = pool.stats()["steps"]
    for call in (
        lambda: pool.rollout([[1]], n=10**12),
        lambda: pool.rollout([[1]] * 2048, n=1024),
        lambda: pool.rollout(range(10**12)),
        lambda: pool.rollout([[1] * 2048], n=1 << 20),
        lambda: pool.generate(input_ids=[[1]] * 2048, sampling_params={"n": 1024}),
        lambda: pool.logprobs(range(10**12), range(10**12)),
    ):
        with pytest.raises(ValueError, match="limit is"):
            call()
    assert pool.stats()["steps"] == before


def test_chats_from_tables_and_from_openais_client_are_the_engines(pool, engine):
    chat = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    replied = [*chat, ChatCompletionMessage(role="assistant", content="sat"), *chat]
    table = Dataset.from_dict({"prompt": [chat, chat * 2]})
    series = table.to_pandas()["prompt"].set_axis([7, 3])
    for prompts in (table["prompt"], series, series.to_numpy(), [replied], [pandas.DataFrame(chat)]):
        expected = engine.rollout(prompts, max_new_tokens=1).prompt_ids
        assert pool.rollout(prompts, max_new_tokens=1).prompt_ids == expected
        assert [pool.tokenize(prompt) for prompt in prompts] == expected
    with pytest.raises(ValueError, match="give the column that holds them"):
        pool.rollout(table.to_pandas())
    assert pool.tokenize("the cat", add_special_tokens=False) == engine.tokenize("the cat")[1:]


def test_a_mapped_dataset_is_not_cached_across_a_push(pool, saved, tmp_path):
    Dataset.from_dict({"ids": PROMPTS[:2]}).save_to_disk(tmp_path)  # only a dataset on disk has a cache

    def answer(row):
        return {"version": pool.rollout([row["ids"]], max_new_tokens=1).weight_versions[0][0]}

    for _ in range(2):
        version = WeightSync(saved[1].model, pool).push()
        assert list(load_from_disk(tmp_path).map(answer)["version"]) == [version] * 2
    assert pool.tokenizer is not None
    assert len(pickle.dumps(pool)) < 5000
    with pytest.raises(StateError, match="forked process"):
        load_from_disk(tmp_path).map(answer, num_proc=2)
    assert len(pool.rollout(PROMPTS, max_new_tokens=1)) == len(PROMPTS)


def sweep_of_the_handle():
    return Sweep(files=(sender.__file__, backend.__file__, *map(inspect.getfile, RolloutPool.__mro__[:2])))


def test_ctrl_c_anywhere_in_a_push_leaves_the_pool_free(pool, saved):
    sync = WeightSync(saved[1].model, pool)
    sync.push()
    checksum, sweep = pool.weights_checksum(), sweep_of_the_handle()
    while True:
        pool._backend.sender.close()  # so that each push forms a group
        if not sweep.interrupt(sync.push)[0]:
            break
        assert not pool.stats()["updating"]
        pool.flush_cache()  # which needs the pool's turn
    assert sweep.step > 20
    assert (pool.weights_checksum(), pool.stats()["restarts"]) == (checksum, 0)


def test_ctrl_c_anywhere_in_a_block_lets_the_next_one_release(pool):
    def block():
        with pool.awake():
            pass

    sweep = sweep_of_the_handle()
    while sweep.interrupt(block)[0]:
        block()
        assert pool.stats()["released"] == ["kv_cache"]
    assert sweep.step > 10


def test_a_later_turn_goes_to_the_actor_that_holds_its_prefix(pool):
    prompts = random_prompts(40, 40, seed=1)
    pool.rollout(prompts, max_new_tokens=1)
    before = each(pool, "cached_tokens")
    for prompt in prompts:  # alone, so that both actors are idle
        pool.rollout([[*prompt, 5, 6]], max_new_tokens=1)
    assert each(pool, "cached_tokens") == [count + 32 for count in before]


def test_a_free_actor_takes_the_work_that_waits(pool):
    before = each(pool, "generated_tokens")
    pool.rollout(PROMPTS[:4], 4, **slowly([60, 2, 2, 2]))
    assert sorted(now - then for now, then in zip(each(pool, "generated_tokens"), before, strict=True)) == [24, 240]


def test_groups_are_counted_across_the_actors_and_go_on_as_on_one_engine(pool, engine):
    """Each actor runs one group at a time: the short ones follow each other beside the first, and the last waits."""
    prompts, call = PROMPTS[:5], {"n": 4, "seed": 3, **slowly([[1, 120, 120, 120], 2, 3, 5, 60])}
    whole = engine.rollout(prompts, **{**call, "custom_logit_processor": None})

    batch = pool.rollout(prompts, finish_groups=2, **call)
    assert batch.aborted_rows == [1, 2, 3, *range(12, 20)]
    assert batch.completion_ids[16:] == [[]] * 4
    batch = asyncio.run(pool.async_continue_rollout(batch, finish_groups=1))
    assert batch.split()[0].prompt_indices[::4] == [1, 2, 3]
    batch = pool.continue_rollout(batch)
    assert (drawn(batch), batch.prompt_indices, batch.remainders) == (drawn(whole), whole.prompt_indices, None)
    assert pool.continue_rollout(batch) == batch

    async def read():
        return [group async for group in await pool.async_iter_rollouts(prompts, finish_groups=2, **call)]

    groups = asyncio.run(read())
    assert [drawn(group) for group in groups[:2]] == [drawn(whole.select(range(i, i + 4))) for i in (4, 8)]
    assert sorted(group.prompt_indices[0] for group in groups if group.aborted_rows) == [0, 3, 4]
    assert list(pool.iter_rollouts([])) == []


@pytest.mark.parametrize("how", ["by name", "all", "pause", "push"])
def test_an_abort_reaches_running_and_queued_samples(pool, saved, background, how):
    call = background(pool.rollout, PROMPTS, 4, rid="doomed", **slowly(400))
    until(lambda: each(pool, "running") == [4, 4])
    assert pool.stats()["waiting"] == 16
    with pytest.raises(StateError, match="is generating"):
        pool.release_memory_occupation()
    with pytest.raises(ValueError, match="still running"):
        pool.rollout(PROMPTS, rid="doomed")
    {
        "by name": lambda: pool.abort_request("doomed"),
        "all": lambda: pool.abort_request(abort_all=True),
        "pause": pool.pause_generation,
        "push": lambda: WeightSync(saved[1].model, pool).push(in_flight="abort"),
    }[how]()
    assert pool.release_memory_occupation() > 0
    assert call.result().finish_reasons == ["abort"] * 24
    assert call.result().completion_ids[8:] == [[]] * 16


def test_a_cancelled_call_and_a_dropped_iterator_stop_their_samples(pool):
    def busy():
        return (stats := pool.stats())["running"] + stats["waiting"]

    async def read():
        return [group async for group in await pool.async_iter_rollouts(PROMPTS, 4, **slowly(400, 0.1))]

    async def give_up(work):
        call = asyncio.create_task(work)
        await asyncio.to_thread(until, lambda: pool.stats()["running"])
        call.cancel()
        await asyncio.wait([call])

    for work in (pool.async_rollout(PROMPTS, 4, **slowly(400, 0.1)), read()):
        asyncio.run(give_up(work))
        until(lambda: not busy(), 10)
    for taken in (0, 1):
        groups = pool.iter_rollouts(PROMPTS, 4, **slowly([400, 1, 400, 400, 400, 400], 0.1))
        assert [next(groups).prompt_indices for _ in range(taken)] == [[1] * 4] * taken
        assert busy()
        del groups
        until(lambda: not busy(), 10)


def test_a_push_is_a_broadcast_that_waits_for_earlier_calls_and_holds_later_ones(pool, saved, background, monkeypatch):
    with WeightSync(saved[1].model, pool) as sync:
        earlier = background(pool.rollout, PROMPTS, 4, **slowly(25))
        until(lambda: pool.stats()["running"])
        # What goes to the host is spoilt, so the actors can have the weights only from the broadcast.
        monkeypatch.setattr(ray, "put", lambda data, put=ray.put: put(data * 0))
        asked = []
        monkeypatch.setattr(sender, "result", lambda reply, wait=sender.result: asked.append(reply) or wait(reply))
        push = background(sync.push)
        until(lambda: asked and pool.stats())  # the coordinator has answered a call that came after the push
        later = pool.rollout(PROMPTS, max_new_tokens=4)
        assert (push.result(), versions(earlier.result()), versions(later)) == (1, {0}, {1})
    assert_matches(saved[0].model, earlier.result())
    assert_matches(saved[1].model, later)


def test_only_rank_0_pushes(pool, saved, process_group, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    with pytest.raises(ValueError, match="only rank 0 pushes"):
        WeightSync(saved[1].model, pool).push()


def test_a_push_that_stops_half_way_is_never_served(pool, saved):
    weights = saved[1].model.state_dict()
    with pool.open_update(Manifest({name: tuple(t.shape) for name, t in weights.items()}, full=True)) as update:
        update.write(list(weights.items())[:9])
    with pytest.raises(StateError, match="half written"):
        pool.rollout(PROMPTS)
    assert WeightSync(saved[1].model, pool).push() == 1
    assert_matches(saved[1].model, pool.rollout(PROMPTS, max_new_tokens=4))


@pytest.mark.usefixtures("own_pool")
def test_each_sample_of_a_killed_actor_comes_back_once(pool, engine, saved, trainer, background):
    version, batch = ray.get(trainer.step.remote(pool))
    ray.kill(trainer)  # what it has pushed must outlive it
    assert_matches(saved[1].model, batch)
    WeightSync(saved[1].model, engine).push()

    sampling = {"seed": 3, **slowly(60)}
    whole = engine.rollout(PROMPTS[:2], **{**sampling, "custom_logit_processor": None})
    begun = pool.rollout(PROMPTS[:3], finish_groups=1, **{**sampling, "max_new_tokens": [60, 60, 3]}).select([0, 1])
    before, [victim, _] = each(pool, "generated_tokens"), each(pool, "pid")
    pool.pause_generation("in_place")  # so that the calls are dealt out in order, with a sample of each to the victim
    groups, calls = pool.iter_rollouts(PROMPTS[:2], **sampling), []
    for call in (lambda: pool.rollout(PROMPTS[:2], **sampling), lambda: pool.continue_rollout(begun)):
        calls.append(background(call))
        until(lambda: pool.stats()["waiting"] == 2 + 2 * len(calls))
    pool.continue_generation()
    until(lambda: each(pool, "running") == [3, 3] and each(pool, "generated_tokens")[0] > before[0] + 8)
    os.kill(victim, signal.SIGKILL)
    for batch in (Rollouts.concat(sorted(groups, key=lambda g: g.prompt_indices)), *(call.result() for call in calls)):
        assert (drawn(batch), versions(batch)) == (drawn(whole), {version})
    assert each(pool, "generated_tokens")[1] - before[1] == 6 * 60 - sum(map(len, begun.completion_ids))

    until(lambda: pool.stats()["restarts"] == 1, 120)
    assert (each(pool, "weight_version"), each(pool, "weight_label")) == ([version] * 2, ["step-1"] * 2)
    assert pool.weights_checksum() == engine.weights_checksum()


def test_actors_killed_during_a_push_come_back_with_all_that_they_were_told(pool, engine, saved, tmp_path):
    apart, student = with_adapter(saved[0].model, seed=1), with_adapter(saved[1].model, seed=2)
    apart.save_pretrained(tmp_path)
    syncs = [WeightSync(student, it) for it in (pool, engine)]
    for it, sync in zip((pool, engine), syncs, strict=True):
        WeightSync(apart, it, adapter="pushed").push()
        it.load_lora_adapter("read", tmp_path)
        for name in ("given", "dropped"):
            settings = apart.peft_config["default"].to_dict()
            it.load_lora_adapter_from_tensors(name, get_peft_model_state_dict(apart), settings)
        it.unload_lora_adapter("dropped")
        foreign = get_peft_model_state_dict(apart), {**settings, "base_model_name_or_path": saved[1].folder}
        with pytest.raises(ValueError, match="another base"):
            it.load_lora_adapter_from_tensors("given", *foreign)
        it.load_lora_adapter_from_tensors("given", *foreign, check_base=False)
        sync.push()
    assert not ray.get(pool._backend._coordinator.__ray_call__.remote(lambda _: "peft" in sys.modules))
    for _ in range(2):  # these are partial
        for parameter in filter(lambda each: each.requires_grad, student.parameters()):
            parameter.data *= 1.5
        assert [sync.push() for sync in syncs] == [engine.weight_version] * 2
    reference = copy.deepcopy(student).merge_and_unload()

    def push_and_kill(victim, version):
        names = ["model.norm.weight", "model.layers.0.input_layernorm.weight"]
        tensors = {name: torch.linspace(0.5, version / 6, 64) for name in names}
        with pool.open_update(Manifest(dict.fromkeys(names, (64,)), full=False)) as update:
            update.write([(names[0], tensors[names[0]])])
            os.kill(victim, signal.SIGKILL)
            update.write([(names[1], tensors[names[1]])])
            assert update.commit(version) == engine.update_weights_from_tensor(tensors, weight_version=version)
        reference.load_state_dict(tensors, strict=False)

    first, second = each(pool, "pid")
    push_and_kill(first, 8)
    assert_matches(reference, pool.rollout(PROMPTS, max_new_tokens=4))
    pool.pause_generation()
    pool.release_memory_occupation(["kv_cache"])
    push_and_kill(second, 9)  # while the first is still starting, so that none is left

    until(lambda: all(pool.stats()["actors"]), 120)
    for key, value in {"weight_version": 9, "paused": True, "released": ["kv_cache"]}.items():
        assert each(pool, key) == [value] * 2
    assert [*map(sorted, each(pool, "adapters"))] == [["given", "pushed", "read"]] * 2
    assert pool.weights_checksum() == engine.weights_checksum()
    pool.resume_memory_occupation()
    pool.continue_generation()
    assert_matches(reference, pool.rollout(PROMPTS, max_new_tokens=4))


def test_a_pool_on_its_own_group_gives_up_a_frozen_actor_and_frees_all(own_pool, make_engine, saved):
    with own_pool.result() as pool:
        engine = make_engine(saved[0].folder, is_embedding=True, **OPTIONS)
        torch.testing.assert_close(pool.encode(PROMPTS), engine.encode(PROMPTS), atol=1e-5, rtol=0)
        [pid] = each(pool, "pid")
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(RuntimeError, match="did not answer within 8 s"):
            pool.encode(PROMPTS)
    with pytest.raises(StateError, match="shut down"):
        pool.stats()
    until(lambda: sorted(group["state"] for group in placement_group_table().values()) == ["CREATED", "REMOVED"])
    until(lambda: is_gone(pid))


def test_a_deadly_request_ends_in_an_error_and_a_changed_checkpoint_is_never_served(pool, saved, tmp_path):
    pool.update_weights_from_disk(shutil.copytree(saved[0].folder, tmp_path / "latest"))
    shutil.copytree(saved[1].folder, tmp_path / "latest", dirs_exist_ok=True)
    pids = each(pool, "pid")

    def poison(logits, rows):
        return time.sleep(600) if os.getpid() == pids[0] else os._exit(1)

    def hurry(coordinator):  # or the test would wait out a timeout that is meant for imports
        coordinator._fleet.places[0]._timeout = 4

    ray.get(pool._backend._coordinator.__ray_call__.remote(hurry))
    with pytest.raises(RuntimeError, match="prompt 0: 2 actors were lost"):
        pool.rollout(PROMPTS[:1], custom_logit_processor=poison)
    assert pool.stats()["state"] == "restarting"
    with pytest.raises(StateError, match="have changed since the pool read them"):
        pool.rollout(PROMPTS)
    until(lambda: all(map(is_gone, pids)))
    until(lambda: not descendants(lambda process: process.name().startswith("ray::Engine")))
