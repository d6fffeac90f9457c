import pytest

from pytest_opverify.backends.paddle import PaddleBackend

pytestmark = pytest.mark.usefixtures("paddle")


@pytest.mark.parametrize(
    ("arguments", "dtypes"),
    [
        ("'meshgrid'", "int32 int64 float32 float64 complex64 complex128"),
        ("paddle.meshgrid, dtypes='floating'", "float32 float64"),
        ("'where_index', dtypes='floating'", "float32 float64 bfloat16"),
        # Its bfloat16 kernel is registered under ONEDNN only.
        ("'relu'", "float32 float64"),
        ("'matmul', dtypes='integer'", "int32 int64"),
        ("'registry.matmul'", "float32 float64"),
        ("meshgrid", "float32 float64"),
        ("'mm', dtypes=paddle.float16", "float16"),
    ],
)
def test_dtypes_come_from_the_kernel_registry(project, arguments, dtypes):
    project.write(
        f"""
        import paddle
        def meshgrid(): pass

        @op_case({arguments}, backends="paddle", places="cpu")
        def test_a(): pass
        """
    )
    assert project.run().ids == [f"test_a[paddle-cpu-{dtype}]" for dtype in dtypes.split()]


def test_a_callable_belongs_to_its_framework(project):
    project.write(
        """
        import functools, paddle

        @op_case(paddle.nn.functional.relu)
        @op_case(functools.partial(paddle.scale, scale=2))
        @op_case(paddle._C_ops.abs)
        @op_case(paddle.nn.Tanh())
        def test_a(place): assert place.backend == "paddle"
        """
    )
    project.run("--op-place=cpu", "--op-dtype=float32").assert_green(4)


def test_a_named_dtype_without_a_kernel_fails(project):
    project.write(
        """
        @op_case("meshgrid", backends="paddle", places="cpu", dtypes="int8", modes="all")
        def test_a(op, gen): op.check(gen(2), gen(2))
        """
    )
    assert list(project.run().outcomes.values()) == ["failed", "failed"]


def test_reporting_a_static_failure_does_not_crash_the_run(project):
    project.write(
        """
        import gc

        def kernel(x): raise RuntimeError

        @pytest.fixture
        def tensor(place, gen):
            return place.tensor(gen(2))

        @pytest.fixture
        def bad_teardown(tensor):
            yield
            raise RuntimeError

        @op_case(kernel, backends="paddle", places="cpu", modes="static")
        def test_a(op, tensor, bad_teardown):
            try:
                op(tensor)
            finally:
                gc.collect()
        """
    )
    assert "2 failed, 2 errors" in project.spawn("--showlocals").text


def test_an_unknown_operator_gets_near_matches_from_the_registry(project):
    run = project.write("@op_case('where_indx')\ndef test_a(): pass").run()
    run.assert_refused("Did you mean 'where_index'", "Looked in: numpy, paddle")


def test_a_mode_is_left_out_on_a_backend_that_lacks_it(project):
    project.write("@op_case('add', modes='static', dtypes='int32')\ndef test_a(): pass")
    assert project.run("--op-place=cpu").ids == ["test_a[paddle-cpu-int32-static]"]


@pytest.mark.parametrize("start", ["disable_static", "enable_static"])
def test_no_case_leaks_a_setting(project, start):
    project.write(
        f"""
        import paddle
        paddle.{start}()

        def settings():
            flags = paddle.base.core.globals()
            return (
                paddle.in_dynamic_mode(),
                paddle.device.get_device(),
                paddle.get_default_dtype(),
                paddle.is_grad_enabled(),
                paddle.static.Program,
                len(paddle.static.default_main_program().global_block().ops),
                {{name: flags[name] for name in flags.keys()}},
            )

        BEFORE = settings()

        @pytest.fixture(autouse=True)
        def unchanged():
            yield
            assert settings() == BEFORE

        @op_case("where_index", ref=np.argwhere, backends="paddle", dtypes="bool", modes="all")
        @pytest.mark.parametrize("mischief", ["none", "mode", "old_ir", "settings", "raise"])
        def test_a(op, gen, place, mischief):
            place.tensor(gen(2))
            op.check(gen(3))
            if mischief == "mode":
                (paddle.enable_static if paddle.in_dynamic_mode() else paddle.disable_static)()
            if mischief == "old_ir":
                paddle.pir_utils.OldIrGuard().__enter__()
            if mischief in ("settings", "raise"):
                paddle.set_flags({{"FLAGS_check_nan_inf": True}})
                paddle.set_default_dtype("float64")
                paddle.set_grad_enabled(False)
            assert mischief != "raise"
        """
    )
    run = project.spawn("--op-place=cpu", "-Werror::UserWarning:pytest_opverify")
    assert list(run.outcomes.values()) == 2 * (4 * ["passed"] + ["failed"]), run.text
    assert "error" not in run.text.splitlines()[-1]


def test_paddle_loads_when_warnings_are_errors(project):
    project.write("@op_case('abs', ref=abs, backends='paddle', modes='all')\ndef test_a(op, gen): "
                  "op.check(gen(2))")  # fmt: skip
    project.spawn("-Werror", "--op-place=cpu", "--op-dtype=float32").assert_green(2)


def test_every_registry_operator_has_slots(paddle):
    backend = PaddleBackend()
    backend.load()
    names = paddle.base.framework.OpProtoHolder.instance().op_proto_map
    assert len(names) > 500
    assert all(backend.slot_operator(name).name == name for name in names)


def test_kernel_keys_of_other_places():
    from pytest_opverify.backends.paddle.registry import kernel_dtypes

    keys = [
        "(CPU, Undefined(AnyLayout), pstring)",
        "(GPU, Undefined(AnyLayout), float64)",
        "(GPUDNN, NCHW, float16)",
        "(XPU, Undefined(AnyLayout), bfloat16)",
        "(ONEDNN, ONEDNN, int8)",
    ]
    found = [kernel_dtypes(keys, kind) for kind in ("cpu", "gpu", "xpu")]
    assert found == [[], ["float16", "float64"], ["bfloat16"]]
