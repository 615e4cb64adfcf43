"""Lists separated by bars, columns that are named by position, and quotations that could join rows."""

import re
import shlex

import pytest
import torch

from speech_datamodule import DataError, Manifest, Source, TextToSpeechDataModule, compose_datamodule, read_manifest
from tests.support.remote_data import put, wav

TEXTS = ["The cat sat down.", '"A dog ran off', "We went home, early.", 'It rained."', '"It is a pity."']


@pytest.fixture
def read(tmp_path):
    (tmp_path / "wavs").mkdir()

    def read(lines, *fields, name="metadata.csv", **options):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        table = read_manifest(Source(name, manifest=options), root=tmp_path, cache_dir=tmp_path / "cache")
        return [table[field].to_pylist() for field in fields]

    return read


def rows(form, texts=TEXTS):
    return [form.format(k=k, text=text) for k, text in enumerate(texts)]


@pytest.mark.parametrize("form", ["a{k}|{text}", "a{k}|{text}|", "a{k}|{text}|{text}", "wavs/a{k}.wav|{k}|{text}"])
def test_a_published_list_is_read_the_same_whatever_rows_it_has(read, form):
    assert read(rows(form), "id", "text") == [[f"a{k}" for k in range(5)], TEXTS]
    for line, text in zip(rows(form), TEXTS, strict=True):
        assert read([line], "text") == [[text]]


def test_vits_has_speakers_even_if_each_has_one_row(read):
    lines = ["DUMMY2/p1/p1_1.wav|88|Yes.", "DUMMY2/p2/p2_1.wav|0|ɪt wʌz mˈædʒɪk."]
    assert read(lines, "speaker", "text", name="val.txt.cleaned") == [["88", "0"], ["Yes.", "ɪt wʌz mˈædʒɪk."]]


def test_ljspeechs_normalised_text_is_used(read):
    pairs = [
        ("of about 1455,", "of about fourteen fifty-five,"),
        ("Dr. Lee paid £20", "Doctor Lee paid twenty pounds"),
        ("It's over.", "its over"),
        ("No. 2.", "Number two."),
        ("1984", "nineteen eighty-four"),
    ]
    lines = [f"a{k}|{raw}|{spoken}" for k, (raw, spoken) in enumerate(pairs)]
    assert read(lines, "raw_text", "text") == [list(side) for side in zip(*pairs, strict=True)]
    for line, (_, spoken) in zip(lines[:3], pairs, strict=False):
        assert read([line], "text") == [[spoken]]


@pytest.mark.parametrize(
    ("form", "names"),
    [
        ("a{k}|{text}|1.5{k}", "audio,text,duration"),
        ("a{k}|{text}|name{k}", "audio,text,speaker"),
        ("a{k}|anna|{text}", "audio,speaker,text"),
        ("a{k}|{text}|le chien dort", "audio,text,_"),
        ("a{k}|{text}|1 20 2", "audio,text,_"),
        ("a{k}.wav|{text}|0", "audio,text,speaker"),
        ("wavs/a{k}.wav|anna|EN|{text}", "audio,speaker,language,text"),
        ("a{k}.wav|{text}|lj|other|1.5", "audio,text,speaker,_,duration"),
        ("{text}\twavs/a{k}.wav", "text,audio"),
    ],
)
def test_any_other_list_is_refused_with_an_override_that_reads_it(read, form, names):
    for count in (1, 5):
        with pytest.raises(DataError, match="no header") as caught:
            read(rows(form)[:count], name="list.txt" if ".wav" in form else "metadata.csv")
        assert rows(form)[0] in str(caught.value)
        assert shlex.split(re.search("add: (.*)", str(caught.value))[1]) == [f"data.manifest.columns=[{names}]"]
    assert read(rows(form), "id", "text", columns=names.split(",")) == [[f"a{k}" for k in range(5)], TEXTS]


@pytest.mark.parametrize(
    "lines",
    [
        *(["a|OK|OK", "b|good morning|bonjour"], ["a|cat|the cat sat"], ["a|你好|ni hao"], ["a|1.5"], ["a.wav|b.wav"]),
        *(["a.wav|p220", "b.wav|p221"], ["a.wav|speaker_a"], ["a.wav|7|seven", "b.wav|0|Zero."]),
    ],
)
def test_what_only_resembles_ljspeech_is_refused(read, lines):
    with pytest.raises(DataError, match="no header"):
        read(lines)


def test_an_oddly_normalised_row_is_refused_with_a_way_to_the_normalised_text(read):
    lines = ["a|In 1455.|In fourteen fifty-five.", "b|ampersand|and"]
    with pytest.raises(DataError, match="no header") as caught:
        read(lines)
    names = re.search(r"If it is, add 'data.manifest.columns=\[(.*?)\]'", str(caught.value))[1]
    assert read(lines, "text", columns=names.split(",")) == [["In fourteen fifty-five.", "and"]]


@pytest.mark.parametrize("header", ["id|text|translation", "File|Transcript|Note", "My corpus||\nID|Text|Other"])
def test_a_header_is_obeyed(read, tmp_path, header):
    expected = [["a"], ["the cat"], [str(tmp_path / "wavs/a.wav")]]
    put(tmp_path / "wavs/a.wav", wav(1))
    assert read([header, "a|the cat|le chat"], "id", "text", "audio") == expected


