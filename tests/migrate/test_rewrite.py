"""What the migration makes of a file's text."""

import ast
import textwrap

import pytest

from pytest_opverify.migrate.rewrite import migrate

HELPERS = "XPUOpTestWrapper, create_test_class, get_xpu_op_support_types"
IMPORTS = f"from get_test_cover_info import {HELPERS}\nfrom op_test_xpu import XPUOpTest\n"
OPTEST = "from pytest_opverify.optest import"
NEW_IMPORTS = f"from pytest_opverify import op_case\n{OPTEST} XPUOpTest\n"
SUPPORTED = "get_xpu_op_support_types"


def wrapper(name="Wrap", op="relu", body="class TestA(XPUOpTest): ...", base="XPUOpTestWrapper"):
    head = f"class {name}({base}):\n    def __init__(self):\n        self.op_name = '{op}'\n\n"
    return head + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")


def loop(name="Wrap", op="relu", more=""):
    return (
        f"types = get_xpu_op_support_types('{op}')\n"
        f"for t in types:\n    create_test_class(globals(), {name}, t{more})"
    )


def marked(header="TestA(XPUOpTest): ...", op="relu", more=""):
    return f"@op_case('{op}', backends='paddle', places='xpu'{more})\nclass {header}"


def file(*parts, imports=IMPORTS):
    return "\n\n\n".join([imports.rstrip("\n"), *parts]) + "\n"


def new_file(*parts, names=()):
    return file(*parts, imports=NEW_IMPORTS.replace("XPUOpTest", ", ".join(["XPUOpTest", *names])))


def run(text):
    result = migrate(text, {})
    again = migrate(result.text, {})
    assert (again.text, again.converted, again.left) == (result.text, 0, result.left)
    return result


def body(text):
    """What follows the imports."""
    return text.partition("\n\n\n")[2]


def notes(result):
    return [note.text for note in result.notes]


def test_the_usual_form_with_comments_everywhere():
    before = '''\
        # Licence.

        import unittest

        from get_test_cover_info import (
            XPUOpTestWrapper,  # the base
            big_shapes,
            create_test_class,
            get_xpu_op_support_types,
        )
        from op_test_xpu import XPUOpTest

        import paddle


        # Above.
        class WrapTwice(XPUOpTestWrapper):  # header
            """Doubles.

            Or tries to.
            """

            def __init__(self):
                # In the constructor.
                self.op_name = 'not_this'  # name
                self.use_dynamic_create_class = False
                # Its end.

            # The first.
            class TestTwice(XPUOpTest):
                def setUp(self):
                    self.place = paddle.XPUPlace(0)  # stays
                    self.shape = [
                        2,
                    ]
        # At the margin.

            # The second.
            @big_shapes()
            class TestTwiceBig(TestTwice):
                size = 1 + \\
                    2
                # Its last word.
            # The wrapper's last word.


        # Before the loop.
        support_types = get_xpu_op_support_types('twice')  # all
        for stype in support_types:  # each
            # Inside.
            create_test_class(globals(), WrapTwice, stype)
            # Last.

        if __name__ == '__main__':
            unittest.main()
        '''
    after = """\
        # Licence.

        import unittest

        from pytest_opverify import op_case
        # the base
        from get_test_cover_info import big_shapes
        from pytest_opverify.optest import XPUOpTest

        import paddle


        # Above.
        # header
        # Doubles.
        #
        # Or tries to.
        # In the constructor.
        # name
        # Its end.
        # The first.
        @op_case('twice', backends='paddle', places='xpu')
        class TestTwice(XPUOpTest):
            def setUp(self):
                self.place = paddle.XPUPlace(0)  # stays
                self.shape = [
                    2,
                ]
        # At the margin.


        # The second.
        @op_case('twice', backends='paddle', places='xpu')
        @big_shapes()
        class TestTwiceBig(TestTwice):
            size = 1 + \\
                2
            # Its last word.
        # The wrapper's last word.


        # Before the loop.
        # all
        # each
        # Inside.
        # Last.

        if __name__ == '__main__':
            unittest.main()
        """
    result = run(textwrap.dedent(before))
    assert (result.text, result.converted) == (textwrap.dedent(after), 1)
    (note,) = result.notes
    assert (note.line, note.text.split(",")[0]) == (
        5,
        "it still imports get_test_cover_info.big_shapes",
    )


