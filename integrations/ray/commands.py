"""One command for all engines. Afterwards, every actor that serves has the weights that the record describes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from integrations.ray.dispatch import Dispatcher
from integrations.ray.fleet import Fleet
from integrations.ray.member import LostError, Member
from integrations.ray.record import Stamp, Step

Remember = Callable[[frozenset[Stamp]], object]  # puts a command on the record


class Commands:
    def __init__(self, fleet: Fleet, work: Dispatcher) -> None:
        self._fleet, self._work = fleet, work

    async def run(
        self,
        step: Step,
        options: Mapping[str, Any],
        in_flight: str,
        remember: Remember | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """If no actor lives through it, it has not happened, and their successors get it."""
        with self._work.holding(in_flight):
            for _ in range(self._fleet.plan.max_restarts + 1):
                try:
                    async with self._work.exclusive(in_flight) as members:
                        check()
                        return self.conclude(await self._fleet.ask(members, "apply", step, options), remember)
                except LostError as error:
                    reason = error
        raise RuntimeError(f"every actor that was given the command was lost: {reason}")

    def conclude(self, answers: Mapping[Member, Any], remember: Remember | None) -> list[Any]:
        """A change of weights cannot be taken back, so if one actor has made it, those that refused are replaced."""
        errors = {member: error for member, error in answers.items() if isinstance(error, BaseException)}
        done = [answer for member, answer in answers.items() if member not in errors]
        if errors and not (done and remember):
            raise next(iter(errors.values()))
        for member, error in errors.items():
            member.lose(f"it refused what the others took: {error!r}")
        self._fleet.record.status = done[0].status
        if remember is not None:
            remember(frozenset(each.stamp for each in done))
        return [each.result for each in done]
