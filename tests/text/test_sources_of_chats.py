"""Chats and tools as other libraries hand them over give the prompts of clean ones, in process and over HTTP."""

import copy
import io
import json
import pickle

import datasets
import numpy as np
import pandas as pd
import pytest
import vision_models
from chats import VERBATIM, Renderer, call, calling, parts, say, tool
from openai.types.chat import ChatCompletionMessage
from openai.types.shared import FunctionDefinition
from support import tiny_model

from rollout.client.media import pack, pack_template_options
from rollout.text.chat.messages import read_chat

TOOLS = [tool("tide", port="string"), tool("wind", hours="integer")]
TOOLS[1]["function"]["parameters"]["properties"]["hours"]["minimum"] = 1
CHATS = [
    [say("user", "Tide?"), calling(call("tide", {"port": "Cork"}, "a")), say("tool", "high", tool_call_id="a")],
    [say("system", "Be brief."), say("user", "Wind?", name="skipper")],
    [say("user", "Wind?"), calling(call("wind", {"hours": 3, "at": [{"x": 1.5}, {"y": "z"}]}, "b"), reasoning="Hm.")],
]
ASK = CHATS[0][0]


@pytest.fixture(scope="module")
def render():
    return Renderer(VERBATIM)


def tables():
    dataset = datasets.Dataset.from_list([{"chat": chat, "tools": TOOLS} for chat in CHATS])
    assert dataset[0]["chat"][1]["tool_calls"][0]["function"]["arguments"]["hours"] is None
    frame = dataset.to_pandas().set_axis([7, 3, 5])
    stringly = [[{**m, "tool_calls": json.dumps(m.get("tool_calls"))} for m in chat] for chat in CHATS]
    frames = [pd.DataFrame(chat) for chat in CHATS]
    return {
        "a dataset's column": (dataset["chat"], dataset[0]["tools"]),
        "a dataset as arrays": (dataset.with_format("numpy")["chat"], dataset.with_format("numpy")[0]["tools"]),
        "a Series": (frame["chat"], frame["tools"][3]),
        "its array": (frame["chat"].to_numpy(), pd.Series(TOOLS, index=["a", "b"])),
        "a DataFrame for each": (frames, tuple(TOOLS)),
        "their rows": ([[row for _, row in each.iterrows()] for each in frames], TOOLS),
        "dicts of lists": ([each.to_dict("list") for each in frames], TOOLS),
        "calls and tools as JSON": (stringly, json.dumps(TOOLS)),
        "each as JSON": ([[*map(json.dumps, chat)] for chat in CHATS], [*map(json.dumps, TOOLS)]),
    }


def test_tables_give_the_prompts_of_clean_chats(make_engine, render):
    engine = make_engine(tiny_model(max_position_embeddings=2048), render.tokenizer)
    expected = engine.rollout(CHATS, tools=TOOLS, max_new_tokens=0).prompt_ids
    assert '{"at": [{"x": 1.5}, {"y": "z"}], "hours": 3}' in render.tokenizer.decode(expected[2])
    for name, (chats, tools) in tables().items():
        before = repr((list(chats), tools))
        assert engine.rollout(chats, tools=tools, max_new_tokens=0).prompt_ids == expected, name
        assert [engine.tokenize(chat, tools=tools) for chat in chats] == expected, name
        sent, options = json.loads(json.dumps([pack(chats, {})[0], pack_template_options({"tools": tools})]))
        assert engine.rollout(sent, max_new_tokens=0, **options).prompt_ids == expected, name
        assert repr((list(chats), tools)) == before, name
    assert engine.tokenize("a", tools=np.nan, chat_template_kwargs={"opening": None}) == engine.tokenize("a")
    with pytest.raises(ValueError, match="not a table; give the column"):
        engine.rollout(pd.DataFrame({"prompt": ["a"]}))


def test_a_server_gets_the_same_prompts(server):
    reply = ChatCompletionMessage(role="assistant", content="sat")
    chats = pd.Series([np.array([say("user", parts("the cat")), reply], object)], index=[4])
    expected = server.tokenize([say("user", "the cat"), say("assistant", "sat")])
    assert server.rollout(chats, max_new_tokens=1).prompt_ids == [expected]


