"""What pytest takes for a test, and unittest does not."""


def test_a_mixin_is_no_test_and_one_that_nothing_uses_is_a_skip(old):
    run = old("""
        class TestMixin:
            def test_it(self): self.check_output()

        class TestReal(TestMixin, Square): pass
        class TestForgotten(TestMixin): pass

        class TestNeedsAName:
            def test_it(self): assert self.name

        class TestNamed(TestNeedsAName, unittest.TestCase): name = "relu"

        class TestPlain:
            def test_it(self): unittest.TestCase().assertEqual(1, 1)

        class TestAlsoUnittest(TestPlain, unittest.TestCase): pass
    """).run("-rs")
    assert run.outcomes == {
        "TestReal::test_it": "passed",
        "TestForgotten::test_it": "skipped",
        "TestNamed::test_it": "passed",
        "TestPlain::test_it": "passed",
        "TestAlsoUnittest::test_it": "passed",
    }
    assert "it derives from no OpTest or TestCase" in run.text


def test_a_function_that_the_file_calls_is_no_test(old):
    run = old("""
        def test_class(place, name):
            globals()[name] = type(name, (Square,), {"test_it": lambda self: self.check_output()})

        test_class(None, "Made")

        def test_with_a_fixture(tmp_path): pass
        def test_calls(tmp_path): test_with_a_fixture(tmp_path)
        def test_misspelt(tmp_pth): pass
    """).run()
    assert run.outcomes == {
        "Made::test_it": "passed",
        "test_with_a_fixture": "passed",
        "test_calls": "passed",
        "test_misspelt": "error",
    }
