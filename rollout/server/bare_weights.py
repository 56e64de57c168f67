"""prime-rl publishes its weights as a folder of safetensors files, without a configuration."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollout.server.settings import Settings
from rollout.server.startup import open_first_checkpoint


@contextmanager
def as_checkpoint(weight_dir: str, settings: Settings) -> Iterator[str]:
    """A folder of links to its files and to the served model's configuration, so that it gets a checkpoint's checks."""
    source = Path(weight_dir).absolute()
    if not any(source.glob("*.safetensors")):
        raise ValueError(f"weight_dir {weight_dir!r:.200} is not a folder with safetensors files")
    served = open_first_checkpoint(settings).folder.absolute()
    configs = [served / "config.json", *served.glob("generation_config.json")]
    with tempfile.TemporaryDirectory(prefix="rollout-weights-") as folder:
        for name, file in {file.name: file for file in (*configs, *source.iterdir())}.items():
            Path(folder, name).symlink_to(file)
        try:
            yield folder
        except ValueError as error:
            raise ValueError(str(error).replace(folder, weight_dir)) from error
