"""What two ranks do under torchrun. Starting them is slow, so one pair runs every scenario and records the outcomes."""

import gc
import sys
import weakref
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from unittest import mock

import group_scenarios
import packed_scenarios
import pytest
import torch
import torch.distributed as dist
import trainers
from recording import Watched
from support import assert_matches, gaps, random_prompts, tiny_model
from torch.distributed import fsdp
from torch.utils._python_dispatch import TorchDispatchMode
from trainers import ODD, WithValueHead, adapted, tied
from two_ranks import record

from rollout import RolloutClient, RolloutEngine
from weight_sync import WeightSync
from weight_sync.sources import merge
from weight_sync.sources.model import ModelSource
from weight_sync.sources.shards import local
from weight_sync.transport.selection import Links

SCENARIOS = {**group_scenarios.SCENARIOS, **packed_scenarios.SCENARIOS}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Rank(ExitStack):
    """What a scenario is given. It cleans up afterwards."""

    def __init__(self, server, folder):
        super().__init__()
        self.server, self.folder, self.number = server, folder, dist.get_rank()

    def engine(self, model, **options):
        return self.enter_context(RolloutEngine(model, device="cpu", max_running_requests=8, **options))

    def sync(self, *arguments, timeout=30, **options):
        return self.enter_context(WeightSync(*arguments, timeout=timeout, **options))

    @contextmanager
    def patch_on(self, number, *arguments, **options):
        with ExitStack() as stack:
            if self.number == number:
                stack.enter_context(mock.patch.object(*arguments, **options))
            yield


def sample(engine):
    return engine.rollout(random_prompts(20), max_new_tokens=4, seed=0)


def assert_serve(model, *engines):
    for engine in engines:
        assert_matches(model, sample(engine))


@scenario
def a_function_that_gathers(rank):
    model, engine, broken = tiny_model(seed=5), rank.engine(tiny_model()), [True]

    def gathered():
        for name, tensor in model.state_dict().items():
            halves = [torch.empty_like(half) for half in tensor.chunk(2)]
            dist.all_gather(halves, tensor.chunk(2)[rank.number])
            yield name, torch.cat(halves) / (0 if broken[0] and rank.number and "q_norm" in name else 1)

    sync = rank.sync(gathered, [] if rank.number else engine)
    with pytest.raises(ValueError, match="holds NaN"):
        sync.push()
    broken[0] = False
    assert sync.push() == 1
    assert_serve(tiny_model() if rank.number else model, engine)


def everywhere(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def push(sync, trainer):
    before = [part.clone() for part in trainer.parts()]
    version = sync.push()
    torch.testing.assert_close(trainer.parts(), before, rtol=0, atol=0)
    assert everywhere(version) == [version, version]
    return version


# Every framework, with every kind of model


def trains(wrap, build, remote, rank):
    model = build()
    size = sum(parameter.numel() for parameter in model.parameters())
    trainer = wrap(model)
    held = sum(everywhere(sum(part.numel() for part in trainer.parts())))
    assert held / size == pytest.approx(1 if trainer.sharded else 2, abs=0.02)
    engines = [rank.engine(trainer.model), *([rank.server] if remote else [])]
    untrained = sample(engines[0])
    sync = rank.sync(trainer.model, engines)
    first = push(sync, trainer)  # before the first forward, which is when FSDP sets itself up
    assert_matches(trainer.model, untrained)
    assert_serve(trainer.model, *engines)
    for step in (1, 2):
        trainer.step(step)
        if step == 2:  # a forward without gradients, which leaves some parameters gathered or on their way
            assert gaps(trainer.model, sample(engines[0])).max() > 1e-3
        with torch.inference_mode(step == 2):
            assert push(sync, trainer) == first + step
        assert_serve(trainer.model, *engines)


MODELS = {  # how to build it, and whether it fits the server
    "tied": (tied, True),
    "odd value head": (lambda: WithValueHead(tiny_model(**ODD)), False),
    "odd lora": (lambda: adapted(tied(**ODD)), False),
    "dora with a saved head": (lambda: adapted(tied(), use_dora=True, modules_to_save=["lm_head", "norm"]), True),
}
FRAMEWORKS = {
    **dict.fromkeys(["fsdp2", "fsdp1", "fsdp1_flat", "zero3"], MODELS),
    **dict.fromkeys(["ddp", "zero1"], ("tied", "odd lora")),
    **dict.fromkeys(["accelerated", "zero2"], ("odd value head", "dora with a saved head")),
    "compiled": ["tied"],
    "fsdp2_by_adapter": ["odd lora"],
}
for framework, kinds in FRAMEWORKS.items():
    for kind in kinds:
        SCENARIOS[f"{framework}, {kind}"] = partial(trains, getattr(trainers, framework), *MODELS[kind])


@scenario
def zero_init(rank):
    for adapt in (lambda model: model, adapted):
        trainer = trainers.zero3(adapt(trainers.born_sharded(rank.folder)))
        engine = rank.engine(trainer.model)
        trainer.step()
        push(rank.sync(trainer.model, [engine, rank.server]), trainer)
        assert_serve(trainer.model, engine, rank.server)


def masters(wrap, gathered, rank):
    """Their forward is in bf16, so the reference is a plain model with what the framework itself gathers."""
    trainer, twin = wrap(tiny_model()), tiny_model()
    engines = [rank.engine(trainer.model, dtype=dtype) for dtype in ("auto", "bfloat16")]
    trainer.step()
    with torch.no_grad():
        assert trainer.model(torch.tensor([[1, 2]])).logits.dtype == torch.bfloat16
    push(rank.sync(trainer.model, engines), trainer)
    twin.load_state_dict(gathered(trainer.model))
    assert_serve(twin, engines[0])
    assert engines[1].weights_checksum() == rank.engine(twin.bfloat16()).weights_checksum()
    trainer.step()


SCENARIOS["fsdp2, mixed precision"] = partial(
    masters,
    partial(trainers.fsdp2, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16)),
    lambda model: {name: tensor.full_tensor() for name, tensor in model.state_dict().items()},
)
SCENARIOS["fsdp1, mixed precision"] = partial(
    masters, partial(trainers.fsdp1, mixed_precision=fsdp.MixedPrecision(torch.bfloat16)), lambda m: m.state_dict()
)
SCENARIOS["fsdp1, gathered until the backward pass"] = partial(
    trains, partial(trainers.fsdp1, sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP), tied, False
)


