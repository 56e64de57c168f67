import copy
import os
import signal

import pytest
from serving import until
from support import assert_matches, random_prompts

from integrations.ray import RolloutPool
from weight_sync import WeightSync

pytestmark = pytest.mark.gpu


def test_actors_beside_the_trainer_take_a_push_and_come_back_with_it(trainers_group, saved):
    share = {"placement_group": trainers_group, "bundles": [0, 0], "gpus_per_actor": 0.25, "cpus_per_actor": 0.25}
    model, prompts = copy.deepcopy(saved[1].model).cuda(), random_prompts(5, 40, 9, 17)
    with RolloutPool(saved[0].folder, 2, **share, max_running_requests=4, chunked_prefill_size=64) as pool:
        assert pool.stats()["device"].startswith("cuda")
        WeightSync(model, pool).push()
        os.kill(pool.stats()["actors"][0]["pid"], signal.SIGKILL)
        with pool.awake():
            assert_matches(model, pool.rollout(prompts, n=2, max_new_tokens=8))
            until(lambda: pool.stats()["restarts"] and all(pool.stats()["actors"]), 120)
            assert_matches(model, pool.rollout(prompts, n=2, max_new_tokens=8))
        assert all(actor["generated_tokens"] for actor in pool.stats()["actors"])
