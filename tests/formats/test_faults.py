import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from torchdag import limits

TESTS = Path(__file__).parents[1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
@pytest.mark.parametrize("fault", ["limits", "saves"])
def test_in_a_process_of_its_own(fault, tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, TESTS / "helpers" / "faults.py", fault]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_docs_state_every_limit():
    table = (TESTS.parent / "docs/files.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    stated = [int(number.replace(",", "")) for number in re.findall(r"\| ([\d,]+) \|$", table, re.MULTILINE)]
    assert stated == [limit.most for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
