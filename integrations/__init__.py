"""Adapters that let training frameworks generate with the engine, through its public interface alone."""