def sends_what_changed(wrap, rank):
    trainer, engine = wrap(adapted(tied())), Watched(rank.engine(tied()))
    model = trainer.model
    sync = rank.sync(model, [engine, rank.server])
    changing = {f"model.layers.{i}.{name}.weight" for i in (0, 1) for name in ("self_attn.q_proj", "mlp.down_proj")}
    sync.push()
    trainer.step()
    sync.push()
    assert engine.sent == changing
    if rank.number == 1:
        local(ModelSource(model).read().tensors["model.layers.1.mlp.up_proj.weight"]).mul_(2)
    sync.push()
    assert engine.sent == changing | {"model.layers.1.mlp.up_proj.weight"}
    assert_serve(model, engine, rank.server)
    if rank.number == 1:  # rank 0 has to gather everything for it
        engine.release_memory_occupation(["weights"], keep_weights=False)
    sync.push()
    assert engine.sent == dict(tied().named_parameters()).keys()
    assert_serve(model, engine, rank.server)


def survives_failures(wrap, rank):
    trainer = wrap(adapted(tied()))
    engine = rank.engine(tied())
    sync = rank.sync(trainer.model, [engine, rank.server])
    sync._source._bucket_bytes = 1
    full = torch.OutOfMemoryError("no room")
    for number, owner, method, effect in (
        (0, Links, "to", ConnectionError("no room")),
        (0, torch, "_foreach_copy_", full),
        (1, engine._backend.parts.copies[0], "write", full),
        (1, merge.LowRank, "apply", full),
        (1, ModelSource, "read", ValueError("no room")),
    ):
        trainer.step()
        kind = RuntimeError if effect is full else type(effect)
        versions = engine.weight_version, rank.server.weight_version
        with rank.patch_on(number, owner, method, side_effect=effect), pytest.raises(kind, match="no room"):
            sync.push()
        assert (engine.weight_version, rank.server.weight_version) == versions
        push(sync, trainer)
        assert_serve(trainer.model, engine, rank.server)

    part = next(part for part in trainer.parts() if part.numel()).view(-1)
    value, version = part[0].item(), rank.server.weight_version
    if rank.number == 1:
        part[0] = torch.nan
    with pytest.raises(ValueError, match=r"\.weight.* holds NaN"):
        sync.push()
    part[0] = value
    assert push(sync, trainer) == version + 1
    assert_serve(trainer.model, engine, rank.server)


for framework in ("fsdp2", "fsdp1_flat", "zero3"):
    for check in (sends_what_changed, survives_failures):
        SCENARIOS[f"{framework}, {check.__name__}"] = partial(check, getattr(trainers, framework))


@scenario
def zero3_with_lora_holds_one_bucket_at_a_time(rank):
    """Counts every storage that an operation makes during a push, for as long as it lives."""

    class Meter(TorchDispatchMode):
        live, peak = weakref.WeakKeyDictionary(), 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not function._schema.returns[0].alias_info:
                self.live[result.untyped_storage()] = result.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self.live.values()))
            return result

    sizes = {"num_hidden_layers": 8, "hidden_size": 256, "intermediate_size": 384}
    model, bucket = adapted(tiny_model(**sizes)), 1 << 20
    assert sum(parameter.nbytes for parameter in model.parameters()) > 10 * bucket
    engine, expected = rank.engine(tiny_model(**sizes)), rank.engine(model).weights_checksum()
    sync = rank.sync(trainers.zero3(model).model, engine)
    sync._source._bucket_bytes = bucket
    with Meter() as meter:
        sync.push()
    assert bucket / 2 < meter.peak < 2 * bucket, meter.peak
    assert engine.weights_checksum() == expected