@pytest.mark.parametrize(
    "registration",
    [
        loop(),
        loop(more=", False"),
        loop(more=", test_grad=False, ignore_device_version=[]"),
        loop() + "\n" + loop(),
        "for t in get_xpu_op_support_types('relu'): create_test_class(globals(), Wrap, t)",
        "for t in get_xpu_op_support_types(op_name='relu', dev_id=0):\n"
        "    create_test_class(\n"
        "        test_type=t, test_class=Wrap, func_globals=globals()\n"
        "    )",
        loop().replace("types =", "types: list ="),
    ],
)
def test_forms_of_the_loop(registration):
    assert run(file(wrapper(), registration)).text == new_file(marked())


@pytest.mark.parametrize(
    "registration",
    [
        "for t in ['float32', 'int8']:\n    create_test_class(globals(), Wrap, t)",
        "types = ('float32', 'int8')\nfor t in types:\n    create_test_class(globals(), Wrap, t)",
        "create_test_class(globals(), Wrap, 'float32')\n"
        "create_test_class(globals(), Wrap, 'int8')\n"
        "create_test_class(globals(), Wrap, 'float32')",
    ],
)
def test_named_dtypes(registration):
    expected = new_file(marked(more=", dtypes=['float32', 'int8']"))
    assert run(file(wrapper(), registration)).text == expected


@pytest.mark.parametrize(
    "header",
    [
        "class Wrap(XPUOpTestWrapper):\n    op_name = 'relu'",
        "class Wrap:\n    def __init__(self): self.op_name = 'relu'",
        "class Wrap(XPUOpTestWrapper):\n    def __init__(self):\n"
        "        super(Wrap, self).__init__()\n        self.op_name = 'relu'",
    ],
)
def test_forms_of_the_wrapper(header):
    text = file(header + "\n    class TestA(XPUOpTest): ...", loop())
    assert run(text).text == new_file(marked())


def test_a_constructor_between_the_classes():
    text = (
        "class Wrap(XPUOpTestWrapper):\n    class TestA(XPUOpTest): ...\n\n"
        "    def __init__(self):\n        self.op_name = 'relu'\n\n    class TestB(TestA): ..."
    )
    assert run(file(text, loop())).text == new_file(marked(), marked("TestB(TestA): ..."))


def test_an_operator_named_by_a_constant():
    text = file("OP = 'relu'", wrapper(), loop().replace("'relu'", "OP"))
    assert run(text).text == new_file(marked())


@pytest.mark.parametrize(
    "style", [("'", '"'), ("    ", "\t"), ("    ", "  "), ("\n", "\r\n"), ("\n", "\r")], ids=repr
)
def test_the_style_of_the_file_is_followed(style):
    body = "TestA(XPUOpTest):\n    def f(self):\n        pass"
    text = file(wrapper(body=f"class {body}"), loop())
    assert run(text.replace(*style)).text == new_file(marked(body)).replace(*style)


def test_no_final_newline():
    text = file(wrapper(), loop(), "done = 1")
    assert run(text.rstrip()).text == new_file(marked(), "done = 1").rstrip()
    assert run(file(wrapper(), loop()).rstrip()).text == new_file(marked())


def test_form_feeds():
    text = file("TestA = 1\n\f", wrapper(), loop()).replace("    class TestA", "\f    class TestA")
    moved = marked("TestA_relu(XPUOpTest): ...").replace("class", "\fclass")
    assert run(text).text == new_file("TestA = 1\n\f", moved)


