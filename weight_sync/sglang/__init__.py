"""Reads the serialised tensor handles that SGLang's clients send."""
