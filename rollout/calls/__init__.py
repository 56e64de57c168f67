"""The engine's calls, from the arguments that come in to the results that go out."""
