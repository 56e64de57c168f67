"""`rollout generate`: samples for each line of a file. docs/cli.md is the manual."""

from __future__ import annotations

import argparse
import asyncio
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from rollout.cli.media import forget_changed_media, load_media, media_sources
from rollout.cli.output import Output, open_output
from rollout.cli.prompts import TEMPLATE_OPTIONS, Job, check_options, given_options, read_jobs
from rollout.common.jsonl import parse_object
from rollout.common.modalities import MEDIA_ARGUMENTS, as_arguments
from rollout.errors import OutOfMemoryError, SampleError
from rollout.protocol import flags
from rollout.server.probes import plain_prompt

if TYPE_CHECKING:
    from rollout.api.engine import RolloutEngine
    from rollout.text.media.readers import Readers

_SAMPLING_FLAGS = {
    "max_new_tokens": (int, "default: what the context leaves"),
    "temperature": (float, "default: 1; 0 is greedy"),
    "top_p": (float, "default: 1"),
    "top_k": (int, "default: -1, no limit"),
    "min_p": (float, "default: 0"),
    "seed": (int, "makes the run repeatable"),
}
_DETAILS = ("top_logprobs", "token_ids_logprobs", "entropies", "candidates")
_PROMPT_OPTIONS = (*TEMPLATE_OPTIONS, *MEDIA_ARGUMENTS.values())
_SHOWN_FAILURES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_argument(parser)
    add = parser.add_argument
    add("--input", required=True, type=Path, metavar="FILE", help='JSON Lines with "prompt", "messages" or "input_ids"')
    add("--output", required=True, type=Path, metavar="FILE", help="JSON Lines; one that is unfinished is continued")
    add("--chat", action="store_true", help="make each string prompt a user's message")
    add = parser.add_argument_group("sampling options").add_argument
    add("-n", "--n", type=int, help="samples for each prompt; default: 1")
    for name, (kind, summary) in _SAMPLING_FLAGS.items():
        add(flags.flag(name), type=kind, metavar="VALUE", help=summary)
    add("--stop", action="append", metavar="TEXT", help="ends a sample; may be repeated")
    add("--sampling-params", default="{}", metavar="JSON", help="any other option of the engine's rollout call")
    flags.add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    model = flags.model_name(args)
    options = flags.engine_options(args)
    sampling = _sampling(args)
    jobs = read_jobs(args.input, sampling, args.chat)
    numerics = {name: bool(options.get(name)) for name in ("deterministic", "fp32_head")}
    settings = {**sampling, "chat": args.chat, **numerics}
    with open_output(args.output, args.input, jobs) as output:
        output.check_settings(settings, unknown=("model", "context_length"))
        from rollout.api.engine import RolloutEngine
        from rollout.cli.fingerprints import fingerprints
        from rollout.common.options import EngineOptions
        from rollout.text.media.readers import Readers

        parsed = EngineOptions.parse(options)
        readers = Readers.of(parsed)
        with RolloutEngine(model, **options) as engine:
            task = engine.stats()["task"]
            if task != "generate":
                raise ValueError(f"{model} is loaded to {task}, and cannot generate: use the engine or rollout serve")
            context = engine.stats()["context_length"]
            truncates = bool(args.allow_auto_truncate)
            _check_flags(engine, sampling, None if truncates else context)
            _check_prompts(engine, jobs, args.input)
            settings |= fingerprints(engine, model, parsed)
            if truncates or "max_new_tokens" not in sampling:  # otherwise it changes only which lines fit
                settings["context_length"] = context
            output.check_settings(settings)
            forget_changed_media(jobs, output, readers)
            output.begin(settings)
            return _complete(engine, readers, jobs, output)


def _sampling(args: argparse.Namespace) -> dict[str, Any]:
    try:
        sampling = given_options(parse_object(args.sampling_params))
    except ValueError as error:
        raise ValueError(f"--sampling-params: {error}") from None
    flagged = given_options({name: getattr(args, name) for name in ("n", "stop", *_SAMPLING_FLAGS)})
    twice = sampling.keys() & flagged.keys()
    if twice:
        raise ValueError(f"{min(twice)} is given both as a flag and in --sampling-params")
    # The engine's own seeds come from a count of its calls, which a second run would start again.
    seed = {} if args.random_seed is None else {"seed": args.random_seed}
    sampling = {"n": 1, **seed, **sampling, **flagged}
    check_options(sampling)
    return sampling


