"""Linear algebra and Fourier transforms.

Where signs or an order are left open, a `form` calls the factorization and returns what does not
depend on them. It serves the reference, and is the `adapt` of each backend.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pytest_opverify.catalog.declaration import (
    FINITE,
    Call,
    Operator,
    X,
    fixed,
    linalg,
    plain,
    sized,
    unary,
)
from pytest_opverify.core.dtypes import Array

Function = Callable[..., Any]


def _symmetric(x: Any) -> Any:
    return (x + x.swapaxes(-1, -2)) / 2


def qr_form(qr: Function, x: Any) -> Any:
    q, r = qr(x)
    return abs(q), abs(r), q @ r


def svd_form(svd: Function, x: Any) -> Any:
    u, values, vh = svd(x, full_matrices=False)
    return abs(u), values, abs(vh), (u * values[..., None, :]) @ vh


def eigh_form(eigh: Function, x: Any) -> Any:
    values, vectors = eigh(_symmetric(x))
    return values, abs(vectors), (vectors * values[..., None, :]) @ vectors.swapaxes(-1, -2)


def eigvals_form(eigvals: Function, x: Any) -> Any:
    """Three sums of powers determine three values."""
    values = eigvals(x)
    return values.sum(-1), (values * values).sum(-1), (values * values * values).sum(-1)


def eig_form(eig: Function, x: Any) -> Any:
    values, vectors = eig(x)
    return (vectors * vectors.conj() * values[..., None, :]).sum(-1)


def _cholesky(x: Array) -> Any:
    """Step by step, so that the error model sees what cancels."""
    rest, columns = _symmetric(x), []
    for i, below in enumerate(np.tri(x.shape[-1]).T):
        columns.append(column := rest[..., i] * below / np.sqrt(rest[..., i, i, None]))
        rest = rest - column[..., None] * column[..., None, :]
    return np.stack(columns, -1)


def _lu_factor(x: Array) -> Any:
    """The pivots count from 1, as in LAPACK."""
    packed, pivots = linalg.lu_factor(x)
    return packed, pivots.astype(np.int32) + 1


def _lu_unpack(packed: Array, pivots: Array) -> Any:
    order, unit = np.arange(len(packed)), np.eye(len(packed))
    for row, other in enumerate(pivots - 1):
        order[[row, other]] = order[[other, row]]
    return unit[:, order], np.tril(packed, -1) + unit, np.triu(packed)


def _lu_solve(packed: Array, pivots: Array, b: Array) -> Any:
    return np.linalg.solve(np.linalg.multi_dot(_lu_unpack(packed, pivots)), b)


def _renorm(x: Array, most: float) -> Any:
    return x * np.minimum(most / np.linalg.norm(x, axis=1, keepdims=True), 1)


def _long_and_short(x: Array) -> Any:
    """No row's norm is near 1.25, where rounding would decide which slope it has."""
    return x / np.linalg.norm(x.astype(float), axis=1, keepdims=True) * np.c_[[0.5, 2, -3] * 2]


def _matrix(*shape: int, then: Function = lambda x: x) -> X:
    """Small noise on a diagonal that rises from 1 to 2: well conditioned, with distinct values."""
    diagonal = np.eye(shape[-1]) * np.linspace(1, 2, shape[-1])
    return X(*shape, then=lambda x: then(diagonal + x.astype(float) / (2 * shape[-1])))


def _pivoted(*shape: int) -> X:
    return _matrix(*shape, then=lambda x: np.roll(x, 1, -2))


def _dense(*shape: int, is_symmetric: bool = False) -> X:
    """The same values between random rotations. Reflections blur elements far below the norm."""

    def rotated(x: Array) -> Any:
        u, _, vh = np.linalg.svd(x.astype(float), full_matrices=False)
        scaled = u * np.linspace(1, 2, shape[-1])
        return _symmetric(scaled @ u.swapaxes(-1, -2)) if is_symmetric else scaled @ vh

    return X(*shape, then=rotated)


def _of_matrix(
    name: str, ref: Function, build: Callable[[int], Call], *more: Call, **options: Any
) -> Operator:
    return sized(name, ref, build, *more, dtypes="float32 float64", longest=65, **options)