def test_strings_keep_their_value():
    body = '''
        class TestA(XPUOpTest):
            """One.

            # Two.
            """
            plain = 'a\\
            b'
            formatted = f"""
                {1}
            {2} c"""
    '''

    def strings(text):
        (node,) = (n for n in ast.walk(ast.parse(text)) if getattr(n, "name", "") == "TestA")
        return [ast.dump(statement) for statement in node.body]

    text = file(wrapper(body=body), loop())
    result = run(text)
    assert (result.converted, strings(result.text)) == (1, strings(text))


@pytest.mark.parametrize(
    ("imports", "prefix"),
    [
        (f"from xpu.get_test_cover_info import {HELPERS}", ""),
        (f"from tests.get_test_cover_info import ({HELPERS})", ""),
        (f"from .get_test_cover_info import \\\n    {HELPERS}", ""),
        ("import get_test_cover_info", "get_test_cover_info."),
        ("import xpu.get_test_cover_info", "xpu.get_test_cover_info."),
        ("import xpu.get_test_cover_info as info", "info."),
        ("from xpu import get_test_cover_info as info", "info."),
        (
            "from get_test_cover_info import "
            + ", ".join(f"{name} as my_{name}" for name in HELPERS.split(", ")),
            "my_",
        ),
    ],
)
def test_forms_of_the_import(imports, prefix):
    text = file(wrapper(), loop(), imports="IMPORTS\nfrom op_test_xpu import XPUOpTest")
    for name in HELPERS.split(", "):
        text = text.replace(name, prefix + name)
    assert run(text.replace("IMPORTS", imports)).text == new_file(marked())


@pytest.mark.parametrize(
    ("earlier", "name", "added"),
    [
        ("from pytest_opverify import op_case", "op_case", ""),
        ("op_case = 1", "opverify_case", "from pytest_opverify import op_case as opverify_case\n"),
    ],
)
def test_the_name_of_the_marker(earlier, name, added):
    expected = file(
        earlier, marked().replace("op_case", name), imports=f"{added}{OPTEST} XPUOpTest"
    )
    assert run(file(earlier, wrapper(), loop())).text == expected


def test_an_import_of_the_marker_that_comes_too_late():
    late = "from pytest_opverify import op_case"
    assert run(file(wrapper(), loop(), late)).text == new_file(marked(), late)


def test_several_wrappers_rebind_the_variable_and_one_stays():
    stays = ["@odd\n" + wrapper("Old", "tanh"), loop("Old", "tanh")]
    last = wrapper("Last", "exp", "class TestC(XPUOpTest): ...")
    result = run(file(wrapper(), loop(), *stays, last, loop("Last", "exp")))
    assert body(result.text) == body(file(marked(), *stays, marked("TestC(XPUOpTest): ...", "exp")))
    assert (result.converted, result.left) == (2, 1)
    assert "    create_test_class,\n" in result.text and "get_test_cover_info" not in result.text


def test_a_wrapper_that_was_left_is_converted_once_it_is_mended():
    left = run(file("@odd\n" + wrapper(), loop())).text
    assert run(left.replace("@odd\n", "")).text == new_file(marked())


def test_one_loop_for_several_wrappers():
    other = wrapper("Other", "tanh", "class TestB(XPUOpTest): ...")
    both = loop() + "\n    create_test_class(globals(), Other, t)"
    expected = new_file(marked(), marked("TestB(XPUOpTest): ..."))
    assert run(file(wrapper(), other, both)).text == expected
    result = run(file(wrapper(), "@odd\n" + other, both))
    assert result.text.endswith(file(marked(), "@odd\n" + other, loop("Other"), imports=""))


def test_a_wrapper_name_that_is_defined_twice():
    second = wrapper(op="exp", body="class TestB(XPUOpTest): ...")
    expected = new_file(marked(), marked("TestB(XPUOpTest): ...", "exp"))
    assert run(file(wrapper(), loop(), second, loop(op="exp"))).text == expected


