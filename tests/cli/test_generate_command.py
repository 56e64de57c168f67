import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import vision_models
from safetensors.torch import save_file
from serving import with_adapter
from support import reference_logprobs, tiny_model
from tiny_tokenizers import byte_level
from transformers import AutoProcessor

from rollout import RolloutEngine, StateError
from rollout.cli import main

CHAT = [{"role": "user", "content": "the cat"}]
PROMPTS = [{"id": index, "prompt": "the cat sat"[: index + 1]} for index in range(6)]


class Command:
    """`rollout generate` on files in one folder."""

    def __init__(self, model, folder, capsys):
        self.model, self.input, self.output = model, folder / "in.jsonl", folder / "out.jsonl"
        self._capsys = capsys
        self.write(PROMPTS)

    def write(self, lines):
        self.input.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))

    def words(self, *flags):
        files = ["generate", self.model, "--input", self.input, "--output", self.output]
        usual = ["--device", "cpu", "--max-running-requests", 4, "--max-new-tokens", 5, "-n", 2, "--seed", 0]
        return list(map(str, [*files, *usual, *flags]))

    def __call__(self, *flags):
        code = main(self.words(*flags))
        self.stderr = self._capsys.readouterr().err
        return code

    def records(self):
        return [json.loads(line, parse_constant=pytest.fail) for line in self.output.read_text("utf-8").splitlines()]

    def tokens(self):
        return [[sample["completion_ids"] for sample in record["samples"]] for record in self.records()]

    def assert_refused(self, message, *flags):
        before = self.output.read_bytes() if self.output.is_file() else None
        assert self(*flags) == 2
        assert self.stderr.count(message) == 1, self.stderr
        assert (self.output.read_bytes() if self.output.is_file() else None) == before


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return folder


@pytest.fixture
def generate(saved, tmp_path, capsys):
    return Command(saved, tmp_path, capsys)


@pytest.fixture
def calls(monkeypatch):
    """The prompts that reached the engine. A test may set `calls.before`, which is awaited ahead of each."""

    class Calls(list):
        async def before(self):
            pass

    calls, rollout = Calls(), RolloutEngine.async_rollout

    async def watched(engine, prompts, **options):
        calls.extend(prompts)
        await calls.before()
        return await rollout(engine, prompts, **options)

    monkeypatch.setattr(RolloutEngine, "async_rollout", watched)
    return calls


@pytest.fixture
def no_model(monkeypatch):
    return lambda: monkeypatch.setattr(RolloutEngine, "__init__", lambda *_, **__: pytest.fail("the model was loaded"))


def test_each_kind_of_prompt_gets_its_samples_in_the_order_of_the_input(generate):
    tokenizer, model = byte_level(), tiny_model()
    lines = [
        {"prompt": "the cat", "answer": {"gold": "é\u2028"}, "samples": 1, "sampling_params": {"max_new_tokens": 30}},
        {"prompt": [5, 6, 7], "messages": None, "sampling_params": {"n": 3, "max_new_tokens": None}},
        {"input_ids": [8, 9]},
        {"prompt": CHAT},
        {"messages": CHAT, "tools": [{"name": "add"}], "chat_template_kwargs": {"opening": "So"}},
    ]
    generate.write(lines)
    assert generate("--temperature", 0.7, "--sampling-params", '{"ignore_eos": true}') == 0
    records = generate.records()
    assert [record["input"] for record in records] == lines
    assert [record["line"] for record in records] == [1, 2, 3, 4, 5]
    assert [list(map(len, group)) for group in generate.tokens()] == [[30, 30], [5, 5, 5], [5, 5], [5, 5], [5, 5]]
    assert [record["prompt_ids"] for record in records[1:3]] == [[5, 6, 7], [8, 9]]
    assert [tokenizer.decode(records[index]["prompt_ids"]) for index in (0, 3, 4)] == [
        "<s>the cat",
        "<s><|turn|>user\nthe cat<|turn|>assistant\n",
        "<s>[add]<|turn|>user\nthe cat<|turn|>assistant\nSo",
    ]
    for record in records:
        for sample in record["samples"]:
            expected = reference_logprobs(model, record["prompt_ids"], sample["completion_ids"], 0.7)
            torch.testing.assert_close(torch.tensor(sample["logprobs"]), expected, atol=1e-4, rtol=0)
            assert sample["text"] == tokenizer.decode(sample["completion_ids"], skip_special_tokens=True)
            assert sample["finish_reason"] == "length"


