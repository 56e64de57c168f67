"""An engine that remembers what it was sent."""

from contextlib import contextmanager
from unittest import mock


class Watched:
    def __init__(self, engine):
        self.engine, self.sent = engine, set()  # the names in the latest update

    def __getattr__(self, name):
        return getattr(self.engine, name)

    @contextmanager
    def open_update(self, manifest, in_flight="wait"):
        with self.engine.open_update(manifest, in_flight) as update:
            self.sent = set()

            def write(bucket):
                self.sent |= {name for name, _ in bucket}
                update.write(bucket)

            yield mock.Mock(write=write, commit=update.commit)
