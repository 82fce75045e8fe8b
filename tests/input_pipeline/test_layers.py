import re

import pytest

from tests.commands import ROOT


@pytest.mark.parametrize(
    "folder, below",
    [
        ("io", set()),
        ("readers", {"io"}),
        ("tokenizer", {"io", "readers"}),
        ("dataset", {"io", "readers", "tokenizer"}),
        ("corpus", {"io", "readers"}),
    ],
)
def test_a_folder_imports_only_those_below_it(folder, below):
    source = "".join(file.read_text() for file in (ROOT / "input_pipeline" / folder).glob("*.py"))
    assert set(re.findall(r"(?:from|import) input_pipeline\.(\w+)", source)) - {folder} == below
