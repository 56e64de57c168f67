"""How large a call may be. Each limit is far above what training brings, and turns a slip into a quick error.

docs/engine.md lists them. The server's own, which are lower, are in its settings.
"""

MAX_SAMPLES = 1 << 20  # in one call, and so also its prompts and `n`
MAX_LIST_LENGTH = 1 << 24  # of any list that has no lower limit
MAX_NAME_LENGTH = 4096  # of a request id, a cache salt, or a version's label
MAX_CALL_TOKENS = 1 << 30  # in the prompts and completions of all of a call's samples
MAX_CALL_LOGPROBS = 1 << 28  # top logprobs, those of chosen ids, and candidates, over all of a call's tokens

MAX_STOP_STRINGS = 1 << 14
MAX_STOP_LENGTH = 1 << 12  # characters of a stop string or pattern
MAX_STOP_PATTERNS = 1 << 10
MAX_STOP_IDS = 1 << 14
MAX_GRAMMAR_LENGTH = 1 << 22  # characters of a regex, a JSON schema or an EBNF grammar
