"""Linear algebra, transforms, samplers and the less common array functions in Paddle."""

from __future__ import annotations

from typing import Any

from pytest_opverify.catalog.operators import linalg
from pytest_opverify.catalog.spelling import (
    Function,
    Spelling,
    having,
    in_order,
)
from pytest_opverify.catalog.tables.paddle.calls import here, like, raw


def _typed(name: str, kernel: str = "") -> Spelling:
    return Spelling(name, lambda f, x, *args: f(*args, dtype=x.dtype), kernel=kernel)


def _in_place(name: str, kernel: str, **options: Any) -> Spelling:
    def adapt(f: Function, x: Any, *args: Any) -> Any:
        f(x, *args)
        return x

    return Spelling(name, adapt, kernel=kernel, **options)


_ODD_COLUMNS: tuple[list[int], ...] = ([1], [2**31 - 1], [2], [1], [], [])

SPELLINGS = {
    # The backend finds no dtypes under the kernel's own name, `determinant`.
    "det": Spelling("linalg.det", kernel="slogdet"),
    "slogdet": Spelling("linalg.slogdet", lambda f, x: tuple(f(x).unbind())),
    "cholesky_solve": Spelling("linalg.cholesky_solve", lambda f, b, low: f(b, low.tril())),
    "inv": "inverse",
    "solve_triangular": "linalg.triangular_solve",
    "least_squares": Spelling("linalg.lstsq", in_order(result=0)),
    "pinv": Spelling("linalg.pinv", kernel="svd"),
    "lu_factor": "linalg.lu",
    "lu_solve": Spelling("linalg.lu_solve", lambda f, packed, pivots, b: f(b, packed, pivots)),
    **{
        f"{name}_form": Spelling(f"linalg.{name}", getattr(linalg, f"{name}_form"))
        for name in ("qr", "svd", "eigh", "eig", "eigvals")
    },
    "matrix_rank_relative": raw(
        "matrix_rank_atol_rtol", lambda f, x, rtol: f(x, like(x, 0), like(x, rtol), False)
    ),
    "matrix_norm": Spelling("linalg.matrix_norm", kernel="frobenius_norm"),
    "renorm_rows": Spelling("renorm", lambda f, x, most: f(x, 2.0, 0, most)),
    "cross": Spelling("cross", having(axis=-1)),
    **{name: Spelling(f"fft.{name}", kernel="fft_c2c") for name in ("fft", "ifft", "fft2")},
    **{name: Spelling(f"fft.{name}", kernel="fft_r2c") for name in ("rfft", "rfft2")},
    "irfft": Spelling("fft.irfft", kernel="fft_c2r"),
    "stft": raw("stft", lambda f, x, window, hop: f(x, window, window.shape[0], hop, False, True)),
    "frame": "signal.frame",
    "overlap_add": "signal.overlap_add",
    "uniform_like": Spelling("uniform", lambda f, x, low, high: f(x.shape, x.dtype, low, high)),
    "normal_like": Spelling(
        "tensor.random.gaussian", lambda f, x, *more: f(x.shape, *more, dtype=x.dtype)
    ),
    "truncated_normal_like": raw(
        "truncated_gaussian_random",
        lambda f, x, mean, std, *ends: f(x.shape, mean, std, 0, *ends, x.dtype, here()),
    ),
    "randint_like": Spelling("randint", lambda f, x, low, high: f(low, high, x.shape, x.dtype)),
    "randperm_like": Spelling("randperm", lambda f, x: f(x.shape[0], x.dtype)),
    "fill_uniform": _in_place("tensor.uniform_", "uniform_inplace"),
    "fill_normal": _in_place("normal_", "gaussian_inplace"),
    "fill_exponential": _in_place("tensor.exponential_", "exponential"),
    "binomial": raw("binomial", lambda f, count, p: f(count, p).astype(p.dtype)),
    "dirichlet": raw("dirichlet"),
    "rrelu": Spelling("rrelu", having(training=True)),
    **{
        f"{name}_as": _typed(name)
        for name in (
            "arange", "linspace", "logspace", "eye", "full", "tril_indices", "triu_indices",
        )
    },
    "fill": _in_place("Tensor.fill_", "fill", eager_only=True),
    "fill_diagonal": _in_place("Tensor.fill_diagonal_", "fill_diagonal", eager_only=True),
    "diagonal_scatter": raw("fill_diagonal_tensor", in_order(0, 0, 1)),
    "one_hot": Spelling("one_hot", lambda f, x, classes: f(x, classes).astype("int64")),
    "cast_from": Spelling("cast", lambda f, other, x: f(x, other.dtype)),
    "cast_to_int32": Spelling("cast", in_order("int32")),
    "flatten": Spelling("flatten", in_order(1)),
    "split": Spelling("split", in_order(1), kernel="split_with_num"),
    "split_sizes": Spelling("split", in_order(1)),
    "slice_columns": Spelling("slice", lambda f, x, start, stop: f(x, [1], [start], [stop])),
    "stride_columns": Spelling(
        "strided_slice", lambda f, x, *ends: f(x, [1], *([end] for end in ends))
    ),
    "sliding_windows": Spelling(
        "paddle.unfold", lambda f, x, *more: f(x, 1, *more), kernel="tensor_unfold", eager_only=True
    ),
    "view_as_rows": Spelling(
        "view", lambda f, x: f(x.contiguous(), [-1, x.shape[-1]]), kernel="view_shape",
        eager_only=True,
    ),
    "sum_as": "reduce_as",
    "repeat_each": Spelling(
        "repeat_interleave", in_order(0), kernel="repeat_interleave_with_tensor_index"
    ),
    "gather_rows": "gather",
    "multiplex": Spelling(
        "multiplex", lambda f, arrays, index: f(arrays, index.unsqueeze(1).astype("int32"))
    ),
    "scatter_rows": "scatter",
    "set_columns": raw("set_value_with_tensor", in_order(*_ODD_COLUMNS)),
    "fill_columns": raw("set_value", lambda f, x, value: f(x, *_ODD_COLUMNS, [1], [value])),
    "cummin": Spelling("cummin", in_order(result=0)),
    "reduce_max": "max",
    "reduce_min": "min",
    "mean_all": raw("mean_all"),
    "kth_value": Spelling("kthvalue", in_order(result=0)),
    "most_frequent": Spelling("mode", in_order(result=0)),
    "histogram_counts": "histogram",
    "unique_consecutive": Spelling("unique_consecutive", in_order(True, True)),
    "trunc_divide": Spelling("divide", having(rounding_mode="trunc"), kernel="trunc_divide"),
    "top_k_accuracy": raw(
        "accuracy", in_order(result=0),
    ),
    "increment": _in_place("increment", "increment"),
    "shape_of": raw("shape64"),
    "array_equal": "equal_all",
    "segment_reduce": raw("segment_pool", lambda f, x, groups, how: f(x, groups, how.upper())),
    "send_u_recv": "geometric.send_u_recv",
    "send_ue_recv": Spelling(
        "geometric.send_ue_recv", lambda f, *args: f(*args[:4], "mul", args[4])
    ),
    "send_uv": Spelling("geometric.send_uv", in_order("mul")),
}  # fmt: skip
