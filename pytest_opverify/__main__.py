"""`python -m pytest_opverify`."""

import sys

from pytest_opverify.legacy.migrate.command import main

if __name__ == "__main__":
    sys.exit(main())
