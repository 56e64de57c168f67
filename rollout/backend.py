"""What a back end in another package, such as the Ray pool's, builds on. It is not for trainers."""

from rollout.api.backend import (
    Backend,
    Call,
    ContinueCall,
    GenerateCall,
    LogprobsCall,
    PoolingCall,
    RolloutCall,
    StreamedCall,
)
from rollout.api.base import BaseEngine
from rollout.common import checks
from rollout.core.seeds import Seeds, derive
from rollout.text.parts import count_prompts

__all__ = [
    "Backend",
    "BaseEngine",
    "Call",
    "ContinueCall",
    "GenerateCall",
    "LogprobsCall",
    "PoolingCall",
    "RolloutCall",
    "Seeds",
    "StreamedCall",
    "checks",
    "count_prompts",
    "derive",
]
