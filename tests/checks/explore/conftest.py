import re
import textwrap

import numpy as np
import pytest


class Failure:
    def __init__(self, message, op):
        self.text, self._op = message, op
        self.families = message.splitlines()[0].rpartition("failed: ")[2].split(", ")
        found = re.findall(r"^\S.*\n((?:    .*\n)+)", message, re.M)
        self.snippets = [textwrap.dedent(code) for code in found]

    def reproduces(self, **names):
        assert self.snippets
        for code in self.snippets:
            with pytest.raises((AssertionError, RuntimeError, IndexError, ValueError)):
                exec(code, {"op": self._op, "np": np, **names})
        return self


@pytest.fixture
def failing():
    """Calls a method of `op` that must fail, and reads its message."""

    def failing(method, *args, **attrs):
        with pytest.raises(AssertionError) as error:
            method(*args, **attrs)
        return Failure(str(error.value), method.__self__)

    return failing
