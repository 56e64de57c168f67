"""Which GPUs an actor sees where Ray is told not to say. They exist only in Ray's books."""

import os
import shutil

import pytest
import ray
from ray.util.placement_group import placement_group

from integrations.ray import RolloutPool
from integrations.ray.actor import EngineActor
from integrations.ray.placement import reserve, share
from rollout import StateError

NODE = "2,3,5,10"


@pytest.fixture(scope="module", autouse=True)
def four_gpus(start_ray):
    with start_ray(gpus=4, RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1", CUDA_VISIBLE_DEVICES=NODE):
        yield


def test_ray_itself_leaves_every_gpu_visible():
    assert ray.get(ray.remote(num_gpus=1)(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).remote()) == NODE


def test_whole_gpus_and_fractions_of_one():
    class Looking(EngineActor):
        """Starts no engine."""

        async def visible(self):
            return os.environ["CUDA_VISIBLE_DEVICES"].split(",")

    group = placement_group([{"GPU": 1}] * 2)
    ranks, halves = reserve(1, cpus=0, gpus=2), share(group, [0, 0, 1], 3, cpus=0, gpus=0.5)
    places = [ranks.actor_options(0), *map(halves.actor_options, range(3))]
    actors = [ray.remote(Looking).options(**place).remote() for place in places]
    two, first, same, other = ray.get([actor.visible.remote() for actor in actors])
    assert first == same
    assert sorted([*two, *first, *other], key=int) == NODE.split(",")
    assert two == sorted(two, key=int)
    ranks.free()
    ray.util.remove_placement_group(group)


def test_a_pools_actor_has_its_gpu_and_a_successor_never_serves_another_commit(saved, tmp_path):
    repository = tmp_path / "models--team--tiny"  # as the hub's cache has it
    for commit, checkpoint in zip("ab", saved, strict=True):
        shutil.copytree(checkpoint.folder, repository / "snapshots" / (commit * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    options = {"gpus_per_actor": 1, "device": "cpu", "download_dir": str(tmp_path), "max_restarts": 1}
    with RolloutPool("team/tiny", 1, **options) as pool:
        [actor] = pool.stats()["actors"]
        assert actor["visible_devices"] in NODE.split(",")
        (repository / "refs" / "main").write_text("b" * 40)
        os.kill(actor["pid"], 9)
        with pytest.raises(StateError, match="team/tiny have changed"):
            pool.rollout([[5, 6]], max_new_tokens=1)