def test_chat_stops_and_details(generate):
    tokenizer = byte_level()
    generate.write([{"text": "the cat"}])
    options = {"logit_bias": {tokenizer.convert_tokens_to_ids("x"): 50}, "top_logprobs_num": 2}
    assert generate("--chat", "--stop", "xxx", "--stop", "y", "--sampling-params", json.dumps(options)) == 0
    [record] = generate.records()
    sample = record["samples"][0]
    assert tokenizer.decode(record["prompt_ids"]) == "<s><|turn|>user\nthe cat<|turn|>assistant\n"
    assert (sample["finish_reason"], sample["text"]) == ("stop", "")
    assert [len(top) for top in sample["top_logprobs"]] == [2, 2, 2]


@pytest.mark.parametrize("flags", [("--top-k", 1), ("--top-p", 0.001), ("--min-p", 1)])
def test_truncation_flags_reach_the_engine(generate, flags):
    assert generate(*flags) == 0
    assert all(first == second for first, second in generate.tokens())


def test_equal_lines_and_other_seeds_get_other_samples(generate):
    generate.write([{"input_ids": [7]}] * 2)
    assert generate("--skip-tokenizer-init") == 0
    first = generate.tokens()
    assert "text" not in generate.records()[0]["samples"][0]
    generate.output.unlink()
    assert generate("--skip-tokenizer-init", "--seed", 1) == 0
    assert len({tuple(ids) for group in first + generate.tokens() for ids in group}) == 8


def test_an_option_outside_of_sampling_params_gets_a_warning(generate, caplog):
    generate.write([{"prompt": "a", "temperature": 0}])
    assert generate() == 0
    assert "outside of sampling_params: temperature" in caplog.text


def test_the_window_keeps_the_engine_full_and_is_bounded(generate, calls, monkeypatch):
    ahead = []

    async def note():
        ahead.append(len(calls) - len(generate.records()))

    calls.before = note
    generate.write(PROMPTS * 4)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert generate() == 0
    assert max(ahead) == 4  # lines of 2 samples: twice the engine's 4 rows
    assert "24/24" in generate.stderr


def test_bad_lines_fail_alone_and_are_run_again_once_mended(generate, calls):
    bad = {
        "{not json": "not valid JSON",
        '{"question": "a", "text": "b"}': "has 'question', 'text'",
        '{"prompt": "a", "input_ids": [1]}': "give one",
        '{"messages": "a"}': "list of chat messages",
        '{"messages": [{"role": "User", "content": "a"}]}': "not 'User'",
        '{"input_ids": [9999]}': "outside the vocabulary",
        '{"prompt": ""}': "empty",
        '{"prompt": 5}': "a prompt is a string",
        '{"prompt": "a", "gold": NaN}': "holds NaN",
        '{"prompt": "a", "sampling_params": {"temprature": 1}}': "did you mean 'temperature'",
        '{"prompt": "a", "sampling_params": {"max_new_tokens": 600}}': "exceed the context",
    }
    generate.write([PROMPTS[0], "", *bad, PROMPTS[1]])
    for _ in range(2):
        assert generate() == 1
        first, *failed, last = generate.records()
        for number, (record, message) in enumerate(zip(failed, bad.values(), strict=True), 3):
            assert message in record["error"]
            assert f"line {number}: {record['error']}" in generate.stderr
        assert "2 of 13 lines are finished" in generate.stderr
        assert "11 failed" in generate.stderr

    calls.clear()
    generate.write([PROMPTS[0], PROMPTS[2], PROMPTS[1]])
    assert generate() == 0
    assert calls == [PROMPTS[2]["prompt"]]
    assert generate.records()[::2] == [first, {**last, "line": 3}]


@pytest.mark.parametrize(("cut", "tail", "kept"), [(5, b"", 2), (60, b"", 2), (0, b"\0" * 40, 2), (-1, b"", 3)])
def test_a_torn_last_line_is_dropped_and_the_rest_is_kept(generate, calls, cut, tail, kept):
    assert generate() == 0
    whole, lines = generate.tokens(), generate.output.read_bytes().splitlines(keepends=True)
    generate.output.write_bytes(lines[4] + lines[1] + lines[2][:cut] + tail)
    calls.clear()
    assert generate("--max-running-requests", 7) == 0
    assert len(calls) == 6 - kept
    assert generate.tokens() == whole


