"""From a checkpoint and text alone to a synthesis model's tokens."""

import shutil

import pyarrow as pa
import pytest

from speech_datamodule import DataError, PredictionWriter, TextToSpeechDataModule
from tests.support.corpora import only_batch, varied, write_split, write_tsv
from tests.support.jobs import Recorder, fit, trainer
from tests.support.resuming import SaveAt
from tests.tasks.test_text_to_speech import records, tts

# The ids are <pad> 0, <unk> 1, the space 2, the comma 3, and then a, b and c.
TEXTS = ["ab, c", "ca", "b"]


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(3), texts=TEXTS)
    return tmp_path / "corpus"


def checkpoint_of(data, tmp_path):
    fit(data, max_steps=1, callbacks=[saver := SaveAt(tmp_path)])
    return next(iter(saver.saved))


def tokens_of(batch):
    rows = zip(batch.texts, batch.tokens.tolist(), batch.token_lengths, strict=True)
    return {text: row[:length] for text, row, length in rows}


@pytest.mark.parametrize(("blank", "expected"), [("auto", [6, 4]), ("phone", [0, 6, 0, 4, 0])])
def test_a_checkpoint_encodes_as_training_did(root, tmp_path, caplog, blank, expected):
    data = tts(root, train="train", blank=blank)
    trained, path = tokens_of(only_batch(data.train_dataloader())), checkpoint_of(data, tmp_path)
    shutil.rmtree(root)
    restored = TextToSpeechDataModule.from_checkpoint(path)
    assert {text: restored.encode(text) for text in TEXTS} == trained and trained["ca"] == expected
    assert "<unk>" not in caplog.text and 1 in restored.encode("az") and "<unk>: 'z'" in caplog.text


@pytest.mark.parametrize("metadata", ["metadata.jsonl", "expected/blank", "expected/no_blank"])
def test_phones_get_the_blanks_of_paddlespeechs_metadata(reference, tmp_path, metadata):
    root = reference / "tts"
    path = checkpoint_of(tts(root, train=metadata, phones="phone_id_map.txt"), tmp_path)
    theirs = records(root / f"expected/{'no_blank' if 'no_' in metadata else 'blank'}/metadata.jsonl")
    phones = {record["utt_id"]: " ".join(record["phones"]) for record in records(root / "metadata.jsonl")}
    restored = TextToSpeechDataModule.from_checkpoint(path)
    assert [restored.encode(phones[record["utt_id"]]) for record in theirs] == [record["text"] for record in theirs]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("say.txt", "\ufeffb, a\r\n\r\ncab\r\n"),
        ("say.tsv", "text\nb, a\ncab\n"),
        ("say.csv", 'id,text\nsay-1,"b, a"\nsay-2,cab\n'),
        ("say.CSV", "id; text\nsay-1; b, a\nsay-2; cab\n"),
        ("say.jsonl", '{"text": "b, a"}\n{"text": "cab"}\n'),
    ],
)
def test_prediction_from_a_file_of_text(root, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    path = checkpoint_of(tts(root, train="train"), tmp_path)
    shutil.rmtree(root)
    data = TextToSpeechDataModule.from_checkpoint(path, predict=tmp_path / name, loader={"num_workers": 1})
    trainer().predict(model := Recorder(), data)
    (batch,) = model.batches("predict")
    assert tokens_of(batch) == {"b, a": [5, 3, 2, 4], "cab": [6, 4, 5]}
    assert batch.ids == ["say-1", "say-2"] and batch.features is None


def test_a_table_names_speakers_and_the_writer_keeps_its_order(root, tmp_path):
    class Speaker(Recorder):
        def predict_step(self, batch, batch_index):
            return batch.speaker_ids

    table = pa.table({"id": ["x", "y"], "text": ["a", "abc"], "speaker": ["s2", "s1"]})
    trainer(callbacks=[PredictionWriter("out.tsv")]).predict(Speaker(), tts(root, train="train", predict=table))
    rows = [line.split("\t") for line in (tmp_path / "out.tsv").read_text().splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [("x", "2"), ("y", "1")]


def test_new_text_goes_through_the_function_that_training_used_and_keeps_to_the_cap(root):
    (root / "say.txt").write_text("ab\nbc\ncab\n")
    data = tts(root, train="train", predict="say.txt", tokens=lambda text: text[::-1], batching={"max_tokens": 5})
    batches = list(map(tokens_of, data.predict_dataloader()))
    assert sorted(batches, key=len) == [{"cab": [5, 4, 6]}, {"ab": [5, 4], "bc": [6, 5]}]
    with pytest.raises(DataError, match="no text to speak"):
        data.encode("")


def test_rows_with_audio_are_still_predicted_with_it(root):
    assert only_batch(tts(root, train="train", predict="train.tsv").predict_dataloader()).features.shape[0] == 3


def test_a_symbol_that_only_evaluation_has_is_unknown(root, caplog):
    write_split(root, "dev", [0.3], texts=["aéé"])
    assert tokens_of(only_batch(tts(root, train="train", val="dev").val_dataloader())) == {"aéé": [4, 1, 1]}
    assert "dev.tsv has 2 symbol(s) that the model was not trained on, which become <unk>: 'é'" in caplog.text


def test_text_in_other_symbols_than_training_had_is_refused(root):
    (root / "say.txt").write_text("ABABa\n")
    data = tts(root, train="train", predict="say.txt")
    for speak in (lambda: data.encode("ABABa"), lambda: list(data.predict_dataloader())):
        with pytest.raises(DataError, match=r"has 4 symbol\(s\) .* out of 5: 'A', 'B'"):
            speak()


def test_text_that_cannot_be_spoken_names_its_row(root):
    write_tsv(root / "say.tsv", [{"id": "one", "text": "a", "speaker": "nobody"}])
    with pytest.raises(DataError, match=r"say.tsv.*one.*nobody"):
        only_batch(tts(root, train="train", predict="say").predict_dataloader())
    with pytest.raises(DataError, match="from_checkpoint"):
        only_batch(tts(root, train=None, predict="say").predict_dataloader())
