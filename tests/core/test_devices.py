"""The dtype for GPUs that the tests do not have, of which only the compute capability is pretended."""

import pytest
import torch

from rollout.common.options import EngineOptions
from rollout.core.placement import pick_dtype

T4, H100 = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.fixture(autouse=True)
def capabilities(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", {T4: (7, 5), H100: (9, 0)}.get)


@pytest.mark.parametrize(
    ("stored", "devices", "chosen"),
    [
        (torch.bfloat16, [H100], torch.bfloat16),
        (torch.bfloat16, [T4], torch.float16),
        (torch.bfloat16, [H100, T4], torch.float16),
        (torch.float32, [T4], torch.float32),
    ],
)
def test_auto_gives_a_dtype_that_every_device_has(stored, devices, chosen):
    assert pick_dtype(EngineOptions(), stored, devices) == chosen


def test_bfloat16_is_refused_where_it_was_asked_for_and_is_missing():
    with pytest.raises(ValueError, match=r"cuda:0 has no bfloat16.*float16"):
        pick_dtype(EngineOptions.parse({"dtype": "bfloat16"}), None, [T4])