def test_a_killed_run_keeps_its_lines_and_ends_as_an_uninterrupted_one(generate, calls, tmp_path):
    generate.write([{"input_ids": [index]} for index in range(200)])
    assert generate("--max-running-requests", 64) == 0
    whole = generate.tokens()
    generate.output.unlink()

    with subprocess.Popen([sys.executable, "-m", "rollout", *generate.words()], cwd=Path(__file__).parents[2]) as child:
        try:
            while not generate.output.exists() or generate.output.read_bytes().count(b"\n") < 3:
                assert child.poll() is None
                time.sleep(0.01)
            child.send_signal(signal.SIGSTOP)
            os.waitpid(child.pid, os.WUNTRACED)
            generate.assert_refused("another run is writing")
        finally:
            child.kill()
    *kept, _ = generate.output.read_bytes().split(b"\n")
    calls.clear()
    assert generate("--max-running-requests", 64) == 0
    assert 0 < len(calls) == 200 - len(kept)
    assert set(kept) < set(generate.output.read_bytes().split(b"\n"))
    assert generate.tokens() == whole
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("code", [130, 1])
def test_ctrl_c_or_a_failed_engine_ends_with_a_hint(generate, calls, code):
    async def stop():
        if len(calls) == 6 and code == 1:
            raise StateError("the engine has failed")
        if len(calls) == 6:
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(10)

    calls.before = stop
    assert generate() == code
    assert f"Stopped: {len(generate.records())} of 6 lines" in generate.stderr
    assert "Repeat the command" in generate.stderr
    assert generate() == 0
    assert len(generate.tokens()) == 6


def test_the_lock_the_mode_and_a_link_survive_a_rewrite(generate, calls, tmp_path):
    codes = []

    async def second_run():
        codes.append(main(generate.words()))

    (tmp_path / "real").touch(mode=0o600)
    generate.output.symlink_to("real")
    generate.write(PROMPTS[:1])
    assert generate() == 0
    generate.write(PROMPTS[:2])
    calls.before = second_run
    assert generate() == 0
    assert codes == [2]
    assert "another run is writing" in generate.stderr
    assert generate.output.is_symlink()
    assert generate.output.stat().st_mode & 0o777 == 0o600


def test_an_output_of_other_input_or_settings_is_refused_before_the_model_loads(generate, no_model):
    assert generate() == 0
    no_model()
    generate.assert_refused("n was 2, and is now 3", "-n", 3)
    generate.assert_refused("seed was 0, and is now 1", "--seed", 1)
    generate.assert_refused("top_p was not set, and is now 0.5", "--top-p", 0.5)
    generate.assert_refused("chat was false", "--chat")
    generate.write([*PROMPTS[:5], {**PROMPTS[5], "prompt": "changed"}])
    generate.assert_refused("came from other input: its line 6")
    generate.write(PROMPTS)
    whole = generate.output.read_bytes()
    generate.output.write_bytes(whole * 2)
    generate.assert_refused("answers line 1 of the input twice")
    generate.output.write_bytes(whole[:50] + b"\n" + whole)
    generate.assert_refused("did not write (line 1)")


def test_an_output_of_another_model_is_refused_but_a_moved_model_is_the_same(generate, tmp_path):
    assert generate() == 0
    generate.model = shutil.copytree(generate.model, tmp_path / "moved")
    assert generate("--context-length", 100) == 0
    generate.output.write_bytes(generate.output.read_bytes()[:-20])
    generate.assert_refused("another model", "--dtype", "bfloat16")
    generate.assert_refused("another model", "--json-model-override-args", '{"rms_norm_eps": 0.1}')
    tokenizer = byte_level()
    tokenizer.chat_template += "!"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    generate.assert_refused("another model", "--tokenizer-path", tmp_path / "tokenizer")
    tiny_model(seed=1).save_pretrained(generate.model)
    generate.assert_refused("another model")


def test_the_context_is_a_setting_where_it_ends_samples(generate):
    flags = "--allow-auto-truncate", "--max-new-tokens", 100, "--context-length"
    assert generate(*flags, 16) == 0
    generate.assert_refused("context_length was 16, and is now 32", *flags, 32)


