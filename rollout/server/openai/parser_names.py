"""The values of --tool-call-parser and --reasoning-parser. They are checked before torch is imported."""

from rollout import checks


def check_parser_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    checks.choice("--tool-call-parser", tool_call_parser or "qwen", ("qwen", "qwen25", "hermes"))
    if reasoning_parser is not None:
        raise ValueError("not supported: --reasoning-parser")