def _check_flags(engine: RolloutEngine, sampling: Mapping[str, Any], context: int | None) -> None:
    """What would otherwise fail each line in turn: ids beyond the vocabulary, a bad grammar, too many tokens."""
    if context is not None and (wanted := sampling.get("max_new_tokens", 0)) >= context:
        raise ValueError(f"max_new_tokens={wanted} leaves no room for a prompt in the context length of {context}")
    trial = {name: value for name, value in sampling.items() if name not in _PROMPT_OPTIONS}
    try:
        engine.rollout([plain_prompt(engine)], **{**trial, "n": 1, "min_new_tokens": 0, "max_new_tokens": 0})
    except ValueError as error:
        raise ValueError(_reason(error)) from error


def _check_prompts(engine: RolloutEngine, jobs: Sequence[Job], name: Path) -> None:
    """A missing tokenizer or chat template is one error too."""
    problem = None
    for job in (job for job in jobs if job.error is None):
        try:
            options: dict[str, Any] = {option: job.options.get(option) for option in _PROMPT_OPTIONS}
            engine.tokenize(job.prompt, **options)
            return
        except ValueError as error:
            problem = problem or f"Line {job.line}: {error}"
    raise ValueError(f"no line of {name} can be run. {problem}")


def _complete(engine: RolloutEngine, readers: Readers, jobs: Sequence[Job], output: Output) -> int:
    pending = [job for job in jobs if job not in output]
    kept = len(jobs) - len(pending)
    written = 0
    failed = 0

    def record(job: Job, result: Mapping[str, Any]) -> None:
        nonlocal written, failed
        output.append(job, result)
        if "error" in result:
            failed += 1
            if failed <= _SHOWN_FAILURES:
                bar.write(f"line {job.line}: {result['error']}", file=sys.stderr)
        else:
            written += 1
        bar.update()

    def summary() -> str:
        earlier = f" ({kept} from an earlier run)" if kept else ""
        return f"{kept + written} of {len(jobs)} lines are finished in {output.path}{earlier}."

    try:
        with tqdm(total=len(jobs), initial=kept, unit="line", disable=None, smoothing=0) as bar:
            asyncio.run(_sample_all(engine, readers, pending, record))
        output.rewrite()
    except BaseException:
        print(f"Stopped: {summary()} Repeat the command to go on.", file=sys.stderr)
        raise
    failures = f' {failed} failed, and have an "error" there. Mend them and repeat the command.' if failed else ""
    print(summary() + failures, file=sys.stderr)
    return 1 if failed else 0


async def _sample_all(
    engine: RolloutEngine, readers: Readers, jobs: Sequence[Job], record: Callable[[Job, Mapping[str, Any]], None]
) -> None:
    # As many samples wait as run, so that no row stays empty while this thread tokenises or writes.
    room = 2 * engine.stats()["max_running_requests"]
    waiting = deque(jobs)
    running: dict[asyncio.Task[dict[str, Any]], Job] = {}
    ended: asyncio.Queue[asyncio.Task[dict[str, Any]]] = asyncio.Queue()
    try:
        while waiting or running:
            while waiting and room > 0:
                job = waiting.popleft()
                task = asyncio.create_task(_sample(engine, readers, job))
                running[task] = job
                task.add_done_callback(ended.put_nowait)
                room -= job.options["n"]
            task = await ended.get()
            job = running.pop(task)
            record(job, task.result())
            room += job.options["n"]
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)  # or asyncio logs an engine's failure once for each


async def _sample(engine: RolloutEngine, readers: Readers, job: Job) -> dict[str, Any]:
    if job.error is not None:
        return {"error": job.error}
    options: dict[str, Any] = {**job.options, **dict.fromkeys(MEDIA_ARGUMENTS.values())}
    prompt, images = job.prompt, {}
    try:
        if media_sources(job):
            loaded = await asyncio.to_thread(load_media, job, readers)
            prompt = loaded.prompt
            options |= as_arguments({kind: [own] for kind, own in loaded.beside.items()})
            images["images"] = loaded.digest
        batch = await engine.async_rollout([prompt], **options)
    except (ValueError, SampleError, OutOfMemoryError) as error:
        return {"error": _reason(error)}
    columns = {
        "text": None if engine.tokenizer is None else batch.texts,
        "completion_ids": batch.completion_ids,
        "logprobs": batch.logprobs,
        "finish_reason": batch.finish_reasons,
        **{name: getattr(batch, name) for name in _DETAILS},
        "routed_experts": batch.routed_experts and [experts.tolist() for experts in batch.routed_experts],
    }
    samples = [{name: rows[k] for name, rows in columns.items() if rows is not None} for k in range(len(batch))]
    return {"prompt_ids": batch.prompt_ids[0], "samples": samples, **images}


def _reason(error: Exception) -> str:
    """Each call has one prompt, so its index says nothing."""
    return str(error).removeprefix("prompt 0: ")
