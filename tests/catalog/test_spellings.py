"""A vendor's table of spellings."""

import re

import pytest

from pytest_opverify.catalog import Difference, Spelling

IMPORTS = "import numpy as np\nfrom pytest_opverify.catalog import Difference, Spelling\n"
NUMPY = ("--op-backend=numpy", "--op-place=cpu", "--op-dtype=float32")


def spell(project, table, backend="numpy", **options):
    hook = f"def pytest_opverify_spellings(backend):\n    return {table} if backend == {backend!r} "
    project.conftest(IMPORTS + hook + "else None\n", **options)


def test_a_backend_of_ones_own_brings_its_table(project, catalog):
    table = """{
        "add": lambda x, y: Box(x.data + y.data, x.kind),
        "negative": Spelling("twice", lambda twice, x: twice(Box(x.data / -2, x.kind))),
        "positive": "skewed",
        "exp": Spelling(
            lambda x: Box(np.exp(x.data), x.kind),
            backward=lambda grad, x: Box(grad.data * np.exp(x.data), x.kind),
            lacks="float64",
        ),
    }"""
    spell(project, table, "acme", acme=True)
    names = "--op-name=add,negative,positive,exp,sin"
    run = catalog(
        "--op-backend=acme",
        "--op-place=npu",
        names,
        "-k",
        "not explore",
        "--op-dtype=float32,float64",
    )
    assert run.rows == {
        "add acme npu": "verified float32 float64",
        "negative acme npu": "verified float32 float64",
        "positive acme npu": "FAILED float32 float64",
        "exp acme npu": "verified float32",
    }
    assert [name for name in run.ids if "grad" in name] == [
        "exp::test_check_grad[acme-npu-float32]"
    ]
    assert "not implemented on acme npu: sin" in run.summary


def test_an_entry_replaces_the_built_in_one_and_the_others_stay(project, catalog):
    spell(project, '{"asin": "arccos", "acos": None}')
    run = catalog(*NUMPY, "--op-name=asin,acos,atan")
    assert run.rows == {"asin numpy cpu": "FAILED float32", "atan numpy cpu": "verified float32"}


@pytest.mark.parametrize(
    ("name", "kernel", "difference"),
    [
        ("sqrt", "lambda x: np.sqrt(np.abs(x))", "ref=lambda x: np.sqrt(np.abs(x))"),
        ("sin", "lambda x: np.sin(x) * np.float32(1.001)", "rtol=2e-3, atol=1e-44"),
        ("abs", "lambda x: np.abs(x.astype('float64'))", "out_dtype='float64'"),
        ("abs", "lambda x: np.fmax(np.abs(x), np.zeros_like(x))", "skip='nan'"),
    ],
)
def test_a_difference_holds_only_in_its_dtypes(project, catalog, name, kernel, difference):
    for dtypes, code in (("float32", 0), ("float64", 1)):
        differs = f"Difference('it differs', 'the manual', {difference}, dtypes={dtypes!r})"
        spell(project, f"{{{name!r}: Spelling({kernel}, differs={differs})}}")
        run = catalog(*NUMPY, f"--op-name={name}")
        assert run.code == code, run.text
        told = f"documented difference: {name} (it differs; see the manual)"
        assert (told in run.summary) == (code == 0)


def test_a_difference_excuses_no_other_fault(project, catalog):
    differs = "Difference('it drops NaN', 'the manual', skip='nan')"
    spell(project, f"{{'abs': Spelling(lambda x: np.fmin(np.abs(x), 1e30), differs={differs})}}")
    run = catalog(*NUMPY, "--op-name=abs")
    assert run.having("failed") == ["abs::test_explore[numpy-cpu-float32]"]