def _square(n: int) -> Call:
    return Call(_pivoted(2, n, n))


def _definite(n: int) -> Call:
    return Call(_dense(2, n, n, is_symmetric=True))


def _tall(n: int) -> Call:
    return Call(_dense(2, n + 2, n))


def _singular(n: int) -> Call:
    return Call(_matrix(2, n + 2, n + 2, then=lambda x: x[:, [0, *range(n + 1)]]), 0.125)


def _pivots(n: int) -> Array:
    return np.minimum(np.arange(n, dtype=np.int32) + 3, n)


def _as_complex(function: Function) -> Function:
    return lambda x: function(x.astype(complex))


_GENERAL: dict[str, Any] = {"dtypes": "float32 float64", "smooth": False}
# Two real eigenvalues may meet, where they are ill conditioned. These stay apart.
_ROTATING = X(
    4, 3, 3, low=-0.2, high=0.2, then=lambda x: x + np.array([[1, -1, 0], [1, 1, 0], [0, 1, 3]])
)

LINALG = [
    _of_matrix("cholesky", _cholesky, _definite),
    _of_matrix(
        "cholesky_solve",
        lambda b, low: np.linalg.solve(np.tril(low) @ np.tril(low).swapaxes(1, 2), b),
        lambda n: Call(X(2, n, 3), _matrix(2, n, n, then=np.tril)),
    ),
    _of_matrix("det", np.linalg.det, _square),
    _of_matrix("slogdet", lambda x: tuple(np.linalg.slogdet(x)), _square, Call(_pivoted(3, 4, 4))),
    _of_matrix("inv", np.linalg.inv, _square, aliases="inverse"),
    _of_matrix("solve", np.linalg.solve, lambda n: Call(_pivoted(2, n, n), X(2, n, 3))),
    _of_matrix(
        "solve_triangular", lambda a, b: np.linalg.solve(np.triu(a), b),
        lambda n: Call(_matrix(2, n, n), X(2, n, 3)), aliases="triangular_solve",
    ),
    _of_matrix(
        "least_squares", lambda a, b: np.linalg.pinv(a) @ b,
        lambda n: Call(_dense(2, n + 2, n), X(2, n + 2, 3)), smooth=False, aliases="lstsq",
    ),
    _of_matrix("pinv", np.linalg.pinv, _tall),
    _of_matrix("lu_factor", _lu_factor, lambda n: Call(_pivoted(n, n)), aliases="lu"),
    _of_matrix("lu_unpack", _lu_unpack, lambda n: Call(X(n, n), _pivots(n))),
    _of_matrix("lu_solve", _lu_solve, lambda n: Call(_matrix(n, n), _pivots(n), X(n, 3))),
    _of_matrix("qr_form", functools.partial(qr_form, np.linalg.qr), _tall, aliases="qr"),
    _of_matrix("svd_form", functools.partial(svd_form, np.linalg.svd), _tall, aliases="svd"),
    _of_matrix("svdvals", lambda x: np.linalg.svd(x, compute_uv=False), _tall),
    _of_matrix(
        "eigh_form", functools.partial(eigh_form, np.linalg.eigh), _definite, aliases="eigh"
    ),
    _of_matrix("eigvalsh", lambda x: np.linalg.eigvalsh(_symmetric(x)), _definite),
    fixed(
        "eig_form", functools.partial(eig_form, _as_complex(np.linalg.eig)), Call(_ROTATING),
        aliases="eig", **_GENERAL,
    ),
    fixed(
        "eigvals_form", functools.partial(eigvals_form, _as_complex(np.linalg.eigvals)),
        Call(_ROTATING), aliases="eigvals", **_GENERAL,
    ),
    _of_matrix(
        "matrix_power", np.linalg.matrix_power, lambda n: Call(X(2, n, n), 3),
        Call(_pivoted(2, 5, 5), -2),
    ),
    _of_matrix("matrix_rank", np.linalg.matrix_rank, _singular, smooth=False),
    _of_matrix(
        "matrix_rank_relative",
        lambda x, rtol: np.linalg.matrix_rank(x, rtol * np.linalg.norm(x, 2, (1, 2))), _singular,
        smooth=False,
    ),
    plain(
        "matrix_norm", lambda x: np.sqrt((x * x).sum((-2, -1))), Call(X(3, 5, 7)),
        aliases="frobenius_norm",
    ),
    plain(
        "multi_dot", lambda arrays: arrays[0] @ arrays[1] @ arrays[2],
        Call([X(3, 9), X(9, 5), X(5, 7)]), domain={0: FINITE},
    ),
    plain(
        "addmm", lambda bias, x, y, beta, alpha: beta * bias + alpha * (x @ y),
        Call(X(5, 7), X(5, 9), X(9, 7), beta=0.5, alpha=2.0),
    ),
    plain(
        "baddbmm", lambda bias, x, y, beta, alpha: beta * bias + alpha * (x @ y),
        Call(X(2, 5, 7), X(2, 5, 9), X(2, 9, 7), beta=0.5, alpha=2.0),
    ),
    sized(
        "bilinear", lambda x, y, weight: np.einsum("bi,oij,bj->bo", x, weight, y),
        lambda n: Call(X(3, n), X(3, 7), X(4, n, 7)),
    ),
    plain("mv", np.matmul, Call(X(5, 9), X(9))),
    plain("dot", np.dot, Call(X(37), X(37))),
    sized("cross", np.cross, lambda n: Call(X(n, 3), X(n, 3))),
    sized(
        "renorm_rows", _renorm, lambda n: Call(X(6, n, low=0.1, then=_long_and_short), 1.25),
        aliases="renorm",
    ),
    plain("dist", lambda x, y: np.sqrt(((x - y) ** 2).sum()), Call(X(3, 37), X(3, 37))),
]  # fmt: skip