@pytest.mark.parametrize(
    ("body", "later"),
    [
        ("TestA(XPUOpTest): ...", ["print(types)"]),
        ("TestA(XPUOpTest): ...", ["types += ['int8']"]),
        ("TestA(XPUOpTest):\n    def f(self):\n        check(types)", []),
    ],
)
def test_a_variable_that_is_used_again_stays(body, later):
    variable = "types = get_xpu_op_support_types('relu')"
    result = run(file(wrapper(body=f"class {body}"), loop(), *later))
    assert result.text == new_file(marked(body), variable, *later, names=[SUPPORTED])


def test_a_local_of_the_same_name_is_no_use():
    body = "TestA(XPUOpTest):\n    def f(self, types):\n        return [t for t in types]"
    assert run(file(wrapper(body=f"class {body}"), loop())).text == new_file(marked(body))


def test_references_to_inner_classes_are_rewritten():
    body = "TestA(XPUOpTest):\n    def f(self):\n        super(Wrap.TestA, self).f(Wrap.TestA.n)"
    other = wrapper("Other", "exp", "class TestB(Wrap.TestA): ...")
    text = file(wrapper(body=f"class {body}"), loop(), other, loop("Other", "exp"))
    expected = new_file(
        marked(body.replace("Wrap.", "")),
        f"exp_dtypes = {SUPPORTED}('exp')",
        marked("TestB(TestA): ...", "exp", ", dtypes=exp_dtypes"),
        names=[SUPPORTED],
    )
    assert run(text).text == expected


def test_a_rewritten_reference_is_not_captured_by_a_local():
    text = file(wrapper(), loop(), "def f(TestA):\n    return Wrap.TestA.n")
    expected = new_file(
        marked("TestA_relu(XPUOpTest): ..."), "def f(TestA):\n    return TestA_relu.n"
    )
    assert run(text).text == expected


def test_two_wrappers_with_classes_of_one_name():
    body = "class TestA(XPUOpTest): ...\n\nclass TestB(TestA): ..."
    other = wrapper("Other", "exp", body)
    result = run(file(wrapper(body=body), loop(), other, loop("Other", "exp")))
    assert result.text == new_file(
        marked(),
        marked("TestB(TestA): ..."),
        marked("TestA_exp(XPUOpTest): ...", "exp"),
        marked("TestB_exp(TestA_exp): ...", "exp"),
    )
    assert (
        notes(result)[0] == "TestA becomes TestA_exp, since its name is taken outside the wrapper."
    )


def test_a_class_with_the_name_of_its_base_at_module_level():
    outer = "class TestA(XPUOpTest): ...\nTestA_relu = 1"
    body = "class TestA(TestA): ...\n\nclass TestB(TestA):\n    base = TestA"
    assert run(file(outer, wrapper(body=body), loop())).text == new_file(
        outer, marked("TestA_relu_2(TestA): ..."), marked("TestB(TestA_relu_2):\n    base = TestA")
    )


def test_a_class_that_would_hide_a_builtin():
    text = file(wrapper(body="class Warning(XPUOpTest): ..."), loop(), "print(Warning)")
    assert run(text).text == new_file(marked("Warning_relu(XPUOpTest): ..."), "print(Warning)")


def test_a_class_may_take_the_name_of_its_wrapper():
    assert run(file(wrapper("TestA"), loop("TestA"))).text == new_file(marked())


def test_a_class_that_a_later_one_hides_stays_hidden():
    body = "class TestA(XPUOpTest): ...\n\nclass TestA(TestA): ..."
    expected = new_file(marked(), marked("TestA(TestA): ..."))
    assert run(file(wrapper(body=body), loop())).text == expected


