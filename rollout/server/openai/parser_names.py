"""SGLang's names for --tool-call-parser and --reasoning-parser. They are checked before torch is imported."""

from rollout.common import checks

# Where a name has several formats, the chat template chooses, or else it is the first.
CALL_PARSERS = {
    "auto": (),
    **dict.fromkeys(["qwen", "qwen25", "hermes"], ("hermes",)),
    **dict.fromkeys(["qwen3_coder", "step3p5"], ("qwen_xml",)),
    "llama3": ("llama3",),
    "mistral": ("mistral", "mistral_list"),
    "deepseekv3": ("deepseek_v3",),
    "deepseekv31": ("deepseek_v31",),
    "deepseekv32": ("deepseek_v32",),
    "deepseekv4": ("deepseek_v4", "deepseek_v41"),
    "deepseekv41": ("deepseek_v41",),
    **dict.fromkeys(["glm", "glm45", "poolside_v1"], ("glm45", "glm47")),
    "glm47": ("glm47",),
    "gpt-oss": ("harmony",),
    "gemma4": ("gemma4",),
}
# With these, a reply starts inside its reasoning, although the prompt may have no opener.
ALWAYS_REASONING = ("deepseek-r1", "qwen3-thinking", "minimax", "step3", "step3p5")
REASONING_PARSERS = {
    "auto": None,
    **dict.fromkeys(["qwen3", "deepseek-v3", "deepseek-v4", "glm45", "kimi_k2", "mimo", "nemotron_3"], "think"),
    **dict.fromkeys(["interns1", "poolside_v1", *ALWAYS_REASONING], "think"),
    "gpt-oss": "harmony",
    "gemma4": "gemma4",
    "mistral": "mistral",
    "kimi": "kimi",
}


def check_parser_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    calls = checks.choice("--tool-call-parser", tool_call_parser or "auto", tuple(CALL_PARSERS))
    reasoning = checks.choice("--reasoning-parser", reasoning_parser or "auto", tuple(REASONING_PARSERS))
    if "gpt-oss" in (calls, reasoning) and not {calls, reasoning} <= {"gpt-oss", "auto"}:
        raise ValueError("gpt-oss has one format for calls and reasoning, so the two parser flags cannot name another")
