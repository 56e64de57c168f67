import pytest
import torch
from peft import LoraConfig
from quantized_models import WIDE, in_4_bits
from training import logged, policy
from trl_training import assert_on_policy, trainer_for

from integrations.trl import use_rollout
from rollout import UnsupportedError, token_logprobs


@pytest.mark.parametrize("options", [{"packed": True}, {"packed": False}, {"share_weights": True}])
def test_qlora_trains_on_policy(tmp_path, options):
    extras = {"peft_config": LoraConfig(r=4, target_modules="all-linear")}
    trainer = trainer_for(tmp_path, model=in_4_bits(policy(**WIDE), tmp_path / "base"), extras=extras, beta=0.1)
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:  # TRL puts a quantised model's adapter in bf16
            parameter.data = parameter.data.float()
    use_rollout(trainer, **options)
    trainer.train()
    assert_on_policy(trainer)
    assert logged(trainer, "kl")[-1] > 1e-4


@pytest.mark.filterwarnings("error::integrations.drift.DriftWarning")
@pytest.mark.parametrize("options", [{"quantization": "fp8"}, {"kv_cache_dtype": "fp8_e4m3"}])
def test_fp8_samples_are_corrected_for_and_raise_no_alarm(tmp_path, options):
    trainer = trainer_for(tmp_path, model=policy(initializer_range=0.15))
    use_rollout(trainer, **options)
    trainer.train()
    assert max(logged(trainer, "rollout/logprob_gap")) > 0.05
    assert min(logged(trainer, "sampling/importance_sampling_ratio/max")) > 1.01
    assert torch.tensor(logged(trainer, "grad_norm")).gt(0).all()


def test_neither_is_exact(tmp_path):
    extras = {"peft_config": LoraConfig(r=4)}
    qlora = trainer_for(tmp_path, model=in_4_bits(policy(**WIDE), tmp_path / "base"), extras=extras)
    with pytest.raises(UnsupportedError, match="quantised"):
        token_logprobs(qlora.model, [[1]], [[2]], exact=True)
    in_fp8 = [(trainer_for(tmp_path), each) for each in ({"quantization": "fp8"}, {"kv_cache_dtype": "fp8_e4m3"})]
    for trainer, options in (qlora, {}), *in_fp8:
        use_rollout(trainer, packed=True, deterministic=True, **options)
        with pytest.raises(ValueError, match="quantised"):
            trainer.train()
