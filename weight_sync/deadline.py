"""Waits that end. A call that cannot be interrupted runs on a thread, which is left behind if it never returns."""

import _thread
import threading
from collections.abc import Callable, Collection
from concurrent import futures
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def spawn(work: Callable[..., T], *args: Any) -> futures.Future[T]:
    future: futures.Future[T] = futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    if not start(threading.Thread(target=run, name="weight-sync", daemon=True)):
        run()
    return future


def start(thread: threading.Thread) -> bool:
    """In one step: `Thread.start` waits on a lock, which a KeyboardInterrupt can leave broken.

    False at exit, when engines are closed, and Python 3.12 starts no thread.
    """

    def start_or_stand_in() -> None:
        try:
            thread.start()
        except RuntimeError:
            thread.run()

    try:
        _thread.start_new_thread(start_or_stand_in, ())
    except RuntimeError:
        if threading.main_thread().is_alive():  # not asked sooner: an interrupt in there marks it as ended
            raise
        return False
    return True


def finish(work: Collection[futures.Future[Any]], seconds: float, what: str) -> list[Any]:
    """All the results, or the first error of any of them, as soon as there is one."""
    if not work:
        return []
    # On another thread: a KeyboardInterrupt could leave the futures' locks held, and their owners waiting for ever.
    ended: SimpleQueue[None] = SimpleQueue()
    waiting = spawn(_finish, work, seconds, what)
    waiting.add_done_callback(lambda _: ended.put(None))
    ended.get()
    return waiting.result()


def _finish(work: Collection[futures.Future[Any]], seconds: float, what: str) -> list[Any]:
    done, pending = futures.wait(work, seconds, futures.FIRST_EXCEPTION)
    for future in done:
        future.result()
    if pending:
        raise TimeoutError(f"{what} did not finish within {seconds:g} s")
    return [future.result() for future in work]
