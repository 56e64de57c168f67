"""What an engine offers in order to be pushed to."""

import re
from contextlib import AbstractContextManager
from typing import Protocol

from weight_sync.manifest import Bucket, Manifest

IN_FLIGHT_MODES = ("wait", "abort", "retract", "in_place")


def is_version_number(text: str) -> bool:
    """Whether a version is a number's own spelling. Any other is a label, and is reported as it was given."""
    return re.fullmatch(r"0|[1-9][0-9]{0,17}", text) is not None


class MissingBaseError(Exception):
    """The receiver does not hold the weights that a manifest builds on. Nothing has been disturbed."""


class Update(Protocol):
    """An open update. Nothing is generated from its weights until it is committed."""

    def write(self, bucket: Bucket) -> None:
        """Check what the manifest has no magnitude for, then copy the bucket in, converting dtype and device.

        The sender may reuse the bucket's memory once this returns.
        """

    def commit(self, version: int | str | None = None) -> int:
        """Serve the written weights as `version`, by default the next one, and return their version number."""


class Receiver(Protocol):
    """Holds weights that can be replaced."""

    @property
    def weight_version(self) -> int:
        """The version being served. It can be read while an update is open."""

    def open_update(self, manifest: Manifest, in_flight: str = "wait") -> AbstractContextManager[Update]:
        """Check the manifest on entry, and keep other updates waiting until exit.

        `in_flight` says what becomes of running samples: they finish first ("wait"), end with what they have
        ("abort"), or go on under the new weights with their KV recomputed ("retract") or kept ("in_place").
        After an exit without a commit, the receiver serves its old weights whole or refuses to generate.
        """
