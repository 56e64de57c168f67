"""Workers on threads of this process, which spares a test the seconds in which a process imports torch."""

from concurrent.futures import wait

from rollout.distributed import rendezvous
from rollout.distributed.rpc import RpcChannel
from rollout.distributed.tp_worker import TPWorker
from weight_sync.deadline import spawn


class ThreadWorkers:
    def __init__(self, invitation, devices):
        self.workers = {}
        self._ends = [spawn(self._work, invitation, rank, device) for rank, device in devices.items() if rank]

    def _work(self, invitation, rank, device):
        self.workers[rank] = TPWorker(RpcChannel(rendezvous.connect(invitation, rank), trusted=True), rank, device)
        self.workers[rank].start().result()

    def check(self):
        for end in self._ends:
            if end.done():
                end.result()

    def stop(self, patience=5):
        wait(self._ends, patience)


def workers_of(engine):
    return [worker for driver in engine._backend.parts.drivers for worker in driver._workers.workers.values()]
