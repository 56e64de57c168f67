"""The engine behind HTTP. docs/server.md is the manual."""
