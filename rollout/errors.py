"""What the engine raises."""


class ContextLengthError(ValueError):
    """A prompt, or a prompt and its `max_new_tokens`, does not fit in the context."""


class UnsupportedError(ValueError):
    """The trainer's pass would not compute what the model's own does. The message says why."""


class StateError(RuntimeError):
    """The call does not fit the engine's state. The message names the state and the call that mends it."""


class ClosedError(StateError):
    """The engine has failed or was shut down, and no call mends that."""


class OutOfMemoryError(RuntimeError):
    """The device has too little free memory. Nothing is left half mapped, so the call can be repeated."""


class SampleError(RuntimeError):
    """A sample could not be computed, which fails its call. The engine is as it was, and other calls go on."""


class AbortedError(SampleError):
    """A call that has no partial result, such as a score, was aborted."""
