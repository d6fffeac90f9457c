"""Arrays in dataclasses and their like are treated as those in a tuple are."""

import pytest

from pytest_opverify import load_failure

HEAD = """
import collections, dataclasses, types

@dataclasses.dataclass
class Plain:
    a: object
    b: object

@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object
    b: object

    def __post_init__(self):
        assert isinstance(self.a, np.ndarray), "built again"

KINDS = {
    "plain": Plain,
    "frozen": Frozen,
    "namespace": lambda a, b: types.SimpleNamespace(a=a, b=b),
    "namedtuple": collections.namedtuple("Named", "a b"),
}
kinds = pytest.mark.parametrize("kind", KINDS)
pytestmark = op_case(backends="acme", places="npu", dtypes="float16")
Box = __import__("conftest").Box

def reference(pair):
    assert pair.a.dtype == pair.b[0].dtype == "float64"
    return pair.a + pair.b[0]

def add(pair):
    return Box(pair.a.data + pair.b[0].data, pair.a.kind)
"""


@pytest.fixture
def write(project):
    return lambda source: project.conftest(acme=True).write(HEAD + source)


def test_they_are_moved_widened_and_watched(write):
    run = write("""
@kinds
@op_case(add, ref=reference)
def test_right(op, gen, kind):
    pair = KINDS[kind](gen(20), collections.deque([gen(20)]))
    op.check(pair)
    op.explore(pair, only="sizes")
    assert isinstance(pair.a, np.ndarray)

def clears(pair):
    result = add(pair)
    pair.a.data[...] = 0
    return result

@kinds
@op_case(clears, ref=reference)
def test_clears(op, gen, kind): op.check(KINDS[kind](gen(20), [gen(20)]))
""").run()
    assert run.rows == {"add acme npu": "verified float16", "clears acme npu": "FAILED float16"}
    assert (
        run.text.count("E   AssertionError: clears on acme npu, float16: the operator changed") == 4
    )


def test_results_and_gradients_may_lie_in_them(write):
    run = write("""
def both(x, off=0): return Plain(Box(-x.data, x.kind), Box(2 * x.data + off, x.kind))

@pytest.mark.parametrize("off", [0, 1])
@op_case(both, ref=lambda x, off: Plain(-x, 2 * x))
def test_result(op, gen, off): op.check(gen(20), off=off)

@pytest.mark.parametrize("off", [0, 1])
@op_case(both)
def test_by_hand(op, gen, off):
    x = gen(20)
    assert_close(op(x, off), Plain(-x, 2 * x))

@pytest.mark.parametrize("off", [0, 1])
@op_case(add, ref=reference)
def test_gradient(op, gen, off):
    backward = lambda grad, pair: [grad, Box(grad.data + off, grad.kind)]
    op.check_grad(Plain(gen(20), [gen(20)]), backward=backward)
""").run()
    assert list(run.outcomes.values()) == ["passed", "failed"] * 3, run.text
    assert "output['b'] differs" in run.text and "the gradient of item 1 of" in run.text


@pytest.mark.parametrize(
    "holder", ["Opaque(x)", "[Opaque([x])]", "iter([x])", "{1: x}.values()", "Plain(Opaque(x), x)"]
)
def test_an_array_that_we_cannot_reach_is_an_error(write, holder):
    run = write(f"""
class Opaque:
    def __init__(self, inner): self.inner = inner

@op_case(lambda x, other: x, ref=lambda x, other: x)
def test_it(op, gen):
    x = gen(20)
    op.check(x, {holder})
""").run()
    assert run.code == 1 and "whose arrays cannot be moved to the place" in run.text


def test_an_object_without_arrays_reaches_the_kernel_as_it_is(write):
    write("""
CONFIG = Plain(2, "fast")
CONFIG.itself = CONFIG

@op_case(lambda x, config: x if config is CONFIG else None, ref=lambda x, config: x)
def test_it(op, gen): op.check(gen(20), config=CONFIG)
""").run().assert_green(1)


def test_a_vendors_tensor_may_be_a_dataclass(project):
    project.conftest(
        """
        import dataclasses
        Box = dataclasses.make_dataclass("Box", ["data", "kind"])
        """,
        acme=True,
    ).write(
        """
        @op_case("twice", ref=lambda x: 2 * x, backends="acme", places="npu", dtypes="float32")
        def test_it(op, gen, place):
            op.check(gen(20))
            op.check(place.tensor(gen(20)))
        """
    )
    assert project.run().rows == {"twice acme npu": "verified float32"}


def test_a_saved_failure_has_their_arrays(write):
    project = write("""
@op_case(add, ref=lambda pair: pair.a)
def test_it(op): op.check(Frozen(np.ones(20), [np.full(20, 2.0)]))
""")
    project.run("--op-save-failures=saved")
    (failure,) = map(load_failure, (project.path / "saved").iterdir())
    (pair,) = failure.args
    assert (pair.a.sum(), pair.b[0].sum(), failure.unsaved) == (20, 40, ())


def test_torch_gets_its_own_tensors(project, torch):
    run = project.write(
        HEAD.partition("KINDS")[0]
        + """
import torch

@op_case(lambda p: torch.mul(p.a, p.b), ref=lambda p: p.a * p.b, backends="torch", places="cpu")
def test_it(op, gen): op.check_grad(Plain(gen(20), gen(20)))
"""
    ).run()
    assert run.rows == {"it torch cpu": "verified float32 float64"}
