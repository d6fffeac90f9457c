"""Operators that resample images of (batch, channels, *space), and those of detectors."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import (
    Call,
    Operator,
    X,
    fixed,
    sized,
    special,
)
from pytest_opverify.core.dtypes import Array


def _cubic(distance: Array) -> Any:
    """Keys' kernel, with a = -0.75."""
    near = (1.25 * distance - 2.25) * distance * distance + 1
    return np.where(distance <= 1, near, ((3.75 - 0.75 * distance) * distance - 6) * distance + 3)


def _taps(places: Array, mode: str) -> list[tuple[Array, Any]]:
    """The pixels around each place, which may lie outside, and their weights."""
    first = np.floor(places)
    if mode == "nearest":
        return [(first.astype(int), np.ones(places.shape))]
    offsets, weigh = ((-1, 0, 1, 2), _cubic) if mode == "cubic" else ((0, 1), lambda d: 1 - d)
    return [(first.astype(int) + i, weigh(np.abs(places - first - i))) for i in offsets]


def _resize(x: Array, size: tuple[int, ...], align_corners: bool, mode: str) -> Any:
    for axis, count in enumerate(size, 2):
        length, shift = x.shape[axis], 0 if mode == "nearest" or align_corners else 0.5
        ratio = (length - 1) / (count - 1) if align_corners else length / count
        taps = _taps((np.arange(count) + shift) * ratio - shift, mode)
        rows = np.moveaxis(x, axis, -1)
        terms = np.stack([rows[..., i.clip(0, length - 1)] * weight for i, weight in taps])
        x = np.moveaxis(terms.sum(0), -1, axis)
    return x


def _interpolation(name: str, mode: str, shape: tuple[int, ...], size: tuple[int, ...]) -> Operator:
    """One axis shrinks and the others grow, until the last is explored."""
    aligned = [] if mode == "nearest" else [Call(X(2, 3, *shape, 5), size, True)]
    ref = functools.partial(_resize, mode=mode)
    return sized(name, ref, lambda n: Call(X(2, 3, *shape, n), size, False), *aligned)


def _antialiased(x: Array, size: tuple[int, ...]) -> Any:
    """Bilinear, with the triangle widened by the ratio where an axis shrinks."""
    for axis, count in enumerate(size, 2):
        ratio = x.shape[axis] / count
        distances = np.arange(x.shape[axis])[:, None] + 0.5 - (np.arange(count) + 0.5) * ratio
        weights = np.maximum(1 - np.abs(distances) / max(ratio, 1), 0)
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ (weights / weights.sum(0)), -1, axis)
    return x


def _sample(image: Array, rows: Array, columns: Array) -> Any:
    """Bilinear, with zeros outside, of (channels, height, width)."""
    framed, (height, width) = np.pad(image, [(0, 0), (1, 1), (1, 1)]), image.shape[1:]
    corners = itertools.product(_taps(rows, "linear"), _taps(columns, "linear"))
    return sum(
        framed[:, i.clip(-1, height) + 1, j.clip(-1, width) + 1] * (u * v)
        for (i, u), (j, v) in corners
    )


def _grid_sample(x: Array, grid: Array, padding_mode: str, align_corners: bool) -> Any:
    last = np.array(x.shape[:1:-1]) - 1
    places = (grid + 1) * last / 2 if align_corners else ((grid + 1) * (last + 1) - 1) / 2
    if padding_mode == "border":
        places = np.clip(places, 0, last)
    return np.stack(
        [_sample(image, at[..., 1], at[..., 0]) for image, at in zip(x, places, strict=True)]
    )


def _affine_grid(theta: Array, shape: tuple[int, ...], align_corners: bool) -> Any:
    inset = 0 if align_corners else 1
    ys, xs = ((2 * np.arange(n) + inset) / (n - 1 + inset) - 1 for n in shape[2:])
    return np.stack(np.broadcast_arrays(xs, ys[:, None], 1), -1) @ theta.swapaxes(1, 2)[:, None]


def _pixel_shuffle(x: Array, factor: int) -> Any:
    batch, _, height, width = x.shape
    blocks = x.reshape(batch, -1, factor, factor, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, -1, height * factor, width * factor)


def _pixel_unshuffle(x: Array, factor: int) -> Any:
    batch, height, width = len(x), x.shape[2] // factor, x.shape[3] // factor
    blocks = x.reshape(batch, -1, height, factor, width, factor).transpose(0, 1, 3, 5, 2, 4)
    return blocks.reshape(batch, -1, height, width)


