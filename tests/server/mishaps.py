"""Logit processors that do to a server what a broken kernel or driver would."""

import os
import time


class Crash(BaseException):
    """An Exception would fail only its own request."""


def crash(logits, rows):
    raise Crash("the device is gone")


def hang(logits, rows):
    time.sleep(rows[0].get("seconds", 600))
    return logits


class NeverLoads:
    def __init__(self):
        time.sleep(600)


def tell_cumem(logits, rows):
    raise RuntimeError(f"NCCL_CUMEM_ENABLE is {os.environ.get('NCCL_CUMEM_ENABLE')}")