def _frames(x: Array, length: int, hop: int) -> Any:
    return sliding_window_view(x, length, -1)[..., ::hop, :].swapaxes(-1, -2)


def _overlap_add(frames: Array, hop: int) -> Any:
    count = frames.shape[-1]
    return sum(
        np.pad(frames[..., i], [(0, 0), (i * hop, (count - 1 - i) * hop)]) for i in range(count)
    )


def _stft(x: Array, window: Array, hop: int) -> Any:
    return np.fft.rfft(_frames(x, len(window), hop) * window[:, None], axis=-2)


def _transform(name: str, dtypes: str, *more: Call) -> Operator:
    return sized(name, getattr(np.fft, name), lambda n: Call(X(3, n)), *more, dtypes=dtypes)


def _half_spectrum(length: int) -> X:
    """That of a real signal. What other imaginary parts mean is left open."""
    return X(3, length // 2 + 1, then=lambda x: np.fft.rfft(np.fft.irfft(x, length)))


_WIDE = "float32 float64"

FOURIER = [
    _transform("fft", "complex", Call(X(3, 13), 16, 0, "ortho")),
    _transform("ifft", "complex"),
    _transform("fft2", "complex"),
    _transform("rfft", _WIDE, Call(X(3, 16), 12, 1, "forward")),
    _transform("rfft2", _WIDE),
    sized(
        "irfft", np.fft.irfft, lambda n: Call(_half_spectrum(n + 1), n + 1),
        Call(_half_spectrum(9), 9), dtypes="complex",
    ),
    sized("stft", _stft, lambda n: Call(X(2, n + 16), X(8), 3), dtypes=_WIDE, no_grad=(1,)),
    sized("frame", _frames, lambda n: Call(X(2, n + 16), 8, 3)),
    sized("overlap_add", _overlap_add, lambda n: Call(X(2, 8, n), 3), longest=130),
    plain(
        "complex", lambda x, y: x + 1j * y, Call(X(3, 37), X(3, 37)), dtypes=_WIDE,
        domain={0: FINITE, 1: FINITE},
    ),
    sized(
        "as_complex", lambda x: x[..., 0] + 1j * x[..., 1], lambda n: Call(X(3, n, 2)), dtypes=_WIDE
    ),
    plain("as_real", lambda x: np.stack([x.real, x.imag], -1), Call(X(3, 37)), dtypes="complex"),
    unary("angle", np.angle, "complex"),
]  # fmt: skip