def test_mixins_get_no_marker_and_are_not_collected():
    body = """
        class Shapes(object): ...

        class TestBoth(Shapes):
            def test_it(self): ...

        class TestA(TestBoth, XPUOpTest): ...
    """
    result = run(file(wrapper(body=body), loop(), "class Plain(Wrap.Shapes): ..."))
    assert result.text == new_file(
        "class Shapes(object): ...",
        "class _TestBoth(Shapes):\n    def test_it(self): ...",
        marked("TestA(_TestBoth, XPUOpTest): ..."),
        "class Plain(Shapes): ...",
    )
    assert "TestBoth becomes _TestBoth" in notes(result)[0]


def with_member(member):
    return [wrapper(body=f"class TestA(XPUOpTest): ...\n{member}"), loop()]


def between(statement):
    return [wrapper(), loop().replace("\n", f"\n{statement}\n", 1)]


def over(dtypes):
    return [wrapper(), f"for t in {dtypes}:  # !\n    create_test_class(globals(), Wrap, t)"]


def after(statement):
    return [wrapper(), loop(), statement + "  # !"]


# The line that the note must name ends in "# !".
LEFT = [
    ("other arguments", [wrapper(), loop(more=", **options") + "  # !"]),
    ("other arguments", [wrapper(), loop().replace("globals()", "{}") + "  # !"]),
    ("not the loop's variable", [wrapper(), loop().replace(", t)", ", t.lower())  # !")]),
    ("needs the wrapper", with_member("def dynamic_create_class(self):\n    return self.f()  # !")),
    ("must be False", with_member("use_dynamic_create_class = True  # !")),
    ("holds more", with_member("def helper(self): ...  # !")),
    ("holds more", with_member("TestB = TestA  # !")),
    ("holds more", with_member("if big:  # !\n    class TestB(TestA): ...")),
    ("holds more", with_member("op_name = 'a'  # !\n@tag(op_name)\nclass TestB(TestA): ...")),
    ("is no test case", with_member("class TestB:  # !\n    def test_it(self): ...")),
    ("has a decorator", ["@skip  # !\n" + wrapper(), loop()]),
    ("inherits from Base", [wrapper(base="Base").replace(":", ":  # !", 1), loop()]),
    ("never passes it", [wrapper().replace(":", ":  # !", 1)]),
    ("never passes it", [loop(), wrapper().replace(":", ":  # !", 1)]),
    ("holds no classes", ["class Wrap(XPUOpTestWrapper): ...  # !", loop()]),
    ("not defined at module", ["if x:\n  class Wrap(XPUOpTestWrapper): ...  # !", loop()]),
    ("defined in another file", ["from other import Wrap", loop() + "  # !"]),
    ("may be changed", between("types.remove(worst)  # !")),
    ("may be changed", between("if old: types.remove('int8')  # !")),
    ("may be changed", between("trim(types)  # !")),
    ("may be changed", between("del types[0]  # !")),
    ("Move this above", [wrapper(), "def mine(): ...  # !", over("mine()")[1]]),
    (
        "Move this above",
        [wrapper(), "types = []  # !\nif x:\n    types = ['bool']", over("types")[1]],
    ),
    ("outside any function", [wrapper(), "def f():\n" + textwrap.indent(loop(), "    ") + "  # !"]),
    ("second loop", [wrapper(), "for op in ops:\n" + textwrap.indent(loop(), "    ") + "  # !"]),
    ("jumps here", [wrapper(), loop() + "\n    break  # !"]),
    ("jumps here", [wrapper(), loop().replace(":", ":\n    if a:\n        f(); continue  # !")]),
    ("not the loop's variable", [wrapper(), loop().replace(":", ":\n    t = 'int8'") + "  # !"]),
    ("outside the loop", with_member("class TestB(TestA):\n    def f(self): return t  # !")),
    ("outside the loop", after("print(t)")),
    ("used here", after("print(Wrap().op_name)")),
    ("may mean something else", [wrapper(), "if x:\n    Wrap = Other", loop() + "  # !"]),
    ("would be gone", after("TestA_float32.atol = 1")),
    ("would be gone", after("del TestA_float16")),
    ("would be gone", after("globals().pop('TestA_int8')")),
    ("would be gone", after("__all__ = ['Wrap']")),
    ("in globals()", after("print(globals()[name])")),
    ("what `*` imports", after("from other import *")),
    ("inherit its marker", after("class TestPlain(Wrap.TestA): ...")),
    ("inherit its marker", after("derive(Wrap.TestA)")),
]


