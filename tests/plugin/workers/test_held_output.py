def test_a_crash_shows_the_native_output_that_a_backend_held_back(project):
    project.write(
        """
        import os, re
        from pytest_opverify.backends.host import tapped

        @op_case(places="cpu", dtypes="int8")
        def test_it(place):
            with tapped(1, re.compile("hidden")):
                os.write(1, b"bad " + b"descriptor")
                os._exit(3)
        """
    )
    run = project.spawn("-p", "xdist.plugin", "-n1")
    assert "native output" in run.text and "bad descriptor" in run.text
