"""Recurrent layers, and the losses and decoders of sequences. The blank label is 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import (
    INTEGER,
    LIKE,
    Call,
    Operator,
    X,
    fixed,
    indices,
    sized,
    special,
)
from pytest_opverify.core.dtypes import Array


def _lstm(x: Array, state: Sequence[Array], weights: Sequence[Array]) -> Any:
    """On (time, batch, width), with cuDNN's order of weights and gates."""
    ((hidden,), (cell,)), outputs = state, []
    for row in x @ weights[0].T + weights[2]:
        enter, keep, new, show = np.split(row + hidden @ weights[1].T + weights[3], 4, -1)
        cell = special.expit(keep) * cell + special.expit(enter) * np.tanh(new)
        outputs.append(hidden := special.expit(show) * np.tanh(cell))
    return np.stack(outputs), hidden[None], cell[None]


def _gru(x: Array, state: Sequence[Array], weights: Sequence[Array]) -> Any:
    ((hidden,),), outputs = state, []
    for row in x @ weights[0].T + weights[2]:
        own, past = np.split(row, 3, -1), np.split(hidden @ weights[1].T + weights[3], 3, -1)
        reset, keep = (special.expit(own[gate] + past[gate]) for gate in (0, 1))
        outputs.append(hidden := (1 - keep) * np.tanh(own[2] + reset * past[2]) + keep * hidden)
    return np.stack(outputs), hidden[None]


def _recurrent(name: str, ref: Callable[..., Any], gates: int, states: int) -> Operator:
    weights = [X(4 * gates, 7), X(4 * gates, 4), X(4 * gates), X(4 * gates)]
    return sized(name, ref, lambda n: Call(X(3, n, 7), [X(1, n, 4)] * states, weights), longest=130)


def _ctc_loss(logits: Array, labels: Array) -> Any:
    """Of (time, batch, classes): the chance of all paths through the labels and blanks."""
    path = np.insert(labels, range(labels.shape[1] + 1), 0, 1)
    chances = np.take_along_axis(special.softmax(logits, -1), path[None], -1)
    may_skip = np.pad(path[:, 2:] != path[:, :-2], [(0, 0), (2, 0)])
    reached = chances[0] * (np.arange(path.shape[1]) < 2)
    for row in chances[1:]:
        before = np.pad(reached, [(0, 0), (2, 0)])
        reached = row * (reached + before[:, 1:-1] + may_skip * before[:, :-2])
    return -np.log(reached[:, -2:].sum(-1))


def _rnnt_loss(logs: Array, labels: Array) -> Any:
    """Of log-probabilities in (batch, time, labels + 1, classes)."""
    chances, rows = np.exp(logs), np.arange(len(logs))
    reached: dict[tuple[int, ...], Any] = {(0, 0): 1}
    for t, u in list(np.ndindex(logs.shape[1:3]))[1:]:
        waited = reached[t - 1, u] * chances[:, t - 1, u, 0] if t else 0
        spoke = reached[t, u - 1] * chances[rows, t, u - 1, labels[:, u - 1]] if u else 0
        reached[t, u] = waited + spoke
    return -np.log(reached[t, u] * chances[:, -1, -1, 0])


def _viterbi(scores: Array, transitions: Array) -> Any:
    best, origins = scores[:, 0], []
    for row in scores.swapaxes(0, 1)[1:]:
        totals = best[:, :, None] + transitions
        best = totals.max(1) + row
        origins.append(totals.argmax(1))
    path = [best.argmax(-1)]
    for origin in reversed(origins):
        path.append(origin[np.arange(len(best)), path[-1]])
    return best.max(-1), np.stack(path[::-1], 1)


def _edit_distance(like: Array, guesses: Array, truths: Array) -> Any:
    costs = np.add(*np.indices((guesses.shape[1] + 1, truths.shape[1] + 1)))[..., None].repeat(
        len(truths), -1
    )
    for i, j in np.ndindex(guesses.shape[1], truths.shape[1]):
        replaced = costs[i, j] + (guesses[:, i] != truths[:, j])
        costs[i + 1, j + 1] = np.minimum(replaced, np.minimum(costs[i, j + 1], costs[i + 1, j]) + 1)
    return costs[-1, -1, :, None].astype(like.dtype)


def _gather_tree(ids: Array, parents: Array) -> Any:
    """Traces the beams of (time, batch, beams) back from their ends."""
    beams, rows = np.indices(ids.shape[1:])[1], []
    for own, parent in zip(ids[::-1], parents[::-1], strict=True):
        rows.append(np.take_along_axis(own, beams, 1))
        beams = np.take_along_axis(parent, beams, 1)
    return np.stack(rows[::-1])


def _ctc_decode(x: Array) -> Any:
    """Drops repeats and blanks, and fills each row with blanks."""
    is_kept = (x != 0) & (np.diff(x, prepend=0) != 0)
    return np.take_along_axis(x * is_kept, np.argsort(~is_kept, kind="stable"), 1)


def _labels(*shape: int) -> X:
    return X(*shape, ints=(1, 5), dtype="int32")


_LOGS = X(3, 6, 4, 5, then=lambda x: special.log_softmax(x.astype(float), -1))

SEQUENCES = [
    sized(
        "gather_tree", _gather_tree, lambda n: Call(X(n, 3, 4), X(n, 3, 4, ints=(0, 4))),
        dtypes=INTEGER,
    ),
    _recurrent("lstm_layer", _lstm, gates=4, states=2),
    _recurrent("gru_layer", _gru, gates=3, states=1),
    sized("ctc_loss", _ctc_loss, lambda n: Call(X(9, n, 5), _labels(n, 3)), longest=130),
    sized(
        "ctc_decode", _ctc_decode, lambda n: Call(X(3, n + 4, ints=(0, 4))), dtypes="int32 int64"
    ),
    fixed("rnnt_loss", _rnnt_loss, Call(_LOGS, _labels(3, 3)), smooth=False),
    sized(
        "viterbi_decode", _viterbi, lambda n: Call(X(3, 6, n + 1), X(n + 1, n + 1)), smooth=False,
        longest=65,
    ),
    sized(
        "edit_distance", _edit_distance,
        lambda n: Call(LIKE, indices(4, n, below=3), indices(4, 7, below=3)), smooth=False,
        longest=65,
    ),
    sized(
        "sequence_mask",
        lambda lengths, most: (np.arange(most) < lengths[:, None]).astype(np.int64),
        lambda n: Call(X(7, ints=(0, n + 1)), n), dtypes="int32 int64",
    ),
]  # fmt: skip
