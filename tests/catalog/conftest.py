import pytest

pytest.importorskip("scipy")


@pytest.fixture
def catalog(project):
    """Runs the catalog in this process, from an empty project."""
    return lambda *flags: project.run("--pyargs", "pytest_opverify.catalog", *flags)
