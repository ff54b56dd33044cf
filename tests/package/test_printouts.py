"""In the docs, a text block right after a Python block is what that prints.

After a change, write them again with `python tests/package/test_printouts.py`.
"""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from torchdag.kernels import load_extension

PAGES = [page for page in sorted(Path(__file__).parents[2].glob("docs/*.md")) if "```\n\n```text\n" in page.read_text()]
BLOCKS = re.compile(r"^(```python\n(.*?)^```\n)(\n```text\n.*?^```\n)?", re.S | re.M)


def with_printouts(text):
    names = {"__name__": __name__}

    def run(match):
        with redirect_stdout(io.StringIO()) as printed:
            exec(match[2], names)
        return f"{match[1]}\n```text\n{printed.getvalue()}```\n" if match[3] else match[1]

    return BLOCKS.sub(run, text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_printouts_are_current(page, tmp_path, monkeypatch):
    if not load_extension():
        pytest.skip("the printouts show the extension's kernels")
    monkeypatch.chdir(tmp_path)
    assert with_printouts(page.read_text()) == page.read_text()


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_printouts(page.read_text()))
