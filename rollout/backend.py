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
from rollout.common.modalities import MEDIA_ARGUMENTS, media_of
from rollout.core.seeds import Seeds, derive
from rollout.text.media.sources import by_prompt, is_media_list
from rollout.text.parts import count_prompts

__all__ = [
    "MEDIA_ARGUMENTS",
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
    "by_prompt",
    "checks",
    "count_prompts",
    "derive",
    "is_media_list",
    "media_of",
]
