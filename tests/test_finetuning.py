"""The commands of docs/pretrained-models.md, on real speech."""

import csv
import re
import shlex

import pytest
import soundfile
import torch
from torchmetrics.functional.text import word_error_rate
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from tests.support.corpora import write_tsv
from tests.support.jobs import CHECKOUT, run_python
from tests.support.loop_setups import needs_trainer

pytestmark = pytest.mark.long


def rows_in(reference, *names):
    for name in names:
        with (reference / f"prompts/{name}.tsv").open() as file:
            yield from csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)


@pytest.fixture
def rows(reference, tmp_path):
    """English to transcribe and French to translate, at 16 kHz so that both sides read the same samples."""
    english = {row["id"][3:]: row["tgt_text"] for row in rows_in(reference, "train_en", "dev_en", "test_en")}
    (root := tmp_path / "corpus").mkdir()
    found = []
    for language, task, split in (("en", "transcribe", "asr"), ("fr", "translate", "st")):
        own = []
        for row in [row for row in rows_in(reference, f"dev_{language}") if row["id"][3:] in english][:8]:
            samples, rate = soundfile.read(reference / "prompts" / row["audio"], dtype="float32")
            wide = torch.nn.functional.interpolate(torch.from_numpy(samples)[None, None], scale_factor=16000 / rate)
            soundfile.write(root / f"{row['id']}.wav", wide.flatten().numpy(), 16000)
            own.append({"audio": f"{row['id']}.wav", "text": english[row["id"][3:]], "source_language": language})
        own = [row | {"target_language": "en"} for row in own]
        write_tsv(root / f"{split}.tsv", own)
        found += [row | {"task": task} for row in own]
    write_tsv(root / "dev.tsv", found)
    return found


def run_from_the_manual(name, steps=3):
    """Gives the scores before and after training."""
    page = (CHECKOUT / "docs/pretrained-models.md").read_text().replace("\\\n", "")
    (line,) = re.findall(rf"^python examples/{name}\.py (data.*)", page, re.MULTILINE)
    # A few steps can improve only the rows that they train on.
    result = run_python(CHECKOUT / f"examples/{name}.py", *shlex.split(line), "data.on_leak=keep", f"--steps={steps}")
    assert result.returncode == 0, result.stderr
    return map(float, re.search(r"went from (\S+) to (\S+) in", result.stdout).groups())


def test_whisper_starts_at_the_word_error_rate_of_its_own_processor(rows, tmp_path):
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model, heard = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny"), []
    for row in rows:
        inputs = processor(soundfile.read(tmp_path / "corpus" / row["audio"])[0], sampling_rate=16000).input_features
        ids = model.generate(torch.as_tensor(inputs), language=row["source_language"], task=row["task"], max_length=100)
        heard += processor.batch_decode(ids, skip_special_tokens=True)
    plain = [re.sub(r"[^\w']", " ", text.lower()) for text in [*heard, *(row["text"] for row in rows)]]
    before, after = run_from_the_manual("finetune_whisper")
    assert before == pytest.approx(word_error_rate(plain[: len(rows)], plain[len(rows) :]).item(), abs=1e-4)
    assert 0 < after < before


@needs_trainer
@pytest.mark.timeout(600)
def test_seq2seq_trainer_starts_at_the_word_error_rate_under_lightning_and_lowers_it(rows):
    corpus = ["data.root=corpus", "data.train=asr", "data.val=asr"]
    result = run_python(CHECKOUT / "examples/whisper_seq2seq_trainer.py", *corpus, timeout=420)
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.search(r"went from (\S+) to (\S+) in", result.stdout).groups())
    source = "{path: asr, constants: {task: transcribe}}"
    lightning = run_python(
        CHECKOUT / "examples/finetune_whisper.py", corpus[0], f"data.train={source}", f"data.val={source}", "--steps=1"
    )
    assert f"went from {before:.4f} to" in lightning.stdout and after < before


@pytest.mark.parametrize(("name", "steps"), [("finetune_wav2vec2", 15), ("speech_llm", 3)])
def test_a_few_steps_improve_the_model(rows, name, steps):
    before, after = run_from_the_manual(name, steps)
    assert after < before


def test_the_python_of_the_manual_runs(rows):
    scope = {"torch": torch}
    for block in re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/pretrained-models.md").read_text(), re.DOTALL):
        exec(block, scope)
        assert next(iter(scope["data"].train_dataloader())).target_lengths.min() > 0
    batch, decode = scope["batch"], scope["data"].tokenizer.decode
    assert [decode(ids[mask]) for ids, mask in zip(batch.targets, scope["is_answer"], strict=True)] == batch.texts
