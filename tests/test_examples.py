import ast
import re

import pytest

import speech_datamodule
from tests.support.jobs import CHECKOUT, run_python


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("enhancement", 5),
        ("masked_prediction", 5),
        ("speaker_verification", 1.4),
        ("separation", 2),
        ("diarization", 4),
        ("codec_synthesis", 1.5),
        ("self_training", 4),
    ],
)
@pytest.mark.long
@pytest.mark.timeout(450)
def test_an_example_uses_only_public_names_and_its_error_falls(name, times):
    path = CHECKOUT / "examples" / f"{name}.py"
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    ours = {(node.module, one.name) for node in imports for one in node.names if "speech_datamodule" in node.module}
    assert ours and ours <= {("speech_datamodule", public) for public in speech_datamodule.__all__}
    result = run_python(path, timeout=420)
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.search(r"went from (\S+) to (\S+)", result.stdout).groups())
    assert after < before / times
