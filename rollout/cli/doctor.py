"""`rollout doctor`: what this machine has, and whether the engine works on it. docs/quickstart.md is the manual."""

from __future__ import annotations

import argparse
import logging
import os
import platform
import shutil
import sysconfig
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING

from rollout.protocol import flags

if TYPE_CHECKING:
    import torch

_PACKAGES = ("rollout", "torch", "transformers", "triton", "flashinfer-python", "cuda-bindings", "llguidance")
_SERVER_PACKAGES = ("fastapi", "httptools", "prometheus-client", "pydantic", "python-multipart", "uvicorn", "uvloop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_argument(parser)
    flags.add_engine_flags(parser, only=("device", "attention_backend", "revision", "download_dir", "use_modelscope"))


def run(args: argparse.Namespace) -> int:
    name = None if args.model is None and args.model_path is None else flags.model_name(args)
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("packages", ", ".join(f"{package} {_version(package) or 'not installed'}" for package in _PACKAGES))
    missing = ", ".join(package for package in _SERVER_PACKAGES if _version(package) is None)
    _show("server", f'lacks {missing}: pip install ".[server]"' if missing else "its packages are installed")
    try:
        import_module("rollout.api.engine")
    except Exception as error:  # a broken installation raises more than ImportError
        _show("import", f"FAILED  {_describe(error)}")
        return 1
    import torch

    from rollout.cli.checkup import Checkup
    from rollout.common.options import EngineOptions
    from rollout.core.placement import pick_device, pick_dtype
    from rollout.weights.hub import Hub
    from weight_sync.manifest import dtype_name

    options = EngineOptions.parse(flags.engine_options(args))
    device = pick_device(options, None)
    _show("device", _describe_device(device))
    _show_backends(device)
    folder = None if name is None else Hub.of(options).find_folder(name, weights=True, revision=options.revision)
    _show("model", name or "a small random Qwen3")

    with Checkup(folder, device, options.attention_backend) as checkup:
        checks = {"parity": checkup.parity, "release": checkup.release, "sync": checkup.sync}
        if device.type == "cuda":
            dtype = pick_dtype(options, torch.bfloat16, [device])
            checks[dtype_name(dtype)] = partial(checkup.half, dtype)
        if not _attempt("start", checkup.start):
            return 1
        passed = [_attempt(name, check) for name, check in checks.items()]
    return 0 if all(passed) else 1


def _attempt(name: str, check: Callable[[], tuple[bool, str]]) -> bool:
    try:
        passed, figures = check()
    except Exception as error:
        passed, figures = False, _describe(error)
    _show(name, f"{'ok' if passed else 'FAILED':<8}{figures}")
    return passed


def _show(name: str, text: str) -> None:
    print(f"{name:<12}{text}", flush=True)


def _describe(error: Exception) -> str:
    logging.getLogger("rollout").debug("Raised here:", exc_info=error)
    return f"{type(error).__name__}: {' '.join(str(error).split()):.500} (--log-level debug shows where)"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe_device(device: torch.device) -> str:
    import torch

    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        return f"{device}, {gpu.name}, {size}, compute capability {gpu.major}.{gpu.minor}, CUDA {torch.version.cuda}"
    text = f"cpu, threads: {torch.get_num_threads()}"
    if torch.version.cuda is None:
        return f"{text}; this build of torch has no CUDA"
    return text if torch.cuda.is_available() else f"{text}; torch has CUDA {torch.version.cuda}, but sees no GPU"


def _show_backends(device: torch.device) -> None:
    from rollout.attention import choose_backend

    # Each is looked for where the library that needs it looks.
    compiler = shutil.which(os.environ.get("CC") or "gcc") or (None if "CC" in os.environ else shutil.which("clang"))
    cuda_home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    nvcc = shutil.which(f"{cuda_home}/bin/nvcc") or shutil.which("nvcc")
    _show("compilers", f"C: {compiler or 'none'}, nvcc: {nvcc or 'none'}")
    triton = {
        "a GPU": device.type == "cuda",
        "the triton package": _version("triton") or _version("pytorch-triton"),
        "a C compiler": compiler,
        "Python's headers": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    flashinfer = {**triton, "the flashinfer extra": _version("flashinfer-python"), "nvcc": nvcc}
    # On a GPU the other kernels are Triton's with every back end.
    for name, needs in {
        "torch": triton if device.type == "cuda" else {},
        "triton": triton,
        "flashinfer": flashinfer,
    }.items():
        missing = ", ".join(need for need, found in needs.items() if not found)
        _show("attention", f"{name} needs {missing}" if missing else f"{name} is usable")
    try:
        _show("attention", f"auto picks {choose_backend('auto', device)}")
    except ValueError as error:
        _show("attention", f"auto finds none: {error}")
