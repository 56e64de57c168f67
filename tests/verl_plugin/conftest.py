import os

import pytest
from entry_point import LOOPBACK, ON_CPU

os.environ.update(LOOPBACK | ON_CPU)  # read when Ray and verl are imported

import torch.distributed as dist
from local_trainer import LocalTrainer


@pytest.fixture(scope="module")
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
            patch.setenv(name, value)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@pytest.fixture
def make_trainer(one_rank, saved):
    trainers = []

    def make(*overrides, folder=saved[0].folder):
        trainers.append(LocalTrainer(folder, *overrides))
        return trainers[-1]

    yield make
    for trainer in trainers:
        trainer.engine.shutdown()
