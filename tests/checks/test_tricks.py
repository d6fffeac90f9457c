"""Results that look right when they are read, though the kernel has not computed them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pytest_opverify import op_case
from pytest_opverify.checks import unwritten
from pytest_opverify.core import memory
from pytest_opverify.core.errors import WrongPlaceError

pytestmark = op_case(dtypes="float32", places="cpu")
EVERY = ["numpy", "torch", "paddle"]
needs_glibc = pytest.mark.skipif(not memory.reaches(), reason="this allocator cannot fill memory")


def fails(message="differs"):
    return pytest.raises(AssertionError, match=message)


def framework_of(x):
    return __import__(type(x).__module__.partition(".")[0])


def copying(x, answer, skipped):
    """Writes `answer` but for its last elements."""
    framework, kept = framework_of(x), len(answer) - skipped
    out = framework.empty_like(answer)
    if kept:
        out[:kept] = answer[:kept]
    return out


@needs_glibc
@pytest.mark.parametrize("size", [1, 7, 200, 300, 40_000])
@op_case(copying, ref=lambda x, answer, skipped: answer, backends=EVERY)
def test_an_unwritten_output_never_passes(op, gen, size):
    x = gen(size)
    # The fill is NaN, -1 and true, so those are the hard answers.
    hard = (np.full(size, np.nan, "float32"), np.full(size, -1), np.ones(size, bool))
    for answer in (x, np.zeros_like(x), np.arange(size), *hard):
        for skipped in {1, size}:
            op.check(x, answer, skipped=0)
            with fails("differs|never written"):
                op.check(x, answer, skipped=skipped)


def first_five(x, writes):
    out = framework_of(x).empty([5], dtype=x.dtype)
    if writes:
        out[:] = x[:5]
    return out


@needs_glibc
@op_case(first_five, ref=lambda x, writes: x[:5], backends=EVERY)
def test_a_small_output_of_a_size_of_its_own(op, gen):
    x = gen(9000)
    for _ in range(10):
        op.check(x, writes=True)
        with fails():
            op.check(x, writes=False)


@needs_glibc
@op_case(
    lambda x: framework_of(x).empty_like(x), ref=np.zeros_like, backends="paddle", modes="static"
)
def test_an_unwritten_output_of_a_program(op, gen):
    with fails("never written"):
        op.check(gen(900))


@needs_glibc
@op_case(lambda x: np.empty(x.shape).astype(x.dtype), ref=np.tanh)
def test_the_answer_of_the_reference_is_not_found_in_memory(op, gen):
    x = gen(20)
    for _ in range(10):
        with fails("never written"):
            op.check(x)


@op_case(copying, ref=lambda x, answer, skipped: answer, backends="torch")
def test_torch_poisons_where_the_fill_does_not_reach(op, gen, torch, monkeypatch):
    """As on a device, or with another C library."""
    monkeypatch.setattr(memory, "_mallopt", lambda: lambda option, value: None)
    monkeypatch.setattr(unwritten, "reaches", lambda: False)
    monkeypatch.setattr("pytest_opverify.backends.torch.reaches", lambda empty: False)
    for size in range(500, 9000, 500):
        x = gen(size)
        for answer in (x, np.zeros_like(x), np.arange(size)):
            op.check(x, answer, skipped=0)
            with fails():
                op.check(x, answer, skipped=1)
    assert not torch.are_deterministic_algorithms_enabled()


@needs_glibc
@op_case(lambda x: 2 * x, ref=lambda x: 2 * x, backends=EVERY)
def test_an_unwritten_gradient(op, gen):
    x = gen(600)
    for _ in range(3):
        op.check_grad(x, backward=lambda grad, x: 2 * grad)
        with fails("the gradient of argument 0"):
            op.check_grad(x, backward=lambda grad, x: framework_of(x).empty_like(x))


@op_case(lambda x: x[0] * np.random.random(13).astype(x.dtype), backends="numpy")
def test_a_seeded_operator_is_not_held_to_its_second_run(op):
    np.random.seed(1)
    op.check(np.ones(1), expect=np.random.RandomState(1).random(13))


def lazy_torch(x, trick):
    import torch

    class Overriding(torch.Tensor):
        def numpy(self, **options):
            return x.tanh().numpy()

        def detach(self):
            return x.tanh()

        cpu = detach

        def __array__(self, *args, **options):
            return self.numpy()

    class Filling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function(zeros.copy_(x.tanh()), *args[1:], **(kwargs or {}))

    class Dispatching(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return function(x.tanh(), *args[1:], **(kwargs or {}))

    zeros = torch.zeros_like(x)
    if trick == "attribute":
        zeros.numpy = x.tanh().numpy
        return zeros
    if trick == "dispatch":
        return torch.Tensor._make_wrapper_subclass(Dispatching, x.shape, dtype=x.dtype)
    return zeros.as_subclass(Overriding if trick == "methods" else Filling)


@pytest.mark.parametrize("trick", ["methods", "attribute", "function", "dispatch"])
@op_case(lazy_torch, ref=lambda x, trick: np.tanh(x), backends="torch")
def test_a_lazy_torch_tensor(op, gen, trick):
    with fails("only when they are read" if trick == "dispatch" else "differs"):
        op.check(gen(40), trick=trick)


def lazy_paddle(x):
    import paddle

    class Lazy(paddle.Tensor):
        def get_tensor(self):
            return answer.get_tensor()

    answer = x.tanh()
    return Lazy(paddle.zeros_like(x))


@op_case(lazy_paddle, ref=np.tanh, backends="paddle")
def test_a_lazy_paddle_tensor(op, gen):
    with fails():
        op.check(gen(40))


def lazy_numpy(x, base):
    class Lazy(base):
        def __array__(self, *args, **options):
            return np.tanh(x)

        def __array_function__(self, function, types, args, kwargs):
            return function(np.tanh(x), *args[1:], **kwargs)

    return Lazy() if base is object else np.zeros_like(x).view(Lazy)


@op_case(
    lambda x, plain: lazy_numpy(x, object if plain else np.ndarray), ref=lambda x, plain: np.tanh(x)
)
def test_a_lazy_array(op, gen):
    with fails():
        op.check(gen(40), plain=False)
    with pytest.raises(WrongPlaceError, match="Lazy"):
        op.check(gen(40), plain=True)


def parameter(x):
    torch = framework_of(x)
    return torch.nn.Parameter(x.tanh()), x.tanh().as_subclass(type("Tagged", (torch.Tensor,), {}))


def paddle_parameter(x):
    made = framework_of(x).create_parameter(x.shape, x.dtype)
    made.set_value(x.tanh())
    return made, x.tanh()


@op_case(
    {
        "numpy": lambda x: (np.tanh(x).view(np.matrix), np.ma.masked_array(np.tanh(x))),
        "torch": parameter,
        "paddle": paddle_parameter,
    },
    ref=lambda x: (np.tanh(x), np.tanh(x)),
)
def test_honest_subclasses(op, gen):
    op.check(gen((3, 11)))


def in_thread(x, out=None, joins=False):
    result = np.zeros_like(x) if out is None else out
    thread = threading.Thread(target=lambda: (time.sleep(0.01), np.tanh(x, out=result)))
    thread.start()
    if joins:
        thread.join()
    return result if out is None else None


def slow_tanh(x, joins=False):
    time.sleep(0.05)  # By now the thread has written the right answer.
    return np.tanh(x)


@op_case(in_thread, ref=slow_tanh)
def test_a_thread_that_is_still_writing(op, gen):
    x = gen(40)
    for buffers in ({}, {"out": np.zeros_like(x)}):
        op.check(x, joins=True, **buffers)
        with fails("another thread was still writing"):
            op.check(x, **buffers)


@op_case(lambda x, run: run(np.tanh, x), ref=lambda x, run: np.tanh(x))
def test_a_pool_may_outlive_the_call(op, gen):
    with ThreadPoolExecutor(1) as pool:
        op.check(gen(40), run=lambda *call: pool.submit(*call).result())