@pytest.mark.parametrize(("reason", "parts"), LEFT, ids=[reason for reason, _ in LEFT])
def test_what_is_left_as_it_is(reason, parts):
    text = file(*parts)
    result = run(text)
    (note,) = result.notes
    assert (body(result.text), result.converted, result.left) == (body(text), 0, 1)
    assert note.text.startswith("Wrap is left as it is: ")
    assert reason in note.text
    assert text.split("\n")[note.line - 1].endswith("# !")


def test_a_wrapper_that_inherits_from_one_keeps_both():
    text = file(wrapper(), loop(), wrapper("Child", "exp", base="Wrap"), loop("Child", "exp"))
    result = run(text)
    assert (body(result.text), result.left) == (body(text), 2)


def test_a_wrapper_that_stays_keeps_those_whose_classes_it_derives_from():
    middle = [wrapper("Middle", "exp", "class TestB(Wrap.TestA): ..."), loop("Middle", "exp")]
    last = ["@odd\n" + wrapper("Last", "exp", "class TestC(Middle.TestB): ..."), loop("Last")]
    text = file(wrapper(), loop(), *middle, *last)
    result = run(text)
    assert (body(result.text), result.left) == (body(text), 3)


def test_a_function_of_the_same_name_is_not_paddles():
    text = "def create_test_class(*a): ...\ncreate_test_class(1, 2)\n"
    result = run(text)
    assert (result.text, result.notes) == (text, ())


def test_a_filter_becomes_a_list_and_takes_its_comment_along():
    skipping = loop().replace(":", ":\n    # No kernel yet.\n    if t == 'int8':\n        continue")
    assert run(file("# The tests.\n" + wrapper(), skipping)).text == new_file(
        f"# No kernel yet.\nrelu_dtypes = [t for t in {SUPPORTED}('relu') if t != 'int8']",
        "# The tests.\n" + marked(more=", dtypes=relu_dtypes"),
        names=[SUPPORTED],
    )


def test_a_long_filter_is_wrapped_and_keeps_the_files_quotes():
    text = file(wrapper(), loop().replace(":", ":\n  if t in ('int32', 'int64'):")).replace(
        "'", '"'
    )
    lines = ["t", f'for t in {SUPPORTED}("relu")', 'if t in ("int32", "int64")']
    assert "relu_dtypes = [\n    " + "\n    ".join(lines) + "\n]\n" in run(text).text


def test_a_version_filter_becomes_a_skip_that_subclasses_inherit():
    classes = wrapper(body="class TestA(XPUOpTest): ...\n\nclass TestB(TestA): ...")
    skip = "@unittest.skipIf(xpu_version() in [V1], 'not for this XPU version')\nclass"
    expected = new_file(
        marked().replace("class", skip), marked("TestB(TestA): ..."), names=["xpu_version"]
    )
    text = file(classes, loop(more=", ignore_device_version=[V1]"))
    assert run(text).text == "import unittest\n" + expected


def test_what_else_a_loop_or_condition_does_stays():
    call = "create_test_class(globals(), Wrap, t)"
    code = f"for t in ['int8']:\n    if t:\n        {call}\n    else:\n        print(t)"
    assert run(file(wrapper(), code)).text.endswith(code.replace(call, "pass") + "\n")


TABLE = """
    use_dynamic_create_class = True

    def dynamic_create_class(self):
        base = self.TestA
        return base, [[f'{self.op_name}_{n}', {'n': n}] for n in (1, 2)]

    class TestA(XPUOpTest): ...
"""


