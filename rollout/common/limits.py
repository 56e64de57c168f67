"""How large a call may be. Each limit is far above what training brings, and turns a slip into a quick error.

docs/limits.md gives the main ones. The server's own, which are lower, are in its settings.
"""

MAX_SAMPLES = 1 << 20  # in one call, and so also its prompts and `n`
MAX_LIST_LENGTH = 1 << 24  # of any list that has no lower limit
MAX_NAME_LENGTH = 4096  # of a request id, a cache salt, or a version's label
MAX_CALL_TOKENS = 1 << 30  # in the prompts and the likely completions of all of a call's samples
MAX_CALL_LOGPROBS = 1 << 28  # top logprobs, those of chosen ids, and candidates, over all of a call's tokens

MAX_STOP_STRINGS = 1 << 14
MAX_STOP_LENGTH = 1 << 12  # characters of a stop string or pattern
MAX_STOP_PATTERNS = 1 << 10
MAX_STOP_IDS = 1 << 14
MAX_CHOSEN_IDS = 1 << 20  # in logit_bias or token_ids_logprob
MAX_GRAMMAR_LENGTH = 1 << 22  # characters of a regex, a JSON schema or an EBNF grammar
MAX_GRAMMAR_OPTIONALS = 1 << 13  # a run of n parts that may be empty costs n squared, when a sample gets there
MAX_SCHEMA_REFERENCES = 1 << 10  # different targets of "$ref"
MAX_COMPILE_SECONDS = 3  # of CPU time, for a grammar or for a sample's stop patterns
MAX_COMPILE_BYTES = 128 << 20

MAX_EARLY_ABORTS = 1 << 20  # request ids that are remembered, because they were aborted before they arrived
MAX_WEIGHT_VALUES = 1 << 24  # that `get_weights_by_name` returns
