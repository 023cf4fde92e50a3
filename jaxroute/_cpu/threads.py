"""Runs the parts of a kernel on XLA's own thread pool.

The calling thread takes parts from a shared counter beside its helpers. It waits only for parts
that have begun, so a busy pool costs no time and can't deadlock.
"""

import sys
from typing import Any

from numba import types

from jaxroute._cpu import abi
from jaxroute._cpu.compiling import inlined
from jaxroute._cpu.memory import (
    call_address,
    clamp,
    fetch_add,
    read_word,
    stack_words,
    write_word,
)

# A helper may start after the call has returned, so a job is on the heap, and the last of its
# holders frees it.
FRAME, BODY, PARTS, NEXT, DONE, HOLDERS, JOB_SIZE = range(0, 56, 8)

malloc: Any = types.ExternalFunction("malloc", types.int64(types.int64))
free: Any = types.ExternalFunction("free", types.void(types.int64))
yield_core: Any = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)


@inlined
def take_parts(job: int) -> None:
    """Runs parts until none is left to begin."""
    parts = read_word(job + PARTS)
    while True:
        part = fetch_add(job + NEXT, 1)
        if part >= parts:
            break
        call_address(read_word(job + BODY), (read_word(job + FRAME), part, parts))
        fetch_add(job + DONE, 1)


@inlined
def release(job: int) -> None:
    """Gives up one hold on the job."""
    if fetch_add(job + HOLDERS, -1) == 1:
        free(job)


@inlined
def succeeds(frame: int, function: int, arguments: int) -> bool:
    """Calls XLA's API. Without a pool, as with one thread, its thread functions fail."""
    api = read_word(frame + abi.FRAME_API)
    error = call_address(read_word(api + function), (arguments,))
    if error:
        destroying = stack_words(8)
        write_word(destroying + abi.STRUCT_SIZE, abi.DESTROY_SIZE)
        write_word(destroying + abi.DESTROY_ERROR, error)
        call_address(read_word(api + abi.API_DESTROY_ERROR), (destroying,))
    return error == 0


def help_with(job: int) -> None:
    """The task that a helper runs."""
    take_parts(job)
    release(job)


def handle(frame: int, body: int, helper_task: int) -> int:
    """An FFI handler that runs `body(frame, part, parts)`. The call's one attribute is `parts`."""
    extension = read_word(frame + abi.EXTENSION_START)
    if (
        extension
        and read_word(extension + abi.EXTENSION_TYPE) & 0xFFFFFFFF == abi.METADATA_EXTENSION
    ):
        metadata = read_word(extension + abi.EXTENSION_METADATA)
        write_word(metadata + abi.METADATA_VERSION, abi.API_VERSION)
        write_word(metadata + abi.METADATA_TRAITS, 0)
        return 0

    attribute = read_word(read_word(frame + abi.FRAME_ATTRIBUTES))
    parts, context = (
        read_word(read_word(attribute + abi.SCALAR_VALUE)),
        read_word(frame + abi.FRAME_CONTEXT),
    )
    threads, counting = stack_words(8), stack_words(8)
    write_word(counting + abi.STRUCT_SIZE, abi.THREAD_COUNT_SIZE)
    write_word(counting + abi.THREAD_COUNT_CONTEXT, context)
    write_word(counting + abi.THREAD_COUNT_RESULT, threads)
    is_shared = parts > 1 and succeeds(frame, abi.API_THREAD_COUNT, counting)
    job = malloc(JOB_SIZE) if is_shared else 0
    if not job:
        for part in range(parts):
            call_address(body, (frame, part, parts))
        return 0

    helpers = clamp(read_word(threads), 1, parts) - 1
    write_word(job + FRAME, frame)
    write_word(job + BODY, body)
    write_word(job + PARTS, parts)
    write_word(job + NEXT, 0)
    write_word(job + DONE, 0)
    write_word(job + HOLDERS, helpers + 1)
    scheduling = stack_words(8)
    write_word(scheduling + abi.STRUCT_SIZE, abi.SCHEDULE_SIZE)
    write_word(scheduling + abi.SCHEDULE_CONTEXT, context)
    write_word(scheduling + abi.SCHEDULE_TASK, helper_task)
    write_word(scheduling + abi.SCHEDULE_DATA, job)
    for _ in range(helpers):
        if not succeeds(frame, abi.API_SCHEDULE, scheduling):
            release(job)
    take_parts(job)
    while fetch_add(job + DONE, 0) < parts:
        yield_core()
    release(job)
    return 0