@pytest.mark.parametrize("content", [b"my notes", b'{"id": 1}\n', b'{"id": 1', b'{"rollout_id": "a"}', b"\xff\n"])
def test_a_file_that_is_not_ours_is_refused(generate, no_model, content):
    no_model()
    generate.output.write_bytes(content)
    generate.assert_refused("did not write (line 1)")


def test_errors_in_files_and_flags_come_before_the_model_loads(generate, no_model, tmp_path):
    no_model()
    generate.assert_refused("n must be at least 1", "-n", 0)
    generate.assert_refused("--sampling-params: it is not valid JSON", "--sampling-params", "{top_k: 1}")
    generate.assert_refused("unknown sampling option 'topk'", "--sampling-params", '{"topk": 1}')
    generate.assert_refused("seed is given both", "--sampling-params", '{"sampling_seed": 1}')
    generate.assert_refused("more than max_new_tokens", "--sampling-params", '{"min_new_tokens": 6}')
    generate.assert_refused("No such file", "--input", tmp_path / "absent")
    generate.assert_refused("is missing", "--output", tmp_path / "absent" / "out.jsonl")
    generate.assert_refused("not a regular file", "--output", tmp_path)
    generate.output.hardlink_to(generate.input)
    generate.assert_refused("is the input itself")
    generate.write([{"question": "a"}] * 3)
    generate.assert_refused("it needs 'prompt'")


def test_an_error_that_would_fail_every_line_is_reported_once(generate):
    generate.assert_refused("leaves no room for a prompt", "--max-new-tokens", 512)
    generate.assert_refused("regex is not valid", "--sampling-params", '{"regex": "("}')
    generate.assert_refused("at most 319", "--sampling-params", '{"stop_token_ids": [320]}')
    generate.assert_refused("needs a tokenizer", "--skip-tokenizer-init")


def test_a_line_may_name_an_adapter_whose_weights_count_as_the_models(generate, tmp_path):
    models = [tiny_model(), with_adapter(tiny_model())]
    models[1].save_pretrained(tmp_path / "a")
    flags = "--lora-paths", f"a={tmp_path / 'a'}"
    generate.write([{"prompt": "the", "lora_path": name} for name in (None, "a", "b")])
    assert generate(*flags) == 1
    *records, failed = generate.records()
    assert "there is no adapter 'b'" in failed["error"]
    for model, record in zip(models, records, strict=True):
        expected = reference_logprobs(model, record["prompt_ids"], record["samples"][0]["completion_ids"])
        assert record["samples"][0]["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    with_adapter(tiny_model(), seed=1).save_pretrained(tmp_path / "a")
    generate.assert_refused("came from another model", *flags)


def test_a_line_may_hold_images(generate, tmp_path):
    model, processor = vision_models.tiny_vision_model("idefics3"), vision_models.tiny_processor("idefics3")
    generate.model, image, path = tmp_path / "model", vision_models.picture(20, 12), str(tmp_path / "a.png")
    model.save_pretrained(generate.model)
    processor.save_pretrained(generate.model)
    image.save(path)
    parts = [{"type": "image", "image": path}, {"type": "text", "text": "w5"}]
    lines = [{"messages": [{"role": "user", "content": parts}]}, {"prompt": "w5", "image_data": path}]
    generate.write([*lines, {"prompt": "w5", "image_data": [f"{path}.gone"]}])
    assert generate("--chat", "--sampling-params", json.dumps({"logit_bias": {model.config.image_token_id: -1e9}})) == 1
    *records, failed = generate.records()
    assert "cannot be read" in failed["error"]
    processor = AutoProcessor.from_pretrained(generate.model)
    for record in records:
        sample = record["samples"][0]
        prompt, _ = vision_models.reference(model, processor, "w1 <image>w5 w2", [image], sample["completion_ids"])
        assert record["prompt_ids"] == prompt


def test_routed_experts_are_written_on_request(generate, tmp_path):
    generate.model = tmp_path / "model"
    tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16).save_pretrained(
        generate.model
    )
    generate.write([{"input_ids": [5, 6, 7], "sampling_params": {"return_routed_experts": True}}])
    assert generate() == 0
    assert torch.tensor(generate.records()[0]["samples"][0]["routed_experts"]).shape == (7, 2, 2)


def test_a_model_that_cannot_generate_is_one_error(generate):
    generate.assert_refused("is loaded to encode, and cannot generate", "--is-embedding")