def _channel_shuffle(x: Array, groups: int) -> Any:
    return x.reshape(len(x), groups, -1, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)


def _temporal_shift(x: Array, frames: int) -> Any:
    """A quarter of the channels come from the frame before, and a quarter from the next."""
    clips, part = x.reshape(-1, frames, *x.shape[1:]), x.shape[1] // 4
    result = clips.copy()
    result[:, :, : 2 * part] = 0
    result[:, 1:, :part] = clips[:, :-1, :part]
    result[:, :-1, part : 2 * part] = clips[:, 1:, part : 2 * part]
    return result.reshape(x.shape)


def _padding(name: str, mode: Any) -> Operator:
    """The widths are those before and after the last axis, and then the one before it."""
    return sized(
        name,
        lambda x, widths: np.pad(x, [(0, 0), (0, 0), widths[2:], widths[:2]], mode),
        lambda n: Call(X(2, 3, 4, n + 2), (1, 2, 3, 0)),
    )


def _off_pixels(places: Array) -> Any:
    """The slope jumps at a pixel, and rounding would decide on which side a place lies."""
    return np.floor(places := places.astype(float)) + 0.25 + places % 1 / 2


def _grid(length: int, padding_mode: str, align_corners: bool) -> Call:
    inset = 0 if align_corners else 1
    spans = np.array([6, 5]) + inset
    grid = X(
        2, 4, length, 2, low=-2, high=7, then=lambda x: (2 * _off_pixels(x) + inset) / spans - 1
    )
    return Call(X(2, 3, 6, 7), grid, padding_mode, align_corners)


RESAMPLING = [
    _interpolation("interpolate_nearest", "nearest", (7,), (4, 8)),
    _interpolation("interpolate_linear", "linear", (), (9,)),
    _interpolation("interpolate_bilinear", "linear", (7,), (4, 9)),
    _interpolation("interpolate_bicubic", "cubic", (7,), (4, 9)),
    _interpolation("interpolate_trilinear", "linear", (2, 7), (3, 4, 9)),
    sized("interpolate_antialias", _antialiased, lambda n: Call(X(2, 3, 11, n), (4, 9))),
    sized(
        "grid_sample", _grid_sample, lambda n: _grid(n, "zeros", False), _grid(5, "border", True)
    ),
    sized(
        "affine_grid",
        _affine_grid,
        lambda n: Call(X(2, 2, 3), (2, 1, 4, n + 1), False),
        Call(X(2, 2, 3), (2, 1, 4, 7), True),
    ),
    sized("pixel_shuffle", _pixel_shuffle, lambda n: Call(X(2, 8, 3, n), 2)),
    sized("pixel_unshuffle", _pixel_unshuffle, lambda n: Call(X(2, 2, 6, 3 * n), 3)),
    sized("channel_shuffle", _channel_shuffle, lambda n: Call(X(2, 6, 3, n), 2)),
    sized("temporal_shift", _temporal_shift, lambda n: Call(X(6, 8, 2, n), 3)),
    _padding("pad_reflect", "reflect"),
    _padding("pad_replicate", "edge"),
    _padding("pad_circular", "wrap"),
]


def _roi_align(x: Array, boxes: Array, size: int, samples: int) -> Any:
    """Of one image, with aligned pixels. A box is (left, top, right, bottom)."""
    shares = (np.arange(size * samples) + 0.5) / (size * samples)
    places = boxes[:, :2, None] - 0.5 + (boxes[:, 2:] - boxes[:, :2])[..., None] * shares
    values = _sample(x[0], places[:, 1, :, None], places[:, 0, None, :]).swapaxes(0, 1)
    return values.reshape(len(boxes), -1, size, samples, size, samples).mean((3, 5))


