"""`pytest --pyargs pytest_opverify.catalog`, as a user runs it."""

import re

import pytest

CATALOG = ("--pyargs", "pytest_opverify.catalog")
NUMPY = ("--op-backend=numpy", "--op-place=cpu")


def test_an_operator_is_selected_by_any_of_its_names(catalog):
    run = catalog(*NUMPY, "--op-name=arcsin,logical_not", "--op-dtype=bool,float32")
    assert run.outcomes == {
        "asin::test_check[numpy-cpu-float32]": "passed",
        "asin::test_explore[numpy-cpu-float32]": "passed",
        "logical_not::test_check[numpy-cpu-bool]": "passed",
        "logical_not::test_explore[numpy-cpu-bool]": "passed",
    }
    assert run.rows["asin numpy cpu"] == "verified float32"


def test_a_misspelt_operator_gets_the_near_one(catalog):
    catalog(*NUMPY, "--op-name=logsumexpp").assert_refused("Did you mean 'logsumexp'")


def test_what_a_backend_lacks_is_named_and_not_green(catalog):
    run = catalog(*NUMPY, "--op-name=gelu,mish")
    assert set(run.outcomes.values()) == {"skipped"} and run.code == 1
    assert "gelu, mish: expand to nothing (numpy has no such operator)" in run.summary


@pytest.mark.usefixtures("torch")
def test_the_gradient_is_a_case_of_its_own_where_there_is_one(catalog):
    run = catalog("--op-backend=torch", "--op-place=cpu", "--op-name=square,floor", "-k", "32")
    assert run.having("passed") == run.ids
    assert [name for name in run.ids if "grad" in name] == [
        "square::test_check_grad[torch-cpu-float32]"
    ]
    assert "square::test_explore[torch-cpu-int32]" in run.ids


@pytest.mark.usefixtures("torch")
def test_a_documented_difference_passes_and_is_told(catalog, project):
    flags = ("--op-backend=torch", "--op-place=cpu", "--op-name=median", "--op-dtype=float32")
    run = catalog(*flags, "-k", "not explore", "--op-report=r.json")
    run.assert_green(2)
    told = "of two middle values it is the lower; see help(torch.median)"
    assert f"documented difference: median ({told})" in run.summary
    assert {tuple(case["differences"]) for case in project.report()["cases"]} == {(told,)}


@pytest.mark.usefixtures("jax")
def test_jax_runs_a_dtype_of_each_kind_unless_asked(catalog):
    def dtypes(*flags):
        flags = ("--op-backend=jax", "--op-place=cpu", "--op-name=add", "--co", *flags)
        return set(re.findall(r"test_check\[jax-cpu-(\w+)", catalog(*flags).text))

    assert dtypes() == {"int32", "bfloat16", "float32", "complex64"}
    assert dtypes("--op-dtype=floating") == {"float16", "bfloat16", "float32", "float64"}


@pytest.mark.usefixtures("paddle")
def test_other_modes_run_when_asked_for(catalog):
    flags = ("--op-backend=paddle", "--op-place=cpu", "--op-dtype=float32", "--op-name=cumprod")
    run = catalog(*flags, "--op-mode=static", "-k", "not explore")
    run.assert_green(2)
    assert run.rows == {"cumprod paddle static cpu": "verified float32"}


def test_it_tells_a_vendor_which_kernel_is_wrong(toy):
    run = toy.spawn(
        *CATALOG,
        "--op-backend=paddle",
        "--op-place=toy",
        "--op-name=abs,relu,exp",
        "--op-report=r.json",
        "--op-report=s.csv",
    )
    assert run.code == 1
    assert run.rows["relu paddle toy"] == "FAILED float32; not implemented float64"
    assert run.outcomes["abs::test_check[paddle-toy-float32]"] == "passed"
    assert run.outcomes["abs::test_explore[paddle-toy-float32]"] == "passed"
    assert "not implemented on paddle toy: exp" in run.summary
    # The device has `abs`, and not `abs_grad`.
    assert run.outcomes["abs::test_check_grad[paddle-toy-float32]"] == "skipped"
    table = (toy.path / "s.csv").read_text().replace(",paddle,toy,Toy Mk 1,eager", "").splitlines()
    assert {
        "abs,float32,supported,supported,not implemented,0",
        "abs,float64,not implemented,not implemented,not implemented,",
        "exp,float32,not implemented,not implemented,not implemented,",
        "relu,float32,wrong,,,",
    } <= set(table)
    (coverage,) = toy.report()["coverage"]
    assert coverage["kernels"].keys() == {"abs", "add", "relu", "sign", "square", "square_grad"}


