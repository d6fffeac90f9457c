import pytest

from pytest_opverify.core.backend import cpu_name

TESTS = """
@op_case(np.add, dtypes=["int8", "float16", "float32"])
def test_add(): pass

@op_case("twice", backends="acme", dtypes="float32")
def test_twice(place):
    assert place.native == f"acme/{place.kind}/{place.index}"
"""
ADD = "test_add[numpy-{}]".format
TWICE = "test_twice[acme-{}-float32]".format


@pytest.fixture
def project(project):
    return project.conftest(acme=True).write(TESTS)


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        (["--op-place=npu"], [TWICE("npu")]),
        (["--op-place=CUDA", "--op-backend=Acme"], [TWICE("gpu")]),
        (["--op-place=gpu:1", "--op-name=TWICE"], [TWICE("gpu:1")]),
        (["--op-place=cpu, gpu", "--op-name=twice"], [TWICE("cpu"), TWICE("gpu")]),
        (["--op-place=gpu", "--op-place=cpu", "--op-name=twice"], [TWICE("cpu"), TWICE("gpu")]),
        (["--op-place=cpu", "--op-dtype=half"], [ADD("cpu-float16")]),
        (["--op-place=cpu", "--op-dtype=integer,FP16"], [ADD("cpu-int8"), ADD("cpu-float16")]),
        (["--op-place=cpu", "--op-dtype=np.float32"], [ADD("cpu-float32"), TWICE("cpu")]),
        (["--op-place=npu", "--op-mode=dygraph"], [TWICE("npu")]),
        (["--op-place=npu", "--op-mode=all", "--op-dtype=all"], [TWICE("npu")]),
    ],
)
def test_flags_and_ini_keys_select_alike(project, flags, ids):
    run = project.run(*flags)
    assert (run.code, run.having("passed"), run.ids) == (0, ids, ids)

    keys = {}
    for flag in flags:
        name, value = flag[2:].replace("-", "_", 1).split("=")
        keys.setdefault(name, []).append(value)
    project.ini("".join(f"{name} = {' '.join(values)}\n" for name, values in keys.items()))
    assert project.run().ids == ids


@pytest.mark.parametrize("value", ['"gpu, npu"', '["gpu", "NPU"]'])
def test_ini_keys_in_pyproject(project, value):
    project.pytester.makepyprojecttoml(
        f'[tool.pytest.ini_options]\nop_place = {value}\nop_backend = "acme"'
    )
    assert project.run().ids == [TWICE("gpu"), TWICE("npu")]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML came with pytest 9")
@pytest.mark.parametrize("value", ['"gpu, npu"', '["gpu", "NPU"]'])
def test_ini_keys_in_native_toml(project, value):
    project.pytester.makepyprojecttoml(f'[tool.pytest]\nop_place = {value}\nop_backend = ["acme"]')
    run = project.run()
    if value.startswith("["):
        assert run.ids == [TWICE("gpu"), TWICE("npu")]
    else:
        run.assert_refused("op_place", "expects a list")


def test_an_ini_value_may_span_lines_and_carry_comments(project):
    project.ini("op_backend = acme ; ours\nop_place =\n  gpu  # the rack's card\n  npu")
    assert project.run().ids == [TWICE("gpu"), TWICE("npu")]


def test_a_flag_replaces_its_ini_key(project):
    assert project.ini("op_place = cpu").run("--op-place=npu").ids == [TWICE("npu")]


def test_collect_only_lists_exactly_that_places_cases(project):
    run = project.run("--op-place=XPU", "--collect-only", "-qq")
    listed = [line.partition("::")[2] for line in run.text.splitlines() if "::" in line]
    assert listed == [ADD("xpu-int8"), ADD("xpu-float16"), ADD("xpu-float32"), TWICE("xpu")]
    assert run.code == 0


def test_flags_leave_unmarked_tests_alone(project):
    project.write("def test_plain(): pass", name="test_plain")
    assert project.run("--op-place=npu").ids == [TWICE("npu"), "test_plain"]


