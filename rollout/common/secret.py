"""The secret by which the nodes of one engine know each other."""

from __future__ import annotations

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

KEY_VARIABLE, SECRET_VARIABLE = "ROLLOUT_API_KEY", "ROLLOUT_DIST_SECRET"
_FILE = "~/.cache/rollout/dist_secret"

HINT = f"give every node the same ${SECRET_VARIABLE}, or the same API key, or the same {_FILE}"


def find_secret(given: str | None = None, api_key: str | None = None) -> str:
    """By default the API key, or else this user's own, which machines with one home folder share."""
    return given or os.environ.get(SECRET_VARIABLE) or api_key or os.environ.get(KEY_VARIABLE) or _users_own()


def _users_own() -> str:
    path = Path(_FILE).expanduser()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # which only its owner can read
                draft.write(secrets.token_hex(32))
                draft.flush()
                with suppress(FileExistsError):  # another node was quicker
                    os.link(draft.name, path)
        secret, mode = path.read_text().strip(), path.stat().st_mode
    except OSError as error:
        raise ValueError(f"the nodes have no secret ({error}): {HINT}") from None
    if not secret or mode & 0o077:
        raise ValueError(f"{path} is empty, or other users can read it: delete it, or {HINT}")
    return secret
