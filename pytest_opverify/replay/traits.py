"""What the frameworks' own operators are like, where calling them cannot tell. By plain name."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_opverify.core.recording import Recipe
from pytest_opverify.core.trees import leaves


def _names(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"_?(linalg_|masked_)?({pattern})_?")


UNWRITTEN = _names(r"(new_)?empty(_like|_strided|_permuted)?|resize(_as)?")
"""Only the form of the result is defined."""
FILLING = _names(r"(new_)?(zeros?|ones|full)(_like)?|fill")
"""Their result is a constant, whatever the input."""
OF_STORAGE = _names(r"as_strided\w*|reshape_alias|set")
"""They read the memory behind a view."""
INDEXING = re.compile(
    "gather|scatter|index|embedding|take|put|loss|entropy|one_hot|etitem|segment|send_|unpool"
    "|backward|multiplex|lu_|sample|npair|accuracy|ctc"
)
"""Their integers point into another argument."""
STRUCTURED = re.compile(
    "ctc|rnnt|roi_|proposals|neighbors|sampler|reindex|nms|yolo|viterbi|attention|blha|hsigmoid"
    "|edit_distance|lu_(unpack|solve)"
)
"""Their integers must fit each other, and a kernel may corrupt memory if they do not."""
OVERWRITING = _names(r"(unsafe_)?index_(put|copy)\w*|scatter|put\w*|setitem|(max_)?unpool\w*")
"""Where an index repeats, any of its values may win."""
RESAMPLING = re.compile("interp|^upsample$")
"""Their positions are rounded, so beside a value near zero the error is that of its neighbours."""
BOXES = re.compile("roi_|nms")
"""They take corners as x1, y1, x2, y2."""
PICKING = _names("(arg|a)?m(ax|in)|aminmax|topk")
BITWISE = _names("(bitwise_|[ri]|_[ri]?)?(and|or|xor|not|invert)_?")
_TIED = re.compile(r"sort|topk|kthvalue|median|mode|m(ax|in)(?!imum)")
_NOT_UNIQUE = _names(
    r"svd\w*(?<!vals)|eigh?|eigvals|qr|geqrf|pca_lowrank|lobpcg|lstsq|ldl_factor\w*|matrix_rank\w*"
    r"|matrix_nms|multiclass_nms\d?|generate_proposals"
)


def is_box(shape: Sequence[int]) -> bool:
    return 1 < len(shape) < 4 and shape[-1] == 4


def may_order_ties_freely(name: str, recipe: Recipe) -> bool:
    """`argmax` and `argmin` promise the first."""
    is_promised = recipe.attrs.get("stable") or name in ("argmax", "argmin")
    return bool(_TIED.search(name)) and not is_promised


def has_several_right_results(name: str, recipe: Recipe) -> bool:
    if name == "topk":  # The last flag is `sorted`, after `largest`.
        flags = [leaf for leaf in leaves(recipe.args) if type(leaf) is bool]
        return recipe.attrs.get("sorted", flags[1] if flags[1:] else True) is False
    return bool(_NOT_UNIQUE.fullmatch(name))