@pytest.mark.parametrize(
    ("table", "phrase"),
    [
        ('{"sqr": "sqrt"}', "unknown operator of the catalog 'sqr'. Did you mean 'sqrt'"),
        ('{"sqrt": "sqr"}', "It is to spell sqrt"),
        ('{"sqrt": 3}', "an operator is a name or a function, not 3"),
        ('["sqrt"]', "pytest_opverify_spellings returns a dict"),
        ("{}[1]", "KeyError"),
    ],
)
def test_a_faulty_table_is_named_and_nothing_passes(project, catalog, table, phrase):
    spell(project, table)
    run = catalog(*NUMPY, "--op-name=sqrt")
    assert run.code != 0 and not run.having("passed")
    assert phrase in run.text and "INTERNALERROR" not in run.text


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: Difference("it differs", " "), "needs two texts"),
        (lambda: Difference("a", "b", skip="nans"), "Did you mean 'nan'"),
        (lambda: Difference("a", "b", dtypes="flot32"), "Did you mean 'float32'"),
        (lambda: Difference("a", "b", ref="sqrt"), "is a function"),
        (lambda: Spelling("sqrt", "x"), "adapt is a function"),
        (lambda: Spelling("sqrt", differs="it differs"), "one Difference or a list"),
    ],
)
def test_a_faulty_entry_is_refused_where_it_is_written(make, phrase):
    with pytest.raises(ValueError, match=phrase):
        make()


@pytest.mark.parametrize("flags", [(), ("-p", "xdist.plugin", "-n1")])
def test_the_rerun_command_keeps_the_table(project, flags):
    spell(project, '{"sin": "cos"}')
    run = project.spawn("--pyargs", "pytest_opverify.catalog", *NUMPY, "--op-name=sin", *flags)
    command = re.search(r"^pytest .*test_check.*", run.text, re.M)[0]
    again = project.shell(command)
    assert "= 1 failed in" in again.text, again.text
    assert re.search(r"^ +\(\d, \d+\) .*", again.text, re.M)[0] in run.text


def test_only_a_basic_operator_is_looked_up_by_its_name(catalog):
    """NumPy has a `split`, whose arguments mean something else."""
    run = catalog(*NUMPY, "--op-name=split")
    assert "split: expands to nothing (numpy has no such operator)" in run.summary


@pytest.mark.parametrize(
    ("kernel", "code"),
    [
        ("lambda p, g, lr: (np.subtract(p, lr * g, out=p),)", 0),
        ("lambda p, g, lr: None", 1),
        ("lambda p, g, lr: (np.subtract(p, g.__imul__(lr), out=p),)", 1),
    ],
)
def test_an_optimizer_writes_its_parameter_and_not_its_gradient(project, catalog, kernel, code):
    spell(project, f"{{'sgd': {kernel}}}")
    run = catalog(*NUMPY, "--op-name=sgd")
    assert run.code == code, run.text


@pytest.mark.parametrize(("rate", "outcome"), [("p", "passed"), ("1.1 * p", "failed")])
def test_a_random_operator_has_one_case_for_its_distribution(project, catalog, rate, outcome):
    kernel = f"lambda x, p: x * (np.random.random(x.shape) >= {rate}) / (1 - p)"
    spell(project, f"{{'dropout': {kernel}}}")
    run = catalog(*NUMPY, "--op-name=dropout")
    assert run.outcomes == {"dropout::test_check_random[numpy-cpu-float32]": outcome}


def test_an_operator_with_a_structure_is_explored_at_other_lengths(project, catalog):
    spell(project, "{'cholesky': lambda x: np.linalg.cholesky(x) * (x.shape[-1] <= 32)}")
    run = catalog(*NUMPY, "--op-name=cholesky")
    assert run.having("failed") == ["cholesky::test_explore[numpy-cpu-float32]"]
    assert "length=33" in run.text


def test_a_fixed_operator_is_not_explored(project, catalog):
    spell(project, "{'allclose': 'allclose'}")
    run = catalog(*NUMPY, "--op-name=allclose")
    assert run.outcomes == {"allclose::test_check[numpy-cpu-float32]": "passed"}