def test_a_changed_image_gets_a_new_answer(generate, calls, tmp_path):
    model, processor = vision_models.tiny_vision_model("idefics3"), vision_models.tiny_processor("idefics3")
    generate.model, paths = tmp_path / "model", [tmp_path / f"{name}.png" for name in "abc"]
    model.save_pretrained(generate.model)
    processor.save_pretrained(generate.model)
    for path in paths:
        vision_models.picture(20, 12).save(path)
    part = {"type": "image_url", "image_url": {"url": paths[0].as_uri()}}
    beside = [{"prompt": "w5", "image_data": str(path)} for path in paths[1:]]
    generate.write([{"messages": [{"role": "user", "content": [part]}]}, *beside])

    def answers():
        calls.clear()
        assert generate("--chat") == 0
        return [record["samples"] for record in generate.records()]

    first = answers()
    paths[2].touch()
    assert (answers(), len(calls)) == (first, 0)
    for path in paths[:2]:
        vision_models.picture(20, 12, seed=1).save(path)
    second = answers()
    assert [new == old for new, old in zip(second, first, strict=True)] == [False, False, True]
    assert len(calls) == 2

    # Lines from before there were digests count as long as their files are older than the output.
    records = [{key: value for key, value in record.items() if key != "images"} for record in generate.records()]
    time.sleep(0.02)
    generate.output.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    vision_models.picture(20, 12).save(paths[1])
    assert (answers()[::2], len(calls)) == (second[::2], 1)
    assert all("images" in record for record in generate.records())

    paths[2].rename(tmp_path / "elsewhere.png")
    generate.assert_refused("answers line 3, whose media cannot be compared", "--chat")
    processor.image_processor.image_mean = [0.1, 0.1, 0.1]
    processor.save_pretrained(generate.model)
    generate.assert_refused("came from another model", "--chat")


def test_a_tokenizer_that_changed_in_place_and_other_numerics_are_refused(generate, tmp_path):
    generate.model = shutil.copytree(generate.model, tmp_path / "model")
    assert generate() == 0
    generate.assert_refused("deterministic was false, and is now true", "--deterministic")
    generate.assert_refused("fp32_head was false, and is now true", "--fp32-head")
    file = generate.model / "tokenizer.json"
    stored = json.loads(file.read_text("utf-8"))
    stored["model"]["merges"].pop(0)
    file.write_text(json.dumps(stored))
    generate.assert_refused("came from another model")


def test_lines_from_a_table_keep_the_flags_variables(generate):
    padded = [{**CHAT[0], "tool_calls": None}]
    generate.write(
        [
            {"messages": json.dumps(padded), "tools": "[]", "chat_template_kwargs": {"opening": None}},
            {"messages": {"role": ["user"], "content": ["the cat"]}, "sampling_params": '{"n": 1.0}'},
            {"messages": padded, "chat_template_kwargs": {"bos_token": "!"}},
        ]
    )
    assert generate("--sampling-params", '{"chat_template_kwargs": {"opening": "So"}}') == 0
    texts = [byte_level().decode(record["prompt_ids"]) for record in generate.records()]
    assert texts == [f"{bos}<|turn|>user\nthe cat<|turn|>assistant\nSo" for bos in ("<s>", "<s>", "!")]
    assert list(map(len, generate.tokens())) == [2, 1, 2]


def save_fixed_model(folder):
    """The same bytes under any version of torch and transformers."""
    shape = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    byte_level().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3", **shape, **heads}))
    weights = {
        name: ((torch.arange(tensor.numel()) * 7919 % 251 - 125) / 256).view(tensor.shape)
        for name, tensor in tiny_model().state_dict().items()
    }
    save_file(weights, folder / "model.safetensors")


def test_the_output_of_the_first_release_goes_on(generate, calls, tmp_path):
    """The file has the answers to the first four prompts."""
    generate.model, stored = tmp_path / "model", Path(__file__).with_name("first_release_output.jsonl").read_bytes()
    save_fixed_model(generate.model)
    generate.output.write_bytes(stored)
    for _ in range(2):
        assert generate() == 0
        assert calls == [line["prompt"] for line in PROMPTS[4:]]
        assert generate.output.read_bytes().startswith(stored)
        assert [record["input"] for record in generate.records()] == PROMPTS
    generate.assert_refused("deterministic was false", "--deterministic")