@pytest.mark.parametrize(
    ("flag", "phrases"),
    [
        ("--op-place=qpu", ["--op-place: unknown place 'qpu'", "cpu, gpu, xpu, npu"]),
        ("--op-place=gpu:x", ["is not a place"]),
        ("--op-place=", ["no value is given"]),
        ("--op-dtype=float17", ["--op-dtype: unknown dtype 'float17'", "float16"]),
        ("--op-backend=acne", ["--op-backend: unknown backend", "jax, onnxruntime, acme"]),
        ("--op-mode=lazy", ["--op-mode: unknown mode", "eager, static"]),
        ("--op-name=ad", ["--op-name: unknown operator 'ad'", "add, twice"]),
        ("--op-seed=-1", ["the seed is a whole number"]),
        ("--op-seed=x", ["the seed is a whole number"]),
        ("--op-redirect=xpu", ["write FROM=TO"]),
        ("--op-redirect=xpu=xpu", ["redirected to itself"]),
        ("--op-redirect=xpu=cpu,xpu=gpu", ["goes to both"]),
        ("--op-redirect=xpo=cpu", ["--op-redirect: unknown place 'xpo'"]),
    ],
)
def test_bad_flags_are_usage_errors(project, flag, phrases):
    run = project.run(flag)
    run.assert_refused(*phrases)
    assert (run.code, run.ids) == (pytest.ExitCode.USAGE_ERROR, [])


def test_a_bad_flag_is_one_usage_error_under_xdist(project):
    run = project.spawn("-p", "xdist.plugin", "-n2", "--op-place=qpu")
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert run.text.count("unknown place 'qpu'") == 1
    assert "INTERNALERROR" not in run.text


def test_a_bad_ini_value_names_its_key(project):
    project.ini("op_place = qpu").run().assert_refused("op_place: unknown place 'qpu'")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--op-place=xpu"], "--op-place=xpu: no case ran there (dpnp is not installed; no"),
        (["--op-place=cpu,xpu"], "--op-place=xpu: no case ran"),
        (["--op-place=gpu:1,gpu:2"], "--op-place=gpu:2: no case ran"),
        (["--op-place=cpu,npu", "-k", "add"], "none of the selected tests has a case for it"),
        (["--op-backend=numpy,acme", "-k", "add"], "--op-backend=acme: no case ran"),
        (["--op-place=gpu", "--op-redirect=gpu=xpu"], "redirected to xpu, but no such card"),
    ],
)
def test_a_named_place_on_which_nothing_ran_fails_the_run(project, flags, reason):
    run = project.run(*flags)
    assert run.code == pytest.ExitCode.TESTS_FAILED
    assert reason in run.text
    assert project.run(*flags, "--op-allow-missing").code == 0


@pytest.mark.parametrize(
    "choice", ["dtype=float16", "mode=compiled", "name=epx", "backend=acme", "place=npu"]
)
@pytest.mark.parametrize("form", ["--op-{}", "-oop_{}"])
def test_a_choice_that_matches_no_case_fails_the_run(project, choice, form):
    project.write(
        """
        @op_case(np.exp, ref=np.exp, dtypes="float32", places="cpu")
        def test_exp(op, gen): op.check(gen(10))

        def test_plain(): pass
        """
    )
    run = project.run(form.format(choice))
    assert run.code in (1, 4) and choice.partition("=")[2] in run.text.partition("ERROR")[2]


def test_each_value_of_a_flag_must_match_and_one_of_an_ini_key(project):
    assert project.run("--op-dtype=float32,float8_e5m2", "--op-place=cpu").code == 1
    run = project.run("-oop_dtype=float32,float8_e5m2", "--op-place=cpu")
    assert run.code == 0 and any("float8_e5m2" in line for line in run.summary)


def test_a_place_whose_cases_all_skipped_has_not_run(project):
    project.write("@op_case\ndef test_a(): pytest.skip('later')")
    run = project.run("--op-place=cpu")
    assert run.code == 1
    assert "no case ran there (later)" in run.text


def test_a_place_from_the_ini_key_is_demanded_only_of_tests_that_have_it(project):
    project.ini("op_place = cpu xpu").write("def test_plain(): pass", name="test_plain")
    assert project.run().code == 1
    assert project.run("test_plain.py").code == 0


def test_redirected_cases_run_but_are_not_verified(project):
    project.write(
        """
        @op_case(np.negative, ref=lambda x: -x, dtypes="int8")
        def test_a(op, gen, place):
            assert place.kind == "cpu"
            op.check(gen(3))
        """
    )
    run = project.run("--op-place=xpu", "--op-redirect=XPU=cpu")
    assert (run.code, run.outcomes) == (0, {"test_a[numpy-xpu_on_cpu-int8]": "passed"})
    assert run.summary[1:] == [
        "negative numpy xpu on cpu redirected int8",
        "xpu: not verified (1 case redirected to cpu)",
        "cases: 0 verified, 1 redirected",
    ]


def test_op_list_says_why_a_place_is_absent(project):
    run = project.run("--op-list", "--op-backend=acme")
    assert run.code == 0
    assert [" ".join(line.split()) for line in run.text.splitlines()] == [
        "acme (modes: eager)",
        f"cpu available {' '.join(cpu_name().split())}",
        "gpu available acme/gpu/0",
        "xpu absent no such card",
        "npu available acme/npu/0",
    ]
