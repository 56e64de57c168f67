"""Followers on threads of this process, which spares a test the seconds in which a process imports torch."""

from concurrent.futures import wait

from rollout.parallel import rendezvous
from rollout.parallel.follower import Follower
from rollout.parallel.wire import Wire
from weight_sync.deadline import spawn


class ThreadWorkers:
    def __init__(self, invitation, devices):
        self.followers = {}
        self._ends = [spawn(self._follow, invitation, rank, device) for rank, device in devices.items() if rank]

    def _follow(self, invitation, rank, device):
        self.followers[rank] = Follower(Wire(rendezvous.connect(invitation, rank), trusted=True), rank, device)
        self.followers[rank].start().result()

    def check(self):
        for end in self._ends:
            if end.done():
                end.result()

    def stop(self, patience=5):
        wait(self._ends, patience)


def followers_of(engine):
    return [follower for team in engine._parts.followers for follower in team._workers.followers.values()]
