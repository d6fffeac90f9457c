"""Fallback, precision, several devices and their names, on a vendor's backend."""

import re

import pytest

XDIST = ("-p", "xdist.plugin")

STRAYS = """
def to_numpy(self, tensor, place):
    if tensor.kind != place.kind:
        place.report_fallback(f"a result lies on {tensor.kind}")
    return tensor.data.copy()

Acme.to_numpy = to_numpy
Acme.operator = lambda self, name: {
    "stray": lambda x: Box(x.data * 2, "cpu"),
    "host": lambda x: x.data * 2,
    "twice": lambda x: Box(x.data * 2, x.kind),
}.get(name)
"""
DOUBLING = """
pytestmark = op_case(ref=lambda x: 2 * x, backends="acme", places="gpu", dtypes="int8")

@op_case("stray")
@op_case("host")
@op_case("twice")
def test_default(op, gen): op.check(gen(3))
"""


@pytest.fixture
def strays(project):
    return project.conftest(STRAYS, acme=True).write(DOUBLING)


def test_a_fallback_fails_and_names_the_operator_and_the_way_out(strays):
    run = strays.run()
    assert run.having("passed") == ["test_default[acme-gpu-int8-twice]"]
    assert "stray on acme gpu, int8 fell back: a result lies on cpu. To accept" in run.text
    assert "host on acme gpu, int8 fell back: a result is a NumPy array on the host" in run.text
    assert "allow_fallback=True" in run.text and "op_allow_fallback" in run.text


def test_the_ini_key_allows_it_and_the_result_says_so(strays):
    strays.ini("op_allow_fallback = true")
    for run in (strays.run("--op-place=gpu"), strays.spawn(*XDIST, "-n1")):
        assert run.code == 0
        assert run.rows == {
            "host acme gpu": "fell back int8",
            "stray acme gpu": "fell back int8",
            "twice acme gpu": "verified int8",
        }
        assert "fell back: 1 case (a result lies on cpu)" in run.summary
        assert run.summary[-1] == "cases: 1 verified, 2 fell back"


@pytest.mark.parametrize("ini", ["true", "false"])
def test_a_case_overrides_the_ini_key_and_is_still_compared(strays, ini):
    strays.ini(f"op_allow_fallback = {ini}").write(
        """
        pytestmark = op_case("stray", ref=lambda x: 2 * x, backends="acme", places="gpu",
                             dtypes="int8")

        @op_case(allow_fallback=True)
        @op_case(allow_fallback=False)
        def test_a(op, gen): op.check(gen(3))

        @op_case(allow_fallback=True, ref=lambda x: x)
        def test_wrong(op, gen): op.check(gen(3))
        """
    )
    assert strays.run().outcomes == {
        "test_a[acme-gpu-int8]": "passed",
        "test_a[acme-gpu-int8-marker2]": "failed",
        "test_wrong[acme-gpu-int8]": "failed",
    }


def test_a_fallback_that_the_test_swallows_is_not_verified(strays):
    strays.write(
        """
        @op_case("stray", backends="acme", places="gpu", dtypes="int8")
        def test_a(op, gen):
            with pytest.raises(AssertionError):
                op(gen(3))
            assert_close(1, 1)
        """
    )
    assert strays.run().rows == {"stray acme gpu": "fell back int8"}


def test_a_bad_value_of_the_ini_key_is_refused(strays):
    strays.ini("op_allow_fallback = maybe").run().assert_refused("op_allow_fallback: write true")


def test_a_backend_learns_whether_the_case_asks_for_tf32(project):
    project.conftest(acme=True).write(
        """
        pytestmark = op_case(backends="acme", places="gpu", dtypes="int8")

        @op_case(allow_tf32=True)
        def test_on(place): assert place.allow_tf32 is True

        def test_off(place): assert place.allow_tf32 is False
        """
    )
    project.run().assert_green(2)


CARDS = """
Acme.device_count = lambda self, kind: 1 if kind == "cpu" else 2
Acme.device_name = lambda self, place: f"Card\\n {'AB'[place.index]}"
Acme.load = lambda self: "1.2"
"""
WHERE = """
import os

@op_case(backends="acme", places="gpu", dtypes="int8")
@pytest.mark.parametrize("n", range(4))
def test_a(place, gen, n):
    x = gen(3)
    assert_close(place.tensor(x), x)
    with open("seen", "a") as log:
        print(os.environ.get("PYTEST_XDIST_WORKER"), place.native, file=log)
"""


@pytest.fixture
def cards(project):
    return project.conftest(CARDS, acme=True).write(WHERE)


def seen(project):
    return set((project.pytester.path / "seen").read_text().splitlines())


def test_the_header_and_the_summary_name_the_device(cards):
    run = cards.run("--op-place=gpu:1")
    assert run.header == run.devices == ["gpu:1 is Card B (acme 1.2)"]
    assert run.text.index("opverify: ") < run.text.index("test_a[acme-gpu:1-int8-0]")
    quiet = cards.run("--no-header")
    assert (quiet.header, quiet.devices) == ([], ["gpu is Card A (acme 1.2)"])


