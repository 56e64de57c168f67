"""What the asynchronous trainer's other process must be able to import."""

import asyncio

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop


def high_ids(completion_ids, **_):
    return [sum(ids) / len(ids) / 320 for ids in completion_ids]


class Recording(AsyncRolloutLoop):
    async def setup(self):
        self.client = self.context = "the user's own"

    async def generate_one_turn(self, prompt_ids):
        turn = await super().generate_one_turn(prompt_ids)
        await asyncio.to_thread(self._note, turn)
        return turn

    def _note(self, turn):
        assert len(turn.weight_versions) == len(turn.output_ids)
        with open(f"{self.config.output_dir}/versions", "a") as file:  # noqa: PTH123
            print(*turn.weight_versions, file=file)