def test_a_fallback_of_torch_is_not_implemented_and_no_failure(project, torch_library, monkeypatch):
    monkeypatch.setenv("TOY_LIBRARY", str(torch_library))
    flags = ("--op-backend=torch", "--op-place=toy", "--op-dtype=float32", "--op-report=r.json")
    run = project.conftest("import torch_toy").spawn(*CATALOG, *flags, "--op-name=abs,sin")
    assert run.code == 0, run.text
    assert project.outcomes() == [
        "verified",
        "not implemented",
        "verified",
        *["not implemented"] * 3,
    ]
    assert "aten::sin ran on the CPU" in project.report()["cases"][3]["reason"]
    kernels = project.report()["coverage"][0]["kernels"]
    assert kernels == {
        "abs": {"any": "verified"},
        **{k: {"any": "never"} for k in ("add", "relu", "sign")},
    }


def test_what_a_vendors_backend_lacks_is_not_implemented_and_other_errors_fail(catalog, project):
    project.conftest(
        """
        def refusing(error):
            def kernel(x): raise error
            return kernel

        def pytest_opverify_spellings(backend):
            return {"sin": refusing(NotImplementedError("no sin")), "cos": refusing(OSError())}
        """,
        acme=True,
    )
    flags = ("--op-backend=acme", "--op-place=npu", "--op-dtype=float32", "-k", "not explore")
    catalog(*flags, "--op-name=sin,cos,tan", "--op-report=r.json")
    assert project.outcomes() == ["failed", "not implemented", "not implemented"]


CRASHING = """
import os

def pytest_opverify_spellings(backend):
    return {"sin": lambda x: os.abort()}
"""


def test_by_default_a_crash_costs_one_case_and_a_hang_has_a_limit(project):
    pytest.importorskip("xdist")
    project.without_frameworks(CRASHING)
    flags = (*NUMPY, "--op-name=sin,cos", "--op-dtype=float32", "-k", "not explore")
    run = project.spawn("-p", "xdist.plugin", *CATALOG, *flags, "--op-report=r.json")
    assert project.outcomes() == ["verified", "crashed"], run.text
    assert "created: 1/1 worker" in run.text

    project.conftest(
        """
        from pytest_opverify.plugin.options import read_run_options

        def pytest_report_header(config):
            return f"workers {config.option.numprocesses}, limit {read_run_options(config).timeout}"
        """
    )
    project.write("def test_own(): pass")
    for own, header in [
        ((*CATALOG, *flags, "-n0", "--op-timeout=0"), "workers 0, limit 0"),
        ((*CATALOG, *flags, "-s"), "workers None, limit 120"),
        ((*CATALOG, *flags, "-s", "-o", "op_timeout=7"), "workers None, limit 7"),
        ((), "workers None, limit 0"),
    ]:
        assert header in project.run("-p", "xdist.plugin", *own).text


PARTLY = """
import os

def negative(x):
    if x.kind != "cpu" and eval(os.environ["REFUSED"]):
        raise eval(os.environ["ERROR"])
    return Box(-x.data, x.kind)

Acme.operator = lambda self, name: negative if name == "negative" else None
Acme.operator_names = lambda self: ["negative"]
Acme.operator_dtypes = lambda self, op, place: ["float32"]
"""


@pytest.fixture
def refusing(catalog, project, monkeypatch):
    project.conftest(PARTLY, acme=True)

    def refusing(what, error, *flags):
        monkeypatch.setenv("REFUSED", what)
        monkeypatch.setenv("ERROR", error)
        return catalog("--op-backend=acme", "--op-place=npu", "--op-name=negative", *flags)

    return refusing


@pytest.mark.parametrize("what", ["x.data.ndim > 3", "x.data.size > 999"])
def test_a_kernel_that_is_partly_gone_is_a_regression(refusing, project, command, what):
    refusing("False", "", "--op-report=old.json")
    assert refusing(what, "NotImplementedError", "--op-report=r.json").code == 0
    code, lines = command("report", "r.json", "--since=old.json")
    assert code == 1 and "verified -> verified (edge cases in part)" in lines[-1]
    assert refusing(what, "ValueError").code == 1


@pytest.mark.parametrize("keys", ['family = "empty"', 'id = "test_explore"'])
def test_a_failure_that_is_skipped_is_no_coverage(refusing, project, keys):
    (project.path / "k.toml").write_text(f'[[skip]]\n{keys}\nreason = "crashes"')
    refusing("False", "", "--op-expect=k.toml", "--op-report=r.json")
    assert project.report()["coverage"][0]["kernels"] == {"negative": {"float32": "failing"}}


@pytest.mark.usefixtures("paddle")
def test_an_operator_of_eager_mode_alone_is_not_implemented_in_another(catalog, project):
    flags = ("--op-backend=paddle", "--op-place=cpu", "--op-dtype=float32", "--op-name=fill")
    catalog(*flags, "--op-mode=eager,static", "-k", "not explore", "--op-report=r.json")
    assert sorted(project.outcomes()) == ["not implemented", "verified"]
