import ast
import random
import re
import string

import pytest
import soundfile

import speech_datamodule
from tests.corpora import noise, write_tsv
from tests.jobs import CHECKOUT, run_python
from tests.pairs import write_jsonl, write_pairs


@pytest.mark.parametrize(
    ("name", "times"), [("enhancement", 5), ("masked_prediction", 5), ("speaker_verification", 1.4)]
)
def test_an_example_uses_only_public_names_and_its_error_falls(name, times):
    path = CHECKOUT / "examples" / f"{name}.py"
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    ours = {(node.module, one.name) for node in imports for one in node.names if "speech_datamodule" in node.module}
    assert ours and ours <= {("speech_datamodule", public) for public in speech_datamodule.__all__}
    result = run_python(path)
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.search(r"went from (\S+) to (\S+)", result.stdout).groups())
    assert after < before / times


@pytest.mark.parametrize("page", ["tasks", "audio"])
def test_the_code_in_the_manual_runs(tmp_path, page):
    rows = write_pairs(tmp_path / "corpus", "pairs", [70_000, 20_000, 9000])
    write_jsonl(tmp_path / "corpus/pairs.jsonl", [row | {"room": row["topic"]} for row in rows])
    blocks = re.findall(r"```python\n(.*?)```", (CHECKOUT / f"docs/{page}.md").read_text(), re.DOTALL)
    ending = "print(len(list(data.train_dataloader())))\nglobals().get('test_my_task', int)()"
    (tmp_path / "page.py").write_text("\n".join(["import numpy as np, torch", *blocks, ending]))
    result = run_python("page.py")
    assert result.returncode == 0 and int(result.stdout) > 0, result.stderr


def test_the_code_on_choosing_rows_runs(tmp_path):
    for name in ("cv/clips/a.mp3", "musan/noise/a.wav", *(f"voxceleb/dev/wav/id1000{n}/v/1.wav" for n in (1, 2))):
        (path := tmp_path / "corpus" / name).parent.mkdir(parents=True)
        soundfile.write(path, noise(8000), 16000)
    rows, chance = [], random.Random(0)
    words = ["".join(chance.choices(string.ascii_letters, k=6)) for _ in range(1500)]
    for number in range(30):
        (tmp_path / f"corpus/cv/clips/{number}.mp3").symlink_to("a.mp3")
        text = " ".join(chance.sample(words, 400))
        rows.append({"client_id": number // 2, "path": f"{number}.mp3", "sentence": text, "up_votes": number % 4})
    write_tsv(tmp_path / "corpus/cv/train.tsv", rows)
    scope, counts = {}, []
    for block in re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/sources.md").read_text(), re.DOTALL):
        exec(block, scope)
        counts.append(len(texts := [text for batch in scope["data"].train_dataloader() for text in batch.texts]))
    assert 0 < counts[0] < 15 and sorted(texts) == sorted(row["sentence"].lower() for row in rows)
    assert scope["speakers"].labels == {"id10001": 0, "id10002": 1}
