import platform
import subprocess
import sys

import pytest

PROGRAM = """
import numpy, psutil, torch
from tutee.system.allocator import keeping_freed_memory

def kept():
    before = psutil.Process().memory_info().rss
    arrays = [numpy.ones(2**20) for _ in range(32)]
    del arrays
    return (psutil.Process().memory_info().rss - before) / 2**20

with keeping_freed_memory(torch.device("cpu")):
    print(kept())
print(kept())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is told anything")
def test_freed_memory_is_kept_only_until_the_command_ends():
    printed = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout
    during, after = map(float, printed.split())
    assert during > 200 and after < 100
