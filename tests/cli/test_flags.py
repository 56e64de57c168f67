import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rollout.cli import main, make_parser
from rollout.common.options import EngineOptions
from rollout.core.placement import place
from rollout.protocol import flags, sglang_flags

LLAMA_FACTORY = """
    --model-path org/model --dtype auto --context-length 4096 --mem-fraction-static 0.7 --tp-size 1
    --download-dir None --log-level error --port 31000
"""
LLAMA_FACTORY_LORA = "--max-loras-per-batch 1 --lora-backend triton --lora-paths lora0=adapter --disable-radix-cache"
AREAL = """
    --tokenizer-path org/model --tokenizer-mode auto --load-format auto --trust-remote-code --tp-size 1
    --base-gpu-id 2 --nnodes 1 --node-rank 0 --dist-init-addr localhost:20000 --model-path org/model --random-seed 1
    --disable-radix-cache --torch-compile-max-bs 32 --triton-attention-num-kv-splits 8 --num-continuous-decode-steps 1
    --attention-backend fa3 --context-length 32768 --mem-fraction-static 0.9 --chunked-prefill-size -1
    --max-prefill-tokens 32768 --schedule-policy lpm --schedule-conservativeness 1.0 --cpu-offload-gb 0
    --dtype bfloat16 --kv-cache-dtype auto --dp-size 1 --ep-size 1 --max-loaded-loras 8 --lora-backend triton
    --log-level warning --log-level-http warning --log-requests-level 0 --enable-metrics --decode-log-interval 1
    --host 127.0.0.1 --port 31000
"""


@pytest.fixture(autouse=True)
def warnings_are_logged(caplog):
    caplog.set_level("WARNING", "rollout")


def settled(line):
    args = make_parser().parse_args(["serve", *line.split()])
    sglang_flags.translate(args)
    return args


def options_of(line):
    return EngineOptions.parse(flags.engine_options(settled(line)))


def test_every_engine_option_is_a_flag():
    words = ["generate", "--input", "a", "--output", "b"]
    # One is for a live model, and other users could read the other on a command line.
    names = {option.name for option in dataclasses.fields(EngineOptions)} - {"share_weights", "dist_secret"}
    for name in names:
        words += [flags.flag(name)] if getattr(EngineOptions(), name) is False else [flags.flag(name), "1"]
    assert set(flags.engine_options(make_parser().parse_args(words))) == names


def test_the_launch_command_of_llama_factory(caplog):
    assert flags.model_name(settled(LLAMA_FACTORY)) == "org/model"
    assert options_of(LLAMA_FACTORY) == EngineOptions(context_length=4096, mem_fraction_static=0.7)
    assert not caplog.records
    assert options_of(f"{LLAMA_FACTORY} {LLAMA_FACTORY_LORA}").lora_paths == {"lora0": "adapter"}


def test_values_that_ask_for_the_default():
    unset = "--lora-paths --allowed-media-domains None --allowed-local-media-path None"
    assert flags.engine_options(settled(f"m {unset}")) == {}
    assert options_of("m --model-impl sglang --quantization gptq") == EngineOptions()
    assert options_of("m --quantization unquant") == options_of("m --quantization None") == EngineOptions()
    assert options_of("m --quantization fp8") == EngineOptions(quantization="fp8")
    with pytest.raises(ValueError, match="quantization must be"):
        options_of("m --quantization w8a8_int8")


def test_the_launch_command_of_areal(caplog):
    assert options_of(f"{AREAL} --skip-tokenizer-init") == EngineOptions(
        dtype=torch.bfloat16,
        device=torch.device("cuda:2"),
        context_length=32768,
        mem_fraction_static=0.9,
        chunked_prefill_size=-1,
        disable_radix_cache=True,
        random_seed=1,
        trust_remote_code=True,
        skip_tokenizer_init=True,
        dist_init_addr=("localhost", 20000),
    )
    [warning] = caplog.messages
    assert all(name in warning for name in ("--attention-backend fa3", "--schedule-policy", "--cpu-offload-gb"))