def test_openais_objects_and_their_dumps(render):
    clean = calling(call("tide", {"port": "Cork", "depth": None}, "a"), reasoning_content="Hm.")
    as_sent = call("tide", '{"port": "Cork", "depth": null}', "a")
    reply = ChatCompletionMessage(role="assistant", tool_calls=[as_sent], annotations=[], reasoning_content="Hm.")
    expected = render([ASK, clean], TOOLS)
    assert '"depth": null' in expected
    tools = [{"type": "function", "function": FunctionDefinition(**each["function"])} for each in TOOLS]
    for form in (reply, reply.model_dump(), reply.model_dump_json(), {**clean, "tool_calls": reply.tool_calls}):
        assert render([ASK, form], tools) == expected


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        (ChatCompletionMessage(role="assistant", refusal="No."), say("assistant", "No.")),
        (say("assistant", [{"type": "refusal", "refusal": "No."}]), say("assistant", "No.")),
        (say("assistant", None, tool_calls=[]), say("assistant", "")),
        (say("assistant", None, function_call={"name": "f", "arguments": ""}), calling(call("f", {}))),
        (calling({"name": "f", "args": {"a": 1}}), calling(call("f", {"a": 1}))),
        (
            say("assistant", [{"type": "thinking", "thinking": "Hm."}, *parts("a")]),
            say("assistant", "a", reasoning="Hm."),
        ),
        (say("user", [{"type": "input_text", "text": "a"}, "b", {"text": "c"}]), say("user", "a\nb\nc")),
        (say("user", {"type": ["text"], "text": ["a"]}, sent=pd.Timestamp(0)), say("user", "a")),
        (say("tool", 22.5), say("tool", "22.5")),
        (say("tool", 0), say("tool", "0")),
        (say("tool", np.arange(2)), say("tool", "[0, 1]")),
        (say("tool", [{"type": "storm", "over": None}]), say("tool", '[{"type": "storm", "over": null}]')),
    ],
)
def test_other_spellings_of_a_message(render, given, clean):
    assert render([ASK, given]) == render([ASK, clean])
    once, _ = read_chat([ASK, given])
    assert read_chat(once)[0] == once


def test_a_function_is_a_tool_and_a_default_of_null_stays(render):
    def tide(port: str):
        """Looks it up.

        Args:
            port: The port.
        """

    assert render([ASK], [tide]) == render([ASK], TOOLS[:1])
    optional = copy.deepcopy(TOOLS[:1])
    optional[0]["function"]["parameters"]["properties"]["port"]["default"] = None
    assert '"default": null' in render([ASK], optional)


@pytest.mark.parametrize(
    ("message", "tools", "cause"),
    [
        ({"from": "human", "value": "a"}, None, "message 1: .* with a role and content"),
        (say("user", np.nan), None, "message 1: .* with a role and content"),
        ({"role": "assistant", "contents": "a"}, None, "with a role and content"),
        (calling({"function": {"name": "f", "params": {"a": 1}}}), None, "no 'arguments', but there is 'params'"),
        (say("user", 3), None, "with a role and content"),
        (say("user", [{"type": "text", "content": "a"}]), None, "neither text nor an image"),
        (say("user", "a", tool_calls=[call("f", {})]), None, "its role is 'user'"),
        (say("assistant", None, audio={"id": "a"}), None, "audio"),
        (say("assistant", "a", reasoning="b", thinking="c"), None, "different texts under reasoning and thinking"),
        (calling({"type": "custom", "custom": {"name": "f", "input": "a"}}), None, "needs a function with a name"),
        (calling(call("f", [1])), None, "arguments must be a dict or a string"),
        (calling(call("f", {"when": pd.Timestamp(0)})), None, "no value of JSON"),
        (ASK, TOOLS[0], "tools must be a list"),
        (ASK, [TOOLS], "all prompts of a call share one list"),
        (ASK, [{"type": "web_search"}], "tool 0 must be a function"),
        (ASK, [lambda port: port], "cannot be described"),
        (ASK, "tide", "not one of JSON"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(render, message, tools, cause):
    with pytest.raises(ValueError, match=cause):
        render([ASK, message], tools)


def test_images_of_a_dataset(make_engine, tmp_path):
    model, processor = vision_models.tiny_vision_model("idefics3"), vision_models.tiny_processor("idefics3")
    engine, image, file = make_engine(model, processor), vision_models.picture(20, 12), io.BytesIO()
    image.save(file, "PNG")
    image.save(tmp_path / "a.png")

    def logprobs(part, image_data=None):
        chats = [[say("user", [{"type": "image", "text": None, **part}, *parts("w5")])]]
        before = pickle.dumps((chats, image_data))
        for prompts, images in ((chats, {"image_data": image_data}), pack(chats, {"image_data": image_data})):
            yield from engine.rollout(prompts, **images, max_new_tokens=2, seed=0).logprobs
        assert pickle.dumps((chats, image_data)) == before

    expected, _ = logprobs({"image": image})
    for source in ({"bytes": file.getvalue(), "path": "gone.png"}, {"bytes": None, "path": str(tmp_path / "a.png")}):
        column = pd.Series([np.array([source], object)], index=[9])
        for found in (*logprobs({"image": source}), *logprobs({"index": 0}, column)):
            assert found == pytest.approx(expected, abs=1e-5)