@scenario
def adapters_merged_into_a_gathered_copy_are_refused(rank):
    import deepspeed

    trainer = trainers.zero3(model := adapted(tied()))
    sync = rank.sync(trainer.model, rank.server)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        model.merge_adapter()
        with pytest.raises(ValueError, match="unmerge_adapter"):
            sync.push()
        model.unmerge_adapter()
        sync.push()
    assert_serve(trainer.model, rank.server)


# How ranks share the work


@scenario
def one_rank_has_the_engine(rank):
    remote, own = [(0, rank.server), (1, rank.server)], [(0, rank.engine(tied()))]
    for trainer, owners in ((trainers.ddp(tied()), remote), (trainers.fsdp2(tied()), remote + own)):
        for owner, engine in owners:
            trainer.step()
            version = everywhere(engine.weight_version)[owner]
            assert push(rank.sync(trainer.model, engine if rank.number == owner else []), trainer) == version + 1
            assert_matches(trainer.model, everywhere(sample(engine))[owner])


@scenario
def no_rank_has_an_engine(rank):
    with pytest.raises(ValueError, match="no rank has an engine"):
        rank.sync(tied(), []).push()


@scenario
def a_broadcast_leaves_the_trainers_group_alone(rank):
    trainer, engine = trainers.fsdp2(tied()), rank.engine(tied())
    syncs = rank.sync(trainer.model, rank.server, "nccl"), rank.sync(trainer.model, engine)
    for step in range(2):
        trainer.step(step)
        version = everywhere(rank.server.weight_version)[0]
        assert [push(sync, trainer) for sync in syncs] == [version + 1, step + 1]
        assert_serve(trainer.model, engine, rank.server)
    assert [type(link).__name__ for link in syncs[0]._links._links] == ([] if rank.number else ["BroadcastLink"])


@scenario
def ranks_that_disagree_all_raise(rank):
    trainer = trainers.fsdp2(model := adapted(tied()))
    sync, version = rank.sync(model, rank.server), rank.server.weight_version
    for arguments, named in (
        ({"version": rank.number}, "differ in version"),
        ({"in_flight": ["wait", "abort"][rank.number]}, "differ in in_flight"),
        ({"version": [None, -1][rank.number]}, "version must be"),
    ):
        with pytest.raises(ValueError, match=named):
            sync.push(**arguments)
    with ExitStack() as stack:
        if rank.number:
            stack.enter_context(model.disable_adapter())
        with pytest.raises(ValueError, match="differ in their models"):
            sync.push()
    closed = rank.sync(model, rank.server)
    if rank.number:
        closed.close()
    with pytest.raises(RuntimeError, match="closed"):
        closed.push()
    assert push(sync, trainer) == version + 1


@scenario
def an_absent_rank_times_the_other_out(rank):
    trainer = trainers.fsdp2(tied())
    for present in (0, 1):  # the second time, a forward has left the root gathered, and it must stay so on both
        if rank.number == present:
            with pytest.raises(TimeoutError, match=f"rank {1 - present} .* all_ranks=False"):
                rank.sync(trainer.model, rank.engine(tied()), timeout=0.2).push()
        trainer.step()
        push(rank.sync(trainer.model, rank.server), trainer)
        assert_serve(trainer.model, rank.server)


@scenario
def one_rank_pushes_alone(rank):
    trainer = trainers.ddp(tied())
    trainer.step()
    if rank.number == 1:
        rank.sync(trainer.model, rank.server, all_ranks=False).push()
        assert rank.sync(trainer.model, rank.engine(tied()), timeout=5).push() == 1  # which needs no option
    dist.barrier()
    assert_serve(trainer.model, rank.server)

    early = rank.sync(model := tied(), rank.server, all_ranks=False)
    trainers.fsdp2(model)
    for call in (early.push, lambda: WeightSync(model, rank.server, all_ranks=False)):
        with pytest.raises(ValueError, match="every rank has to push"):
            call()


@scenario
def the_store_does_not_grow(rank):
    sync, counts = rank.sync(tied(), rank.server), set()
    for _ in range(5):
        sync.push()
        counts.update(everywhere(dist.distributed_c10d._get_default_store().num_keys()))
    assert len(counts) == 1


def main(url, folder, results, *names):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    with RolloutClient(url) as server:

        def run(name):
            gc.collect()
            gc.freeze()  # DeepSpeed collects at every start, and the imports have left much to go through
            with Rank(server, folder) as rank:
                SCENARIOS[name](rank)

        record(results, names, run)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
