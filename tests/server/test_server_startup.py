"""What a launch checks, and its warm-up and health probe on models of each kind. No port is opened."""

import asyncio
import socket

import pytest
from quantized_files import awq_model, save_awq
from support import tiny_model
from transformers import AutoModelForSequenceClassification
from vision_models import tiny_vision_model

from rollout.cli import main
from rollout.server.health import Health
from rollout.server.startup import warm_engine


@pytest.fixture
def start(monkeypatch, tmp_path):
    def start(model, *flags, save=lambda model, folder: model.save_pretrained(folder)):
        save(model, tmp_path)
        served = []
        monkeypatch.setattr("rollout.server.process.serve", lambda settings, listener: served.append(settings))
        monkeypatch.setattr("rollout.cli._log_to_stderr", lambda level: None)
        monkeypatch.setattr("rollout.cli.serve.listen", lambda *_: socket.socket())
        assert main(["serve", str(tmp_path), "--device=cpu", "--allow-no-api-key", *flags]) == 0
        return warm_engine(served[0], None)

    return start


@pytest.mark.parametrize(
    "make",
    [
        lambda: AutoModelForSequenceClassification.from_config(tiny_model(pad_token_id=0).config),
        lambda: tiny_model().model,
        lambda: tiny_vision_model("qwen2_5_vl", image_token_id=0, video_token_id=1),
    ],
    ids=["score", "encode", "image token 0"],
)
def test_warm_up_and_health_compute_on_any_model(start, make):
    with start(make()) as engine:
        before = engine.stats()["prefilled_tokens"]
        assert asyncio.run(Health(engine, 10).check_by_generating()) == "ready"
        assert (before, engine.stats()["prefilled_tokens"]) == (1, 2)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--quantization=gptq", "asks for gptq, but .* is not quantised"),
        ("--enable-return-routed-experts", "--enable-return-routed-experts: .* needs a model with experts"),
    ],
)
def test_a_flag_that_the_model_cannot_honour_is_refused(start, flag, message):
    with pytest.raises(ValueError, match=message), start(tiny_model(), flag):
        pass


def test_quantization_must_name_the_checkpoints_own_method(start):
    with start(awq_model(), "--quantization=awq_marlin", save=save_awq) as engine:
        assert engine.stats()["prefilled_tokens"] == 1
    for method in ("bitsandbytes", "compressed-tensors", "gptq", "mxfp4"):
        launch = start(awq_model(), f"--quantization={method}", save=save_awq)
        with pytest.raises(ValueError, match=f"asks for {method}, but .* is quantised with awq"), launch:
            pass