def test_dynamic_create_class_becomes_a_function():
    function = "def relu_classes():\n    base = TestA\n    return base, [['relu' + n, {}]]"
    table = TABLE.replace(
        "f'{self.op_name}_{n}', {'n': n}] for n in (1, 2)", "self.op_name + n, {}]"
    )
    call = "add_subclasses(globals(), *relu_classes())"
    expected = new_file(function, marked(), call, names=["add_subclasses"])
    assert run(file(wrapper(body=table), loop())).text == expected


def test_a_table_is_built_where_its_loop_was():
    text = run(file(wrapper(body=TABLE), "late = 1", loop()).rstrip()).text
    assert "[f'{\"relu\"}_{n}'" in text
    assert text.endswith("late = 1\n\n\nadd_subclasses(globals(), *relu_classes())\n")


def test_a_table_that_is_switched_off_makes_no_classes():
    result = run(file(wrapper(body=TABLE.replace("True", "False")), loop()))
    assert "def relu_classes():" in result.text and "add_subclasses" not in result.text


def test_a_class_that_is_no_xpu_op_test_is_told_its_dtypes():
    assert run(file(wrapper(body="class TestA(TestCase): ..."), loop())).text.endswith(
        f"relu_dtypes = {SUPPORTED}('relu')\n\n\n"
        + marked("TestA(TestCase): ...\n", more=", dtypes=relu_dtypes")
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from op_test_xpu import XPUOpTest as Base  # why", f"{OPTEST} XPUOpTest as Base  # why"),
        (
            "from ..op_test import OpTest\nimport a\nfrom op import Operator",
            f"{OPTEST} OpTest, Operator\nimport a",
        ),
        (
            "from tests.op_test import (OpTest,  # why\n    mine)",
            f"# why\nfrom tests.op_test import mine\n{OPTEST} OpTest",
        ),
        (
            "import os, xpu.op_test_xpu\nxpu.op_test_xpu.XPUOpTest",
            f"import os\n{OPTEST} XPUOpTest\nXPUOpTest",
        ),
        (
            "from legacy_test import op_test as t\nf('é', t.OpTest, t.mine)",
            f"from legacy_test import op_test as t\n{OPTEST} OpTest\nf('é', OpTest, t.mine)",
        ),
        (
            "import op_test\nclass OpTest(op_test.OpTest): ...",
            f"{OPTEST} OpTest as opverify_OpTest\nclass OpTest(opverify_OpTest): ...",
        ),
        ("from op_test import *\nprint(OpTest)", f"{OPTEST} OpTest\nprint(OpTest)"),
        (
            "from op_test import *\nnp.f(OpTest)",
            f"from op_test import *\n{OPTEST} OpTest\nnp.f(OpTest)",
        ),
        ("def f():\n\tfrom op_test import OpTest", f"def f():\n\t{OPTEST} OpTest"),
        ("if a: f(); from op_test import OpTest", f"if a: f(); {OPTEST} OpTest"),
        (
            "from op import Operator\nif a:\n  from get_test_cover_info import create_test_class",
            f"{OPTEST} Operator\nif a:\n  pass",
        ),
        (
            "from op import Operator\nOpTest = 1\nfrom op_test import OpTest",
            f"{OPTEST} Operator\nOpTest = 1\n{OPTEST} OpTest",
        ),
        ("import get_test_cover_info", f"{OPTEST} xpu_version  # noqa: F401 (starts the harness)"),
        ("from my_op_test import OpTest\nfrom mine.op import Operator", None),
        ("from eager_op_test import OpTest", None),
        (f"{OPTEST} (\n    XPUOpTest,\n    OpTest,\n)", None),
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_forms_of_an_import_without_a_wrapper(before, after, end):
    expected = f"{after or before}\n".replace("\n", end)
    assert run(f"{before}\n".replace("\n", end)).text == expected
