from importlib.metadata import Distribution

import pytest

from tools import licences


@pytest.mark.parametrize(
    ("metadata", "is_allowed"),
    [
        ("License-Expression: MIT", True),
        ("License-Expression: GPL-3.0-only OR (MIT AND ISC)", True),
        ("License: mit", True),
        ("License: See the file\nClassifier: License :: OSI Approved :: MIT License", True),
        ("License-Expression: GPL-3.0-only", False),
        ("License-Expression: MIT AND GPL-3.0-only", False),
        ("License-Expression: MIT WITH Some-exception", False),
        ("License-Expression: MIT OR (", False),
        ("License: AGPL-3.0-only\nClassifier: License :: OSI Approved :: MIT License", False),
        ("Classifier: License :: OSI Approved :: MIT License\nClassifier: License :: Other", False),
        ("Summary: It says nothing.", False),
    ],
)
def test_which_licences_pass(tmp_path, metadata, is_allowed):
    (tmp_path / "METADATA").write_text(f"Name: demo\nVersion: 1\n{metadata}\n")
    refused = licences.refusals([Distribution.at(tmp_path)], {"MIT", "ISC"})
    assert [line.partition(":")[0] for line in refused] == ([] if is_allowed else ["demo 1"])
