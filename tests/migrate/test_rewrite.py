"""What the migration makes of a file's text."""

import ast
import textwrap

import pytest

from pytest_opverify.migrate.rewrite import migrate

HELPERS = "XPUOpTestWrapper, create_test_class, get_xpu_op_support_types"
IMPORTS = f"from get_test_cover_info import {HELPERS}\nfrom op_test_xpu import XPUOpTest\n"
NEW_IMPORTS = "from op_test_xpu import XPUOpTest\nfrom pytest_opverify import op_case\n"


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


def new_file(*parts):
    return file(*parts, imports=NEW_IMPORTS)


def run(text):
    result = migrate(text, {})
    again = migrate(result.text, {})
    assert (again.text, again.converted, again.left) == (result.text, 0, result.left)
    return result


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

        from get_test_cover_info import (
            # the base
            big_shapes,
        )
        from op_test_xpu import XPUOpTest
        from pytest_opverify import op_case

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
    assert (result.text, result.converted, result.notes) == (textwrap.dedent(after), 1, ())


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
    assert run(text).text == new_file("OP = 'relu'", marked())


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
    ("before", "after"),
    [
        (f"import big, {HELPERS}  # why", "import big  # why"),
        (f"import ({HELPERS},  # why\n    big)", "import (big)\n# why"),
        ("import *", "import *"),
    ],
)
def test_imports_that_are_still_used_stay(before, after):
    text = file(wrapper(), loop(), "big()").replace(f"import {HELPERS}", before)
    expected = f"from get_test_cover_info {after}\n" + new_file(marked(), "big()")
    assert run(text).text == expected


@pytest.mark.parametrize(
    ("earlier", "name", "added"),
    [
        ("from pytest_opverify import op_case", "op_case", ""),
        ("from pytest_opverify import op_case as case", "case", ""),
        ("op_case = 1", "opverify_case", "from pytest_opverify import op_case as opverify_case\n"),
    ],
)
def test_the_name_of_the_marker(earlier, name, added):
    imports = "from op_test_xpu import XPUOpTest\n" + added
    expected = file(earlier, marked().replace("op_case", name), imports=imports)
    assert run(file(earlier, wrapper(), loop())).text == expected


def test_an_import_of_the_marker_that_comes_too_late():
    late = "from pytest_opverify import op_case"
    assert run(file(wrapper(), loop(), late)).text == new_file(marked(), late)


def test_several_wrappers_rebind_the_variable_and_one_stays():
    stays = [wrapper("Old", "tanh"), loop("Old", "tanh", ", test_device_version=[2]")]
    last = wrapper("Last", "exp", "class TestC(XPUOpTest): ...")
    result = run(file(wrapper(), loop(), *stays, last, loop("Last", "exp")))
    imports = IMPORTS + "from pytest_opverify import op_case"
    assert result.text == file(
        marked(), *stays, marked("TestC(XPUOpTest): ...", "exp"), imports=imports
    )
    assert (result.converted, result.left) == (2, 1)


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
    kept = "from get_test_cover_info import get_xpu_op_support_types\n"
    assert result.text == kept + new_file(marked(body), variable, *later)


def test_a_local_of_the_same_name_is_no_use():
    body = "TestA(XPUOpTest):\n    def f(self, types):\n        return [t for t in types]"
    assert run(file(wrapper(body=f"class {body}"), loop())).text == new_file(marked(body))


def test_references_to_inner_classes_are_rewritten():
    body = "TestA(XPUOpTest):\n    def f(self):\n        super(Wrap.TestA, self).f(Wrap.TestA.n)"
    other = wrapper("Other", "exp", "class TestB(Wrap.TestA): ...")
    text = file(wrapper(body=f"class {body}"), loop(), other, loop("Other", "exp"))
    expected = new_file(marked(body.replace("Wrap.", "")), marked("TestB(TestA): ...", "exp"))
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
    ("some XPU versions", [wrapper(), loop(more=", ignore_device_version=[V1]") + "  # !"]),
    ("some XPU versions", [wrapper(), loop(more=", True, [], [V2]") + "  # !"]),
    ("other arguments", [wrapper(), loop(more=", **options") + "  # !"]),
    ("other arguments", [wrapper(), loop().replace("globals()", "{}") + "  # !"]),
    ("not the loop's variable", [wrapper(), loop().replace(", t)", ", t.lower())  # !")]),
    ("dynamic_create_class", with_member("use_dynamic_create_class = True  # !")),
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
    ("may be changed", between("types.remove('int8')  # !")),
    ("may be changed", between("trim(types)  # !")),
    ("may be changed", between("del types[0]  # !")),
    ("filtered or computed", between("types = [t for t in types if t != 'int8']  # !")),
    ("filtered or computed", ["types = ['int8']\ntypes += ['bool']", *over("types")]),
    ("filtered or computed", ["types = ['int8']\nif x:\n    types = ['bool']", *over("types")]),
    ("filtered or computed", over("get_xpu_op_support_types('relu')[:1]")),
    ("filtered or computed", over("get_xpu_op_support_types('relu', 1)")),
    ("filtered or computed", over("[]")),
    ("not given by its name", over("['float']")),
    ("not given by its name", over("['int8', *more]")),
    ("under a condition", [wrapper(), "if x:\n" + textwrap.indent(loop(), "    ") + "  # !"]),
    ("loop does more", [wrapper(), over("['int8']")[1] + "\n    print(t)"]),
    ("loop does more", [wrapper(), over("['int8']")[1] + "\nelse:\n    done()"]),
    ("loop does more", [wrapper(), over("['int8']")[1].replace("!", "!\n  if t != 'a':")]),
    ("outside the loop", with_member("class TestB(TestA):\n    def f(self): return t  # !")),
    ("outside the loop", after("print(t)")),
    ("registered again", after("create_test_class(globals(), Wrap, 'int8')")),
    ("registered again", after(loop(op="exp"))),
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
    assert (result.text, result.converted, result.left) == (text, 0, 1)
    assert note.text.startswith("Wrap is left as it is: ")
    assert reason in note.text
    assert text.split("\n")[note.line - 1].endswith("# !")


def test_a_wrapper_that_inherits_from_one_keeps_both():
    text = file(wrapper(), loop(), wrapper("Child", "exp", base="Wrap"), loop("Child", "exp"))
    result = run(text)
    assert (result.text, result.left) == (text, 2)


def test_a_wrapper_that_stays_keeps_those_whose_classes_it_derives_from():
    middle = [wrapper("Middle", "exp", "class TestB(Wrap.TestA): ..."), loop("Middle", "exp")]
    last = ["@odd\n" + wrapper("Last", "exp", "class TestC(Middle.TestB): ..."), loop("Last")]
    text = file(wrapper(), loop(), *middle, *last)
    result = run(text)
    assert (result.text, result.left) == (text, 3)


def test_named_dtypes_do_not_leak_into_a_subclass():
    first = [wrapper(), "create_test_class(globals(), Wrap, 'int8')"]
    other = [wrapper("Other", "exp", "class TestB(Wrap.TestA): ..."), loop("Other", "exp")]
    result = run(file(*first, *other))
    assert result.text.endswith(file(*first, marked("TestB(Wrap.TestA): ...", "exp"), imports=""))


def test_a_function_of_the_same_name_is_not_paddles():
    text = "import get_test_cover_info\ndef create_test_class(*a): ...\ncreate_test_class(1, 2)\n"
    result = run(text)
    assert (result.text, result.notes) == (text, ())
