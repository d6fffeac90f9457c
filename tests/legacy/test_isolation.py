"""What a file sets on import holds for its own tests, and for no others."""

import pytest

STATIC = """
    paddle.enable_static()
    paddle.set_default_dtype("float64")
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    OpTest._get_places = lambda self: []
    import os
    os.environ["FLAGS_mine"] = "1"
    paddle.base.core._set_prim_all_enabled(True)

    class TestStatic(unittest.TestCase):
        def test_1_leaves_eager_mode_on(self):
            assert not paddle.in_dynamic_mode()
            paddle.static.data("never_fed", [1]) + 1
            assert os.environ["FLAGS_mine"] and paddle.base.core._is_fwd_prim_enabled()
            paddle.static.global_scope().var("left")
            paddle.static.Program().global_seed(7)
            with paddle.pir_utils.OldIrGuard():
                paddle.static.data("taken", [len(__name__), ord(__name__[-1])])
            paddle.disable_static()

        def test_2(self):
            assert paddle.in_dynamic_mode() and paddle.get_default_dtype() == "float64"
            assert OpTest()._get_places() == []
            paddle.enable_static()
"""
EAGER = """
    assert paddle.in_dynamic_mode()

    class TestEager(Square):
        def test_it(self):
            assert paddle.in_dynamic_mode() and paddle.get_default_dtype() == "float32"
            assert not paddle.get_flags("FLAGS_check_nan_inf")["FLAGS_check_nan_inf"]
            import os
            assert "FLAGS_mine" not in os.environ and not paddle.base.core._is_fwd_prim_enabled()
            assert paddle.static.global_scope().find_var("left") is None
            assert paddle.static.Program().random_seed == 0
            self.check_output()
            paddle.enable_static()
            assert paddle.static.Executor().run(fetch_list=[paddle.ones([1])]) == [1]

    def test_after(): assert paddle.in_dynamic_mode()
"""


@pytest.mark.parametrize("how", ["run", "spawn"])
def test_files_do_not_see_each_others_settings(old, how):
    old(STATIC, "test_a"), old(EAGER, "test_b"), old(STATIC, "test_c")
    assert "= 8 passed" in getattr(old(EAGER, "test_d"), how)().text


def test_classes_run_as_under_unittest_and_one_that_fails_leaves_nothing(old):
    run = old("""
        class TestC(unittest.TestCase):
            def test_it(self):
                assert not paddle.in_dynamic_mode()
                self.assertRaises(TypeError, np.dtype, "uint4")

        class TestB(unittest.TestCase):
            def test_it(self):
                paddle.disable_static()
                self.fail()

        class TestA(unittest.TestCase):
            def test_it(self): paddle.enable_static()
    """).run()
    assert (run.having("failed"), len(run.having("passed"))) == (["TestB::test_it"], 2)


def test_a_test_that_fails_leaves_no_process_behind(old):
    run = old("""
        import multiprocessing, time
        child = multiprocessing.Process(target=time.sleep, args=[20])

        class TestIt(unittest.TestCase):
            def test_1(self): child.start(); self.fail()
            def test_2(self): child.join(); assert child.exitcode < 0
    """).run()
    assert run.having("passed") == ["TestIt::test_2"]


def test_a_file_gets_the_mode_of_one_that_it_imports(old):
    borrows = "from test_b import helper\ndef test_it(): assert not paddle.in_dynamic_mode()"
    old(borrows, "test_a"), old(borrows, "test_c")
    run = old(
        """
        paddle.enable_static()
        def helper(): pass
        def test_it(): assert not paddle.in_dynamic_mode()
        """,
        "test_b",
    ).run()
    assert "= 3 passed" in run.text


def test_a_class_keeps_what_its_set_up_chose(old):
    old("""
        class TestIt(unittest.TestCase):
            @classmethod
            def setUpClass(cls): paddle.enable_static()
            def test_1(self): assert not paddle.in_dynamic_mode()
            def test_2(self): assert not paddle.in_dynamic_mode()

        def test_after(): assert paddle.in_dynamic_mode()
    """).run().assert_green(3)


def test_the_seed_of_a_file_holds_for_its_tests(old):
    source = "np.random.seed({0})\ndef test_it(): assert np.random.rand() == {1}"
    old(source.format(0, 0.5488135039273248), "test_a")
    assert "= 2 passed" in old(source.format(1, 0.417022004702574), "test_b").run().text


def test_marked_tests_in_a_static_file(old):
    old("""
        paddle.enable_static()
        pytestmark = op_case(backends="paddle", places="cpu", dtypes="float32")

        def test_function(): assert paddle.in_dynamic_mode()

        class TestIt(unittest.TestCase):
            def test_it(self): assert not paddle.in_dynamic_mode()

            @op_case(modes="eager")
            def test_chosen(self): assert paddle.in_dynamic_mode()
    """).run().assert_green(3)
