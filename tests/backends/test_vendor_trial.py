"""A vendor's device is not judged by a tensor that its tests never asked for."""

INTEGERS_ONLY = """
to_tensor = Acme.to_tensor

def strict(self, array, place):
    assert array.dtype == "int8", "it has int8 alone"
    return to_tensor(self, array, place)

Acme.to_tensor = strict
"""


def test_a_device_that_refuses_a_tensor_fails_only_the_cases_that_send_one(project):
    project.conftest(INTEGERS_ONLY, acme=True).write(
        """
        @op_case("twice", ref=lambda x: 2 * x, backends="acme", places="npu", dtypes="int8, fp32")
        def test_it(op, gen): op.check(gen(3))
        """
    )
    assert project.run().outcomes == {
        "test_it[acme-npu-int8]": "passed",
        "test_it[acme-npu-float32]": "failed",
    }