@pytest.mark.parametrize("lines", [["Report||", "a|one|one"], ["Report|", "a|one"], ["Datei|Satz", "a.wav|eins"]])
def test_a_title_or_an_unknown_header_is_no_row(read, lines):
    with pytest.raises(DataError, match=r"line 1: .* looks like a title"):
        read(lines)


def test_a_text_that_is_a_columns_name_is_no_header(read):
    assert read(["a|file", "b|audio", "c|text"], "text") == [["file", "audio", "text"]]


@pytest.mark.parametrize("line", ["c|वह घर गया | फिर सो गया", "c"])
@pytest.mark.parametrize("options", [{}, {"columns": ["id", "text"]}])
def test_a_line_with_another_number_of_cells_is_named(read, line, options):
    with pytest.raises(DataError, match=r"line 3: \d cells, but .* has 2"):
        read(["a|one", "b|two", line], **options)


@pytest.mark.parametrize("separator", "\t|;,")
@pytest.mark.parametrize("kind", ["auto", "columns"])
def test_columns_are_named_by_position_in_any_delimited_file(read, separator, kind):
    lines = [separator.join(["x", "t.wav", str(k), "1", "fr", "oui"]) for k in range(2)]
    options = {"name": "m.txt", "format": kind, "columns": ["_", "audio", "start", "duration", "language", "text"]}
    assert read(lines, "start", "target_language", "text", **options) == [[0, 1], ["fr", "fr"], ["oui", "oui"]]


def test_names_by_position_never_take_a_header_for_a_row(read):
    assert read(["audio,text", "a.wav,one"], "text", columns=["audio", "text"]) == [["one"]]
    assert read(["audio,text", "a.wav,one"], "text", columns=["audio", "speaker", "text"]) == [["one"]]
    with pytest.raises(DataError, match="has the header"):
        read(["audio,text", "a.wav,one"], columns=["audio", "speaker"])


@pytest.mark.parametrize("names", [["text"], ["audio", "text", "text"], ["audio", "speakr"], "audio,text"])
def test_a_faulty_list_of_names_is_refused(names):
    with pytest.raises(DataError, match=r"data\.manifest\.columns"):
        Manifest(columns=names)


def test_names_by_position_come_from_hydra_and_from_a_checkpoint(tmp_path):
    for k in range(2):
        put(tmp_path / f"a{k}.wav", wav(k))
    put(tmp_path / "voice.list", "a0.wav|anna|EN|ab\na1.wav|ben|EN|ba\n")
    paths = [f"data.root={tmp_path}", f"data.cache_dir={tmp_path}/cache", "data.train=voice.list"]
    data = compose_datamodule("data=text_to_speech", "data.manifest.columns=[audio,speaker,language,text]", *paths)
    assert list(data.speakers) == ["anna", "ben"]
    checkpoint = tmp_path / "last.ckpt"
    torch.save({type(data).__name__: data.state_dict()}, checkpoint)
    again = TextToSpeechDataModule.from_checkpoint(checkpoint, predict="voice.list", loader={"num_workers": 0})
    assert sorted(name for batch in again.predict_dataloader() for name in batch.ids) == ["a0", "a1"]


def test_a_validation_list_with_one_row_for_each_speaker_has_trainings_speakers(tmp_path):
    for k in range(6):
        put(tmp_path / f"a{k}.wav", wav(k))
    lines = [f"a{k}.wav|{k % 2}|ab\n" for k in range(6)]
    put(tmp_path / "train.txt", "".join(lines[:4]))
    put(tmp_path / "val.txt", "".join(lines[4:]))
    options = {"root": tmp_path, "cache_dir": tmp_path / "cache", "loader": {"num_workers": 0}}
    (batch,) = TextToSpeechDataModule(train="train.txt", val="val.txt", **options).val_dataloader()
    assert dict(zip(batch.ids, batch.speaker_ids.tolist(), strict=True)) == {"a4": 0, "a5": 1}


def test_splits_that_look_like_two_layouts_are_refused(tmp_path):
    for k in range(2):
        put(tmp_path / f"a{k}.wav", wav(k))
    put(tmp_path / "train.txt", "a0.wav|one|one\n")
    put(tmp_path / "val.txt", "a1.wav|5|one\n")
    data = TextToSpeechDataModule(root=tmp_path, train="train.txt", val="val.txt", cache_dir=tmp_path / "cache")
    with pytest.raises(DataError, match=r"train\.txt looks like .*val\.txt looks like id\|speaker\|text"):
        data.train_dataloader(), data.val_dataloader()


@pytest.mark.parametrize("separator", "|;,")
@pytest.mark.parametrize("header", ["audio text speaker", '"audio" "text" "speaker"'])
def test_a_quotation_never_joins_rows(read, separator, header):
    lines = [line.replace(" ", separator) for line in (header, "a.wav one s", 'b.wav "two s', 'c.wav three" s')]
    with pytest.raises(DataError, match=r"line 3: a quotation .*quoting=none"):
        read(lines)
    assert read(lines, "text", quoting="none") == [["one", '"two', 'three"']]
    assert read([*lines[:2], f'b.wav{separator}"two\nthree"{separator}s'], "text") == [["one", "two\nthree"]]


def test_quotes_at_the_start_of_a_text_are_not_dropped(read):
    with pytest.raises(DataError, match=r"line 2: .*quoting=none"):
        read(["audio|text", 'a.wav|"Stop," he said'])