def _bins(x: Array, box: Array, size: int) -> list[Array]:
    """The cells of a box of whole pixels, row by row."""
    left, top, right, bottom = np.rint(box).astype(int)
    rows, columns = (
        [slice(at + i * length // size, at - (-(i + 1) * length // size)) for i in range(size)]
        for at, length in ((top, bottom - top + 1), (left, right - left + 1))
    )
    return [x[0, :, row, column] for row, column in itertools.product(rows, columns)]


def _roi_pool(x: Array, boxes: Array, size: int, by_position: bool = False) -> Any:
    """By position, each cell is the mean of channels of its own."""
    pooled = [
        cell[i :: size**2].mean((1, 2)) if by_position else cell.max((1, 2))
        for box in boxes
        for i, cell in enumerate(_bins(x, box, size))
    ]
    return np.moveaxis(np.stack(pooled).reshape(len(boxes), size, size, -1), -1, 1)


def _yolo_box(x: Array, sizes: Array, anchors: tuple[int, ...], classes: int, stride: int) -> Any:
    """Each anchor has channels for a centre, an extent, a confidence and the classes."""
    cells = np.moveaxis(x.reshape(len(x), -1, 5 + classes, *x.shape[2:]), 2, -1)
    grid, chances = np.array(x.shape[:1:-1]), special.expit(cells)
    centre = chances[..., :2] + np.indices(x.shape[:1:-1]).T
    half = np.exp(cells[..., 2:4]) * np.reshape(anchors, (-1, 1, 1, 2)) / (2 * stride)
    scale = sizes[:, None, None, None, ::-1] / grid
    boxes = np.concatenate([(centre - half) * scale, (centre + half) * scale], -1)
    return boxes.reshape(len(x), -1, 4), (chances[..., 4:5] * chances[..., 5:]).reshape(
        len(x), -1, classes
    )


def _nms(boxes: Array, threshold: float) -> Any:
    """The boxes are in the order of their scores."""
    low, high = boxes[:, :2], boxes[:, 2:]
    shared = np.maximum(np.minimum(high, high[:, None]) - np.maximum(low, low[:, None]), 0).prod(-1)
    areas, kept = (high - low).prod(-1), [0]
    overlaps = shared / (areas + areas[:, None] - shared) > threshold
    for box in range(1, len(boxes)):
        if not overlaps[box, kept].any():
            kept.append(box)
    return np.array(kept, np.int64)


def _encode_boxes(priors: Array, boxes: Array) -> Any:
    (centre, extent), (own_centre, own_extent) = (
        ((b[..., :2] + b[..., 2:]) / 2, b[..., 2:] - b[..., :2]) for b in (priors, boxes[:, None])
    )
    return np.concatenate([(own_centre - centre) / extent, np.log(own_extent / extent)], -1)


def _deformable_conv(x: Array, offsets: Array, weight: Array, gains: Array) -> Any:
    """Each tap has an offset, as (down, right), and a gain at each position."""
    tap_rows, tap_columns, rows, columns = np.indices(
        (*weight.shape[2:], *offsets.shape[2:])
    ).reshape(4, *gains.shape[1:])
    taps = [
        _sample(image, tap_rows + rows + own[::2], tap_columns + columns + own[1::2])
        for image, own in zip(x, offsets, strict=True)
    ]
    return np.einsum(
        "bcthw,oct->bohw", np.stack(taps) * gains[:, None], weight.reshape(*weight.shape[:2], -1)
    )


def _boxes(count: int, step: float = 2.0**-20) -> X:
    """Well inside an image of 9 by 9, with corners at multiples of `step`."""
    return X(
        count,
        4,
        low=1,
        high=4,
        then=lambda x: np.round(x.astype(float) / step) * step + [0, 0, 4, 4],
    )


_IMAGE, _SIZES = X(1, 3, 9, 10), np.array([[96, 128], [64, 80]], np.int32)

DETECTION = [
    sized(
        "roi_align", _roi_align, lambda n: Call(_IMAGE, _boxes(n), 3, 2), no_grad=(1,), longest=130
    ),
    sized(
        "roi_pool", _roi_pool, lambda n: Call(_IMAGE, _boxes(n, 1), 2), no_grad=(1,), longest=130
    ),
    sized(
        "psroi_pool", functools.partial(_roi_pool, by_position=True),
        lambda n: Call(X(1, 8, 9, 10), _boxes(n, 1), 2), no_grad=(1,), longest=130,
    ),
    sized(
        "yolo_box", _yolo_box, lambda n: Call(X(2, 16, n, n), _SIZES, (10, 13, 16, 30), 3, 32),
        smooth=False, longest=33,
    ),
    # No ratio of such small whole areas is near the threshold.
    sized("nms", _nms, lambda n: Call(_boxes(n + 8, 1), 0.4999), smooth=False, longest=130),
    fixed(
        "deformable_conv2d", _deformable_conv,
        Call(X(2, 3, 5, 6), X(2, 12, 4, 4, then=_off_pixels), X(4, 3, 2, 3), X(2, 6, 4, 4)),
    ),
    sized(
        "encode_boxes", _encode_boxes, lambda n: Call(_boxes(n), _boxes(3)), smooth=False,
        aliases="box_coder",
    ),
]  # fmt: skip