def test_workers_take_the_devices_in_turn(cards):
    run = cards.spawn(*XDIST, "-n3", "--dist=each")
    assert seen(cards) == {"gw0 acme/gpu/0", "gw1 acme/gpu/1", "gw2 acme/gpu/0"}
    assert run.rows == {f"a acme gpu Card {card}": "verified int8" for card in "AB"}
    assert run.devices == ["gpu is Card A (acme 1.2)", "gpu:1 is Card B (acme 1.2)"]
    assert sorted(run.header) == run.devices


def test_a_named_device_is_used_by_every_worker(cards):
    cards.spawn(*XDIST, "-n2", "--dist=each", "--op-place=gpu:0")
    assert seen(cards) == {"gw0 acme/gpu/0", "gw1 acme/gpu/0"}


@pytest.mark.parametrize("flags", [[], ["--op-place=gpu"], ["--op-redirect=gpu=npu"]])
def test_the_rerun_command_goes_to_the_device_that_failed(cards, flags):
    cards.write(WHERE + "    assert (place.index, n) != (1, 2)")
    run = cards.spawn(*XDIST, "-n2", "--dist=each", *flags)
    again = cards.shell(re.search(r"^pytest .*", run.text, re.M)[0])
    assert list(again.outcomes.values()) == ["failed"], again.text


def test_an_index_out_of_range_is_one_line_and_the_other_backends_run(cards):
    cards.write(
        """
        @op_case(backends="acme, numpy", dtypes="int8")
        @pytest.mark.parametrize("n", range(3))
        def test_a(n): pass
        """
    )
    run = cards.run("--op-place=cpu:1")
    run.assert_green(3)
    reason = "numpy: NumPy finds 1 cpu device, so there is no cpu:1"
    assert f"cpu:1: 3 cases not run ({reason})" in run.summary


def test_op_list_shows_each_device(cards):
    lines = [" ".join(line.split()) for line in cards.run("--op-list").text.splitlines()]
    assert {"acme 1.2 (modes: eager)", "gpu:0 available Card A", "gpu:1 available Card B"} <= {
        *lines
    }


@pytest.mark.usefixtures("paddle", "torch", "jax", "onnxruntime")
def test_op_list_gives_every_version_and_a_reason_for_each_absent_place(project):
    text = project.run("--op-list").text
    blocks = dict(re.findall(r"^(\w+) \d+\.\d+\S* \(modes: .*\n((?:  .*\n?)+)", text, re.M))
    assert list(blocks) == ["numpy", "paddle", "torch", "jax", "onnxruntime"]
    for name, block in blocks.items():
        kinds = re.findall(r"^  (\w+)\S* +(?:available|absent) +\S", block, re.M)
        assert {"cpu", "gpu", "xpu", {"torch": "mps", "jax": "tpu"}.get(name, "cpu")} <= {*kinds}


@pytest.mark.usefixtures("torch", "jax")
def test_a_known_kind_that_is_absent_skips_with_its_reason(project):
    project.write("@op_case('add', backends='torch, jax', dtypes='int8')\ndef test_a(): pass")
    run = project.run("--op-place=tpu,npu")
    assert run.outcomes == {"test_a[torch-npu-int8]": "skipped", "test_a[jax-tpu-int8]": "skipped"}
    assert run.code == 1
    assert "no plugin has registered the device npu with torch" in run.text
    assert "test_a[torch-npu_on_cpu-int8]" in project.run("--op-redirect=npu=cpu").having("passed")


@pytest.mark.parametrize("backend", ["paddle", "torch", "jax", "onnxruntime"])
def test_a_choice_of_backend_imports_no_other_framework(real_project, request, backend):
    request.getfixturevalue(backend)
    name = "Tanh" if backend == "onnxruntime" else "tanh"
    other = "torch" if backend == "paddle" else "paddle"
    real_project.write(
        f"""
        import sys

        @op_case({name!r}, ref=np.tanh, dtypes="float32")
        def test_named(op, gen): op.check(gen(3))

        @op_case("abs", backends={other!r}, places="vendor_card")
        def test_on_another_frameworks_device(op): pass

        def test_imports():
            frameworks = ("paddle", "torch", "jax", "onnxruntime", "cupy", "dpnp")
            assert [name for name in frameworks if name in sys.modules] == [{backend!r}]
        """
    )
    run = real_project.spawn(f"--op-backend={backend}")
    assert run.code == 0 and len(run.having("passed")) > 1, run.text


def test_a_vendors_tensor_that_is_an_ndarray_is_still_read_by_its_backend(project):
    project.conftest(
        """
        class Unified(np.ndarray): pass

        Acme.is_tensor = lambda self, value: isinstance(value, Unified)
        Acme.to_tensor = lambda self, array, place: array.copy().view(Unified)
        Acme.to_numpy = lambda self, tensor, place: place.report_fallback("it was read")
        """,
        acme=True,
    )
    run = project.write(WHERE).run()
    assert set(run.outcomes.values()) == {"failed"} and "fell back: it was read" in run.text
