"""The kernel of `group`: a radix sort for each table, all in one call."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxroute._core.ids import NOWHERE
from jaxroute._cpu.bridge import buffers, call_kernel
from jaxroute._cpu.memory import bytes_of, span_at, stack_words

MOST_DIGIT_BITS, MOST_PASSES = 11, 3
COUNT_WORDS = (MOST_PASSES << MOST_DIGIT_BITS) // 2


def sort_each_table(frame: int, table: int, tables: int) -> None:
    """Sorts words that have an id above its label, from the id's lowest digit to its highest."""
    (sizes,) = buffers(frame, 0, "int32")
    ids, labels = buffers(frame, 1 + 2 * table, "int32 int32")
    first_result = 1 + 2 * tables + 4 * table
    distinct, bounds, ordered, scratch = buffers(frame, first_result, "int32 int32 int32 int32")
    # The scratch space is int32, since JAX may have 64-bit types turned off.
    address, length = bytes_of(scratch)
    words = span_at(address, length // 8, "int64")
    size, bits = sizes[table], 1
    while 1 << bits < size:
        bits += 1
    passes = (bits + MOST_DIGIT_BITS - 1) // MOST_DIGIT_BITS
    digit = (bits + passes - 1) // passes
    mask = (1 << digit) - 1
    counts = span_at(stack_words(COUNT_WORDS), 2 * COUNT_WORDS, "int32")

    count = 0
    for k in range(len(ids)):
        id_ = ids[k]
        if 0 <= id_ < size:
            words[count] = id_ << 32 | labels[k] & 0xFFFFFFFF
            count += 1
            counts[id_ & mask] += 1
            counts[(1 << digit) + (id_ >> digit & mask)] += 1
            if passes > 2:
                counts[(2 << digit) + (id_ >> 2 * digit)] += 1

    source, target = 0, len(ids)
    for done in range(passes):
        first, shift, place = done << digit, 32 + done * digit, target
        for k in range(first, first + mask + 1):
            counts[k], place = place - target, place + counts[k]
        for k in range(source, source + count):
            word = words[k]
            bucket = first + (word >> shift & mask)
            place = counts[bucket]
            counts[bucket] = place + 1
            words[target + place] = word
        source, target = target, source

    slot, previous = -1, -1
    for k in range(count):
        word = words[source + k]
        # Without a branch, which would be mispredicted: the last member to write a slot ends it.
        slot += word >> 32 != previous
        previous = word >> 32
        distinct[slot], bounds[slot + 1], ordered[k] = previous, k + 1, word
    bounds[0] = 0
    for k in range(slot + 1, len(distinct)):
        distinct[k], bounds[k + 1] = NOWHERE, count
    for k in range(count, len(ordered)):
        ordered[k] = 0


def group(pairs: Sequence[Any], sizes: Sequence[int], result_types: Sequence[Any]) -> list[Any]:
    """For each pair of ids and labels, the fields of `Groups`."""
    with_scratch = [
        result
        for (ids, _), own in zip(pairs, result_types, strict=True)
        for result in (*own, jax.ShapeDtypeStruct((4 * ids.size,), np.int32))
    ]
    operands = [np.array(sizes, np.int32), *jax.tree.leaves(pairs)]
    results = call_kernel(sort_each_table, operands, with_scratch, len(pairs))
    return [results[k : k + 3] for k in range(0, len(results), 4)]
