"""The place for adapters to training frameworks. They may use only the public interface."""
