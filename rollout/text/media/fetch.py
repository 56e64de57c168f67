"""A medium's bytes from a file or a host, where the engine's options allow it."""

from __future__ import annotations

import asyncio
import os
import re
import stat
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import aiohttp
from yarl import URL

from rollout.common.modalities import Modality

DEADLINE = 20.0  # seconds for one file, with all its redirects
_REDIRECTS = 5


def check_size(kind: Modality, size: int, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise ValueError(f"the {kind} has more than the {limit} bytes that max_{kind}_bytes allows")


def resolve_within(folder: str | None, path: str) -> Path:
    """The path without links. The refusal is the same whether or not there is such a file."""
    if not folder:
        raise ValueError("files are read only if allowed_local_media_path names their folder")
    real = os.path.realpath(path)
    # At a loop of links, realpath gives up and leaves the links that follow unresolved.
    if real != os.path.realpath(real) or not Path(real).is_relative_to(Path(folder).expanduser().resolve()):
        raise ValueError("it is outside the folder that allowed_local_media_path names")
    return Path(real)


def read_file(kind: Modality, path: Path, limit: int | None) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a FIFO would wait for a writer
            raise ValueError("it is not a regular file")
        check_size(kind, status.st_size, limit)
        with path.open("rb") as file:
            return file.read(status.st_size)
    except OSError as error:
        raise ValueError(error.strerror) from None


def download(kind: Modality, url: str, domains: Collection[str], limit: int) -> bytes:
    def run() -> bytes:
        # asyncio.run would wait beyond the deadline for a name lookup that hangs.
        with closing(asyncio.new_event_loop()) as loop:
            return loop.run_until_complete(asyncio.wait_for(_download(kind, url, domains, limit), DEADLINE))

    try:
        with ThreadPoolExecutor(1) as pool:  # the caller's thread may have a running loop
            return pool.submit(run).result()
    except asyncio.TimeoutError:
        raise ValueError(f"the {kind} did not arrive within {DEADLINE:g} seconds") from None
    except (aiohttp.ClientError, OSError) as error:
        raise ValueError(f"the {kind} cannot be fetched: {type(error).__name__}: {error!s:.200}") from None


async def _download(kind: Modality, address: str, domains: Collection[str], limit: int) -> bytes:
    url = _parse(kind, address)
    async with aiohttp.ClientSession(auto_decompress=False, headers={"Accept-Encoding": "identity"}) as session:
        for hop in range(_REDIRECTS + 1):
            # The URL that is checked is the object that is fetched, so that no second parser can find another host.
            origin = f"{url.scheme:.20}://{url.raw_host or '':.100}:{url.port}"
            if not _allowed(url, domains):
                how = "is redirected to" if hop else "is at"
                raise ValueError(f"the {kind} {how} {origin}, whose host is not in allowed_media_domains")
            async with session.get(url, allow_redirects=False) as response:
                if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                    url = url.join(_parse(kind, response.headers["Location"]))
                    continue
                if response.status != 200:
                    raise ValueError(f"the {kind} cannot be fetched: {origin} answered with status {response.status}")
                check_size(kind, response.content_length or 0, limit)
                data = bytearray()
                async for chunk in response.content.iter_any():
                    data += chunk
                    check_size(kind, len(data), limit)
                return bytes(data)
    raise ValueError(f"the {kind}'s URL is redirected more than {_REDIRECTS} times")


def _parse(kind: Modality, address: str) -> URL:
    try:
        # Quoting again what is already quoted would break the signature of a signed URL.
        url = URL(address, encoded=re.fullmatch("[!-~]+", address) is not None)
        _ = url.port  # parsed on first use
    except ValueError as error:
        raise ValueError(f"the {kind}'s URL is not valid: {error!s:.200}") from None
    return url


def _allowed(url: URL, domains: Collection[str]) -> bool:
    host = (url.raw_host or "").lower()
    names = (host, f"[{host}]", f"[{host}]:{url.port}") if ":" in host else (host, f"{host}:{url.port}")
    return url.scheme in ("http", "https") and any(domain.lower() in names for domain in domains)
