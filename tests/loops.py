"""Each op as a slow, obvious NumPy loop."""

import itertools

import numpy as np


def embed_id(ids, table, ignore_label=None):
    out = np.zeros(ids.shape + table.shape[1:], table.dtype)
    for position in np.ndindex(ids.shape):
        if int(ids[position]) != ignore_label:
            out[position] = table[ids[position]]
    return out


def embed_id_grad(ids, table, cotangent, ignore_label=None):
    grad = np.zeros_like(table)
    for position in np.ndindex(ids.shape):
        if int(ids[position]) != ignore_label:
            grad[ids[position]] += cotangent[position]
    return grad


def compute_mask(x, mask_value):
    mask = np.zeros(x.shape[:2], bool)
    for step in np.ndindex(mask.shape):
        matches = np.isnan(x[step]) if np.isnan(mask_value) else x[step] == mask_value
        mask[step] = not matches.all()
    return mask


def keep_steps(mask, x):
    out = np.zeros_like(x)
    out[mask] = x[mask]
    return out


def multiplex(ids, candidates, ignore_label=None):
    out = np.zeros_like(candidates[0])
    for position in np.ndindex(ids.shape):
        if int(ids[position]) != ignore_label:
            out[position] = candidates[ids[position]][position]
    return out


def stack(parts, axis, pad_value):
    shape = np.max([part.shape for part in parts], axis=0)
    padded = [np.full(shape, pad_value, part.dtype) for part in parts]
    for into, part in zip(padded, parts, strict=True):
        into[tuple(map(slice, part.shape))] = part
    return np.concatenate(padded, axis)


def embed_bag(bags, table, mode, weights=None, ignore_label=None):
    out = np.zeros((len(bags), *table.shape[1:]), table.dtype)
    for b, bag in enumerate(bags):
        kept = [n for n, i in enumerate(bag) if i != ignore_label]
        rows = [table[bag[n]] for n in kept]
        scales = np.array([1 if weights is None else weights[b][n] for n in kept])
        divisor = {"mean": scales.sum(), "sqrtn": np.sqrt((scales**2).sum())}.get(mode, 1)
        if kept and mode == "max":
            out[b] = np.max(rows, axis=0)
        elif kept and divisor != 0:
            out[b] = sum(s * row for s, row in zip(scales, rows, strict=True)) / divisor
    return out


def route(ids, expert, params, x, weights=None):
    """Ignores ids of -1. `params` is a list with one entry for each expert."""
    if weights is None:
        ids, weights = ids[:, None], np.ones((len(ids), 1))
    out = np.zeros((len(x), *np.shape(expert(params[0], np.ones(x.shape[1:])))), x.dtype)
    for row, choice in np.ndindex(ids.shape):
        if ids[row, choice] != -1:
            out[row] += weights[row, choice] * expert(params[ids[row, choice]], x[row])
    return out


def masked_scan(f, init, xs, mask, reverse=False, hold=False):
    """For a cell whose output is shaped like its carry."""
    carries, ys = np.array(init), np.zeros((*mask.shape, *init.shape[1:]), init.dtype)
    for row in range(len(mask)):
        y = 0
        for t in range(mask.shape[1])[:: -1 if reverse else 1]:
            if mask[row, t]:
                carries[row], y = f(carries[row], xs[row, t])
            ys[row, t] = y if mask[row, t] or hold else 0
    return carries, ys


def _members(runs):
    """For each run, its (index, weight) pairs."""
    weights = np.ones(runs.indices.shape) if runs.weights is None else runs.weights
    pairs = list(zip(runs.indices.ravel(), weights.ravel(), strict=True))
    bounds = (
        range(0, len(pairs) + 1, runs.indices.shape[-1]) if runs.bounds is None else runs.bounds
    )
    return [pairs[start:end] for start, end in itertools.pairwise(bounds)]


def sum_runs(runs, rows, reduction, mark_bad):
    out = np.zeros((len(_members(runs)), *rows.shape[1:]), np.float32)
    for run, members in enumerate(_members(runs)):
        if picked := [weight * rows[i] for i, weight in members if 0 <= i < len(rows)]:
            out[run] = np.sum(picked, 0) if reduction == "add" else np.max(picked, 0)
        is_broken = runs.broken is not None and runs.broken[run]
        if mark_bad and (is_broken or any(not -1 <= i < len(rows) for i, _ in members)):
            out[run] = np.nan
    return out.reshape(*runs.shape, *rows.shape[1:])


def spread_runs(runs, per_run, size):
    out = np.zeros((size, per_run.shape[-1]), np.float32)
    for members, value in zip(_members(runs), per_run.reshape(-1, out.shape[1]), strict=True):
        for i, weight in members:
            if 0 <= i < size:
                out[i] += weight * value
    return out
