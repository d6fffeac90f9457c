"""Runs a command, and prints its seconds and peak bytes as the last line.

It is a small process of its own because Linux starts a child's peak at its parent's.
"""

import os
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2]
    seconds = time.perf_counter() - start
    print(f"\n{seconds} {usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024)}")