def test_flags_of_slime_and_older_names():
    args = settled(
        "m --enable-memory-saver --nccl-port 1 --gpu-id-step 1 --base-gpu-id 0 --tp 1 --pp-size 1 --skip-server-warmup "
        "--enable-draft-weights-cpu-backup --cuda-graph-bs 1 2 4 --stream-output --tokenizer-path other"
    )
    assert args.enable_memory_saver
    assert args.incremental_streaming_output
    assert flags.engine_options(args) == {"tp_size": 1, "tokenizer_path": "other"}


@pytest.mark.parametrize(
    ("line", "gpus"),
    [
        ("--tp 2 --dp 2", [0, 1, 2, 3]),
        ("--tp 2 --base-gpu-id 3", [3, 4]),
        ("--tp 2 --dp 2 --base-gpu-id 1 --gpu-id-step 2", [1, 3, 5, 7]),
        ("--tp 2 --device cuda --base-gpu-id 0 --gpu-id-step 4", [0, 4]),
        ("--tp 4 --nnodes 2 --node-rank 1 --dist-init-addr 127.0.0.1:1 --gpu-id-step 2", [0, 2]),
        ("--base-gpu-id 5 --gpu-id-step 2", [5]),
        ("--dp 2 --devices 6 cuda:2", [6, 2]),
        ("--dp 2 --devices 6,2", [6, 2]),
    ],
)
def test_the_gpus_of_the_ranks(monkeypatch, line, gpus):
    for name, value in {"is_available": True, "device_count": 8, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert place(options_of(f"m {line}"), None) == [torch.device("cuda", gpu) for gpu in gpus]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tp 2 --gpu-id-step 2 --devices 0 1", "--gpu-id-step .* cannot be combined"),
        ("--tp 2 --gpu-id-step 2 --device cpu", "--gpu-id-step .* cannot be combined"),
        ("--tp 2 --base-gpu-id 2 --devices 0 1", "--base-gpu-id and --devices"),
        ("--tp 2 --gpu-id-step 0", "--gpu-id-step must be"),
        ("--base-gpu-id -1", "--base-gpu-id must be"),
    ],
)
def test_flags_that_disagree_on_the_gpus(line, message):
    with pytest.raises(ValueError, match=message):
        settled(f"m {line}")


@pytest.mark.parametrize(
    ("given", "neutral"),
    [
        ("--completion-template star_coder", "--completion-template None"),
        ('--preferred-sampling-params {"top_k":5}', "--preferred-sampling-params {}"),
        ("--pp-size 2", "--pipeline-parallel-size 1"),
        ("--enable-dp-attention", ""),
        ("--base-gpu-id 1 --device cpu", "--base-gpu-id 0 --device cpu"),
    ],
)
def test_a_flag_that_would_change_results_is_refused_unless_it_is_neutral(given, neutral):
    settled(f"m {neutral}")
    with pytest.raises(ValueError, match=given.split()[0]):
        settled(f"m {given}")


@pytest.mark.parametrize("name", ["--api-kye", "--admin-api-key", "--mem-fraction"])
def test_a_flag_that_is_unknown_or_refused_is_named_without_its_value(name, capsys):
    assert main(["serve", "m", name, "secret"]) == 2
    error = capsys.readouterr().err
    assert name in error
    assert "secret" not in error


@pytest.mark.parametrize(
    ("line", "code", "text"),
    [
        ("--help", 0, "doctor"),
        ("generate --help", 0, "--top-p"),
        ("serve m --pp-size 2", 2, "--pp-size"),
        ("generate m --input a --output b --top-p 2", 2, "top_p must be in (0, 1]"),
    ],
)
def test_help_and_flag_errors_do_not_import_torch(line, code, text):
    command = [sys.executable, "-X", "importtime", "-m", "rollout", *line.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert done.returncode == code
    assert text in done.stdout + done.stderr
    assert "rollout.cli" in imported
    assert "torch" not in imported
