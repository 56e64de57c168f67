"""Cycles of push, resume, rollout and release, with mishaps at random. With -s, it prints what it saw."""

import gc
import math
import random
import threading
from collections import Counter

import psutil
import pytest
import torch
from core.harness import PATIENCE, in_thread
from support import VOCAB, gaps, random_prompts, reference_logprobs, tiny_model

from rollout import StateError
from weight_sync import WeightSync
from weight_sync.manifest import Manifest

NORM = "model.norm.weight"


class Soak:
    def __init__(self, model, engine):
        self.model, self.engine, self.sync = model, engine, WeightSync(model, engine)
        self.chance, self.seen, self.worst = random.Random(0), Counter(), 0.0
        self.targets = [tiny_model(seed=seed).to(model.device) for seed in range(3)]
        self.history = random_prompts(60)[0]  # every cycle has it, so a stale prefix would show
        self.left = None

    def cycle(self):
        chance, engine = self.chance, self.engine
        with torch.no_grad():
            for own, target in zip(self.model.parameters(), chance.choice(self.targets).parameters(), strict=True):
                own.lerp_(target, 0.3)
        self.mishap(0.3, self.push_nan, self.push_wrong_shape, self.push_half)
        version = self.sync.push()
        engine.resume_memory_occupation()
        if self.left is not None:
            self.go_on(version)
        self.mishap(0.4, self.bad_id, self.bad_option, self.failing_processor)
        batch = self.rollout()
        assert {each for row in batch.weight_versions for each in row} <= {version}
        self.note(gaps(self.model, batch.select(chance.sample(range(len(batch)), min(len(batch), 3)))))
        self.left = batch.select(batch.aborted_rows[:2]) if batch.aborted_rows else None
        engine.release_memory_occupation(chance.choice([None, None, ["kv_cache"]]), keep_weights=chance.random() < 0.7)

    def mishap(self, odds, *kinds):
        if self.chance.random() < odds:
            kind = self.chance.choice(kinds)
            kind()
            self.seen[kind.__name__] += 1

    def note(self, distances):
        self.seen["tokens checked"] += len(distances)
        self.worst = max([self.worst, *distances.tolist()])
        assert (distances < 1e-4).all()

    def rollout(self):
        chance = self.chance
        fresh = random_prompts(*(chance.randint(1, 80) for _ in range(chance.randint(1, 6))), seed=chance.random())
        prompts = [self.history[: chance.choice([0, 40, 60])] + prompt for prompt in fresh]
        options = {"n": chance.randint(1, 4), "max_new_tokens": [chance.randint(1, 60) for _ in prompts], "rid": "call"}
        options |= chance.choice([{}, {"top_k": 2}, {"finish_groups": 1}, {"stop_token_ids": [*range(20)]}])
        call = in_thread(self.engine.rollout, prompts, seed=chance.randrange(99), **options)
        if chance.random() < 0.3:
            threading.Event().wait(chance.random() / 100)
            self.engine.abort_request("call")
        batch = call.result(PATIENCE)
        self.seen["aborted samples"] += len(batch.aborted_rows)
        return batch

    def go_on(self, version):
        batch = self.engine.continue_rollout(self.left)
        for row, old in enumerate(map(len, self.left.completion_ids)):
            assert set(batch.weight_versions[row][old:]) == {version}
            expected = reference_logprobs(self.model, batch.prompt_ids[row], batch.completion_ids[row])
            self.note((expected - torch.tensor(batch.logprobs[row])).abs()[old:])
        self.seen["continued samples"] += len(batch)

    def push_nan(self):
        weight = self.model.get_parameter(NORM).data
        before, weight[0] = weight[0].item(), math.nan
        with pytest.raises(ValueError, match="NaN"):
            self.sync.push()
        weight[0] = before

    def push_wrong_shape(self):
        with pytest.raises(ValueError, match="shape"):
            self.engine.update_weights_from_tensor({NORM: torch.ones(3)})

    def push_half(self):
        with self.engine.open_update(Manifest({NORM: (64,)}, full=False)) as update:
            update.write([(NORM, torch.zeros(64))])
        with pytest.raises(StateError, match="half written"):
            self.engine.rollout([[1]])

    def bad_id(self):
        with pytest.raises(ValueError, match="outside the vocabulary"):
            self.engine.rollout([self.history, [VOCAB]])

    def bad_option(self):
        with pytest.raises(ValueError, match="top_p"):
            self.engine.rollout([self.history], top_p=2)

    def failing_processor(self):
        with pytest.raises(ZeroDivisionError):
            self.engine.rollout([self.history], n=2, custom_logit_processor=lambda *_: 1 / 0)

    def holdings(self):
        self.engine.release_memory_occupation(keep_weights=False)
        gc.collect()
        found = {"host MiB": psutil.Process().memory_info().rss / 2**20, "objects": len(gc.get_objects())}
        if self.model.device.type == "cuda":
            free, total = torch.cuda.mem_get_info()
            found |= {"GPU MiB": (total - free) / 2**20, "tensor MiB": torch.cuda.memory_allocated() / 2**20}
        return found | {"files": psutil.Process().num_fds()}


@pytest.mark.parametrize(("cycles", "device"), [(40, "cpu"), pytest.param(1000, "cuda", marks=pytest.mark.gpu)])
def test_memory_stays_flat_and_logprobs_right(make_engine, cycles, device):
    model = tiny_model().to(device)
    soak, marks = Soak(model, make_engine(model, device=device, max_total_tokens=512, speculation="on")), []
    for cycle in range(1, cycles + 1):
        soak.cycle()
        if cycle % (cycles // 5) == 0:
            marks.append(soak.holdings())
    print(*marks, soak.seen, f"largest gap {soak.worst:.1e}", soak.engine.stats()["replicas"], sep="\n")
    allowed = {"host MiB": 40, "objects": 1000, "GPU MiB": 4, "tensor MiB": 1, "files": 0}
    for name, first in marks[1].items():  # by then, whatever is made once has been made
        assert marks[-1][name] - first <= allowed[name], name
    assert len(+soak.seen) == 9
