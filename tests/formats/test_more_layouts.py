"""Tiny corpora in the layouts that their makers publish. Each writer returns the split's name and its true rows."""

import csv
import functools
import io
import json
import re
from typing import NamedTuple

import numpy as np
import pytest
import soundfile

from speech_datamodule import DataError, Source
from tests.storage.test_remote import write_tar
from tests.support.corpora import module, noise, only_batch
from tests.support.tools import pack

TEXTS = ['she said "no", twice', "café au lait", "it's 5 o'clock"]
GERMAN = ['"nein", sagte sie', "Milchkaffee", "fünf Uhr"]
PLAIN = ["she said no", "café au lait", "five o'clock"]


class Row(NamedTuple):
    id: str
    samples: np.ndarray
    text: str | None = None
    speaker: str | None = None
    languages: tuple[str, str] | None = None
    source_text: str | None = None


def served(root, name, **options):
    """The rows that a DataModule gives, in the manifest's order."""
    data = module(root, train=name, val=name, on_leak="keep", features="waveform", **options)
    batch = only_batch(data.val_dataloader())
    speakers = {number: speaker for speaker, number in data.speakers.items()}
    return [
        Row(
            batch.ids[place],
            batch.inputs[place, : batch.input_lengths[place]].numpy() * 32768,
            batch.texts[place],
            None if batch.speaker_ids is None else speakers.get(int(batch.speaker_ids[place])),
            batch.target_languages and (batch.source_languages[place], batch.target_languages[place]),
            batch.source_texts and batch.source_texts[place],
        )
        for place in batch.rows.argsort().tolist()
    ]


def assert_rows(rows, expected):
    assert [row._replace(samples=len(row.samples)) for row in rows] == [
        row._replace(samples=len(row.samples)) for row in expected
    ]
    for row, true in zip(rows, expected, strict=True):
        np.testing.assert_allclose(row.samples, true.samples, atol=0.05, rtol=0, err_msg=row.id)


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "".join((json.dumps(line) if isinstance(line, dict) else line) + "\n" for line in lines)
    path.write_text(text, encoding="utf-8")
    return path


def sound(path, seed, length=None, channels=1):
    """Writes noise, and returns it as the file holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    length = length or 4000 + 160 * seed
    options = {"format": "OGG", "subtype": "OPUS"} if path.suffix == ".opus" else {}
    soundfile.write(path, noise(length * channels, seed).reshape(length, channels), 16000, **options)
    return soundfile.read(path)[0] * 32768


def encoded(samples, kind="WAV"):
    soundfile.write(content := io.BytesIO(), samples, 16000, format=kind)
    return content.getvalue()


def covost(root, is_release=False):
    names, escaped = [f"common_voice_en_{n}" for n in range(3)], [text.replace('"', '\\"') for text in GERMAN]
    rows = [
        Row(name, sound(root / f"en/clips/{name}.mp3", n), GERMAN[n], f"c{n}", ("en", "de"), TEXTS[n])
        for n, name in enumerate(names)
    ]
    if not is_release:
        lines = (f"{names[n]}.mp3\t{TEXTS[n]}\t{escaped[n]}\tc{n}" for n in range(3))
        write(root / "en/covost_v2.en_de.dev.tsv", "path\tsentence\ttranslation\tclient_id", *lines)
        return "en/covost_v2.en_de.dev", rows
    clips = (f"c{n}\t{names[n]}.mp3\t{TEXTS[n]}\t2" for n in (2, 0, 1))
    write(root / "en/validated.tsv", "client_id\tpath\tsentence\tup_votes", "c9\tother.mp3\tother\t3", *clips)
    lines = (f"{names[n]}.mp3\t{escaped[n]}\t{split}" for n, split in enumerate(["train", "dev", "train"]))
    write(root / "en/covost_v2.en_de.tsv", "path\ttranslation\tsplit", *lines)
    return "en/covost_v2.en_de.tsv", rows


def mustc(root, pair="en-de", suffix="wav", numbers=(1, 0, 0)):
    """fairseq numbers MuST-C's segments by their offsets as text, so 10.5 comes before 9.25."""
    folder, (spoken, written) = root / pair / "data/dev", pair.split("-", 1)
    talks = {talk: sound(folder / f"wav/ted_{talk}.{suffix}", talk, 176000) for talk in (1, 2)}
    # Each time lies between two samples, and is cut down to the earlier one.
    segments = [(1, "9.250050", "0.300050", 148000, 4800), (1, "10.500050", "0.250050", 168000, 4000)]
    segments += [(2, "0.000000", "0.500000", 0, 8000)]
    line = "- {{duration: {2}, offset: {1}, rW: 4, uW: 0, speaker_id: spk.{0}, wav: ted_{0}.wav}}"
    write(folder / "txt/dev.yaml", *(line.format(*segment) for segment in segments))
    write(folder / f"txt/dev.{written}", *GERMAN)
    write(folder / f"txt/dev.{spoken}", *TEXTS)
    texts = TEXTS if spoken == written else GERMAN
    return f"{pair}/data/dev", [
        Row(
            f"ted_{talk}_{numbers[n]}",
            talks[talk][first:][:count],
            texts[n],
            f"spk.{talk}",
            (spoken, written),
            TEXTS[n],
        )
        for n, (talk, _, _, first, count) in enumerate(segments)
    ]


def wav2vec(root, labels=("wrd", "ltr")):
    rows = [Row(f"19/{n}.flac", sound(root / f"my audio/19/{n}.flac", n), PLAIN[n]) for n in range(3)]
    write(root / "lists/dev.tsv", str(root / "my audio"), *(f"{row.id}\t{len(row.samples)}" for row in rows))
    for suffix in labels:
        spelled = (" ".join(text.replace(" ", "|") + "|") for text in PLAIN)
        write(root / f"lists/dev.{suffix}", *(spelled if suffix == "ltr" else PLAIN))
    return "lists/dev", rows


def av_hubert(root):
    rows = [Row(f"test/{n}", sound(root / f"audio/{n}.wav", n), PLAIN[n]) for n in range(3)]
    lines = (f"test/{n}\t{root}/video/{n}.mp4\t{root}/audio/{n}.wav\t6\t{len(rows[n].samples)}" for n in range(3))
    write(root / "30h/test.tsv", "/", *lines)
    write(root / "30h/test.wrd", *PLAIN)
    return "30h/test", rows


def audiofolder(root, is_json=False):
    rows = [Row(f"data/{n}.wav", sound(root / f"dev/data/{n}.wav", n), TEXTS[n], f"s{n}") for n in range(3)]
    # The file of the same name under the root is another split's.
    sound(root / "data/0.wav", 9)
    if is_json:
        records = ({"file_name": row.id, "transcription": row.text, "speaker_id": row.speaker} for row in rows)
        write(root / "dev/metadata.jsonl", *records)
    else:
        cells = ['"she said ""no"", twice"', *TEXTS[1:]]
        lines = (f"data/{n}.wav,{cells[n]},s{n}" for n in range(3))
        write(root / "dev/metadata.csv", "file_name,transcription,speaker_id", *lines)
    return "dev", rows


def mls(root, suffix="flac"):
    name, rows = "mls_german_opus/train" if suffix == "opus" else "mls_german/train", []
    for n, (speaker, book) in enumerate([(10, 7), (10, 8), (245, 7)]):
        samples = sound(root / name / f"audio/{speaker}/{book}/{speaker}_{book}_00000{n}.{suffix}", n)
        rows.append(Row(f"{speaker}_{book}_00000{n}", samples, GERMAN[n], str(speaker), ("german", "german")))
    write(root / name / "transcripts.txt", *(f"{row.id}\t{row.text}" for row in rows))
    write(root / name / "limited_supervision/9hr/handles.txt", rows[2].id)
    write(root / name / "limited_supervision/1hr/0/handles.txt", rows[1].id)
    return name, rows


def fleurs(root):
    names = ["10004088536354799741", "982", "17"]
    rows = [
        Row(name, sound(root / f"en_us/audio/dev/{name}.wav", n), PLAIN[n], None, ("en_us", "en_us"))
        for n, name in enumerate(names)
    ]
    lines = (
        f"15\t{row.id}.wav\t{raw}\t{row.text}\t{' '.join(row.text.replace(' ', '|'))} |\t{len(row.samples)}\tFEMALE"
        for row, raw in zip(rows, GERMAN, strict=True)
    )
    write(root / "en_us/dev.tsv", *lines)
    return "en_us/dev", rows


def voxpopuli(root):
    names = [f"20{10 + n}0113-0900-PLENARY-3-de_20{10 + n}0113-09:1{n}:04_{n}" for n in range(3)]
    rows = [
        Row(name, sound(root / f"de/20{10 + n}/{name}.ogg", n), PLAIN[n], ["96", None, "7"][n], ("de", "de"))
        for n, name in enumerate(names)
    ]
    lines = (f"{row.id}\t{raw}\t{row.text}\t{row.speaker}\tdev\tmale" for row, raw in zip(rows, GERMAN, strict=True))
    write(root / "de/asr_dev.tsv", "id\traw_text\tnormalized_text\tspeaker_id\tsplit\tgender", *lines)
    return "de/asr_dev", rows


def wenet(root):
    """Its loader takes the first channel, and a row with times is a span."""
    talk = sound(root / "talk.wav", 0, 16000, channels=2)[:, 0]
    spans = [({}, talk), ({"start": 0.25, "end": 0.5}, talk[4000:8000]), ({"start": 0.5, "end": 1}, talk[8000:])]
    records = ({"key": f"u{n}", "wav": str(root / "talk.wav"), "txt": TEXTS[n]} | spans[n][0] for n in range(3))
    write(root / "dev/data.list", *records)
    return "dev/data.list", [Row(f"u{n}", spans[n][1], TEXTS[n]) for n in range(3)]


def wespeaker(root):
    """It has no text, so one is given to every row."""
    rows = [Row(f"id{n}/v/1.wav", sound(root / f"id{n}/v/1.wav", n), "a", f"id{n}") for n in range(3)]
    write(root / "dev/raw.list", *({"key": row.id, "spk": row.speaker, "wav": str(root / row.id)} for row in rows))
    return Source("dev/raw.list", constants={"text": "a"}), rows


def shard_list(root, kind="txt"):
    """The paths start where the recipe was run, and the keys have dots."""
    (root / "data/dev/shards").mkdir(parents=True)
    rows = [
        Row(f"id{n}/v.{n}/1.wav", noise(4000, n), *((TEXTS[n],) if kind == "txt" else ("a", f"id{n}")))
        for n in range(3)
    ]
    for shard, part in enumerate([rows[:2], rows[2:]]):
        members = {}
        for row in part:
            members |= {f"{row.id}.{kind}": (row.speaker or row.text).encode(), f"{row.id}.wav": encoded(row.samples)}
        write_tar(root / f"data/dev/shards/shards_{shard:09}.tar", members)
    write(root / "data/dev/shard.list", *(f"data/dev/shards/shards_{shard:09}.tar" for shard in range(2)))
    return Source("data/dev/shard.list", constants={} if kind == "txt" else {"text": "a"}), rows


def espnet(root, kind="FLAC"):
    """An entry is a bare WAV, or a word, the width of a size, the size and a whole file."""
    rows, archive, places = [Row(f"u{n}", noise(4000 + n, n), TEXTS[n], "s") for n in range(3)], b"", []
    for row in rows:
        archive += f"{row.id} ".encode()
        places.append(f"{row.id} dump/dev/data_wav.ark:{len(archive)}")
        content = encoded(row.samples, kind)
        archive += content if kind == "WAV" else b"AUDIO\2" + len(content).to_bytes(2, "little") + content
    write(root / "dump/dev/wav.scp", *places)
    write(root / "dump/dev/text", *(f"{row.id} {row.text}" for row in rows))
    write(root / "dump/dev/utt2spk", *(f"{row.id} s" for row in rows))
    (root / "dump/dev/data_wav.ark").write_bytes(archive)
    return "dump/dev", rows


def coqui(root):
    rows = [Row(f"a{n}", sound(root / f"voice/wavs/a{n}.wav", n), TEXTS[n], f"s{n}") for n in range(3)]
    lines = (f"wavs/{row.id}.wav|{row.text}|{row.speaker}" for row in rows)
    write(root / "voice/metadata_train.csv", "audio_file|text|speaker_name", *lines)
    return "voice/metadata_train", rows


def piper(root, speakers=(None, None, None), suffix=""):
    rows = [Row(f"a{n}", sound(root / f"voice/wav/a{n}.wav", n), TEXTS[n], speakers[n]) for n in range(3)]
    lines = ("|".join(filter(None, [row.id + suffix, row.speaker, row.text])) for row in rows)
    write(root / "voice/metadata.csv", *lines)
    return "voice", rows


def nemo_tarred(root, name="tarred/sharded_manifests"):
    """Each shard holds the talk once. Its second span there is named -sub1."""
    talk, rows, everything = noise(16000), [], []
    (root / "tarred").mkdir(parents=True)
    for shard in range(2):
        write_tar(root / f"tarred/audio_{shard}.tar", {"_d_other.wav": b"", "_d_talk.wav": encoded(talk)})
        records = []
        for n, stem in enumerate(["_d_talk", "_d_talk-sub1"], start=2 * shard):
            records.append({"audio_filepath": f"{stem}.wav", "offset": n / 4, "duration": 0.25, "text": "abcd"[n]})
            rows.append(Row(stem + "#2" * shard, talk[4000 * n :][:4000], "abcd"[n]))
        write(root / f"tarred/sharded_manifests/manifest_{shard}.json", *records)
        everything += [record | {"shard_id": shard} for record in records]
    write(root / "tarred/tarred_audio_manifest.json", *everything)
    return name, rows


def path_list(root):
    names = ["b/one, two.wav", str(root / "a.flac"), "b/é 3.WAV"]
    write(root / "files.txt", *names)
    rows = [Row(name, sound(root / name, n), "a") for n, name in enumerate(names)]
    return Source("files.txt", constants={"text": "a"}), rows


def transcripts_beside(root):
    for n, suffix in enumerate(["txt", "lab", "txt"]):
        write(root / f"tree/s{n}/a.{suffix}", TEXTS[n])
    return "tree", [Row(f"s{n}/a.wav", sound(root / f"tree/s{n}/a.wav", n), TEXTS[n], f"s{n}") for n in range(3)]


CORPORA = {
    **{corpus.__name__: corpus for corpus in (covost, mustc, wav2vec, av_hubert, audiofolder, mls, fleurs, voxpopuli)},
    **{corpus.__name__: corpus for corpus in (wenet, wespeaker, shard_list, espnet, coqui, piper, nemo_tarred)},
    **{corpus.__name__: corpus for corpus in (path_list, transcripts_beside)},
    "covost_release": functools.partial(covost, is_release=True),
    "mustc_with_a_region": functools.partial(mustc, pair="en-zh-CN"),
    "mtedx": functools.partial(mustc, pair="es-fr", suffix="flac", numbers=(0, 1, 0)),
    "mtedx_transcripts": functools.partial(mustc, pair="es-es", suffix="flac", numbers=(0, 1, 0)),
    "wav2vec_letters": functools.partial(wav2vec, labels=["ltr"]),
    "wav2vec_phones": functools.partial(wav2vec, labels=["phn"]),
    "audiofolder_jsonl": functools.partial(audiofolder, is_json=True),
    "mls_opus": functools.partial(mls, suffix="opus"),
    "wespeaker_shards": functools.partial(shard_list, kind="spk"),
    "espnet_wav": functools.partial(espnet, kind="WAV"),
    "piper_file_names": functools.partial(piper, suffix=".wav"),
    "nemo_one_manifest": functools.partial(nemo_tarred, name="tarred"),
    "nemo_pattern": functools.partial(nemo_tarred, name="tarred/sharded_manifests/manifest__OP_0..1_CL_.json"),
}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


@pytest.mark.parametrize("corpus", CORPORA)
def test_a_corpus_is_read_as_its_maker_wrote_it(root, corpus):
    name, expected = CORPORA[corpus](root)
    assert_rows(served(root, name), expected)


@pytest.mark.parametrize(("corpus", "column"), [(covost, "sentence"), (mustc, "transcript")])
def test_the_transcript_can_be_the_target_and_brings_its_language(root, corpus, column):
    name, rows = corpus(root)
    expected = [row._replace(text=row.source_text, languages=("en", "en")) for row in rows]
    assert_rows(served(root, name, manifest={"columns": {"text": column}}), expected)


@pytest.mark.parametrize(
    ("corpus", "where", "kept"),
    [
        ("covost_release", "split == 'train'", [0, 2]),
        ("mls", "limited_supervision == '1hr'", [1]),
        ("mls", "limited_supervision != ''", [1, 2]),
    ],
)
def test_a_makers_subset_can_be_chosen(root, corpus, where, kept):
    name, rows = CORPORA[corpus](root)
    assert_rows(served(root, Source(name, where=where)), [rows[n] for n in kept])


@pytest.mark.parametrize(("corpus", "file"), [(wav2vec, "lists/dev.wrd"), (mustc, "en-de/data/dev/txt/dev.de")])
def test_a_changed_side_file_is_read_again_and_needs_a_line_for_each_row(root, corpus, file):
    name, _ = corpus(root)
    served(root, name)
    write(root / file, "x", "y", "z", "")
    assert [row.text for row in served(root, name)] == ["x", "y", "z"]
    write(root / file, "x", "y")
    with pytest.raises(DataError, match=rf"{re.escape(file)} has 2 line.* has 3 row"):
        served(root, name)


TABLES = {
    "covost": "en/covost_v2.en_de.dev.tsv",
    "covost_release": "en/validated.tsv",
    "voxpopuli": "de/asr_dev.tsv",
    "fleurs": "en_us/dev.tsv",
    "mls": "mls_german/train/transcripts.txt",
    "wav2vec": "lists/dev.tsv",
    "piper": "voice/metadata.csv",
}


def save_again(path, **options):
    with path.open(encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, **{"delimiter": "\t", **options}).writerows(rows)


def edit(path, pattern, replacement, count=0):
    text, changes = re.subn(pattern, replacement, path.read_text(encoding="utf-8"), count=count)
    assert changes
    path.write_text(text, encoding="utf-8")


@pytest.mark.parametrize(
    ("corpus", "options"),
    [
        *((corpus, {"quoting": csv.QUOTE_ALL}) for corpus in TABLES if corpus != "piper"),
        ("covost", {"delimiter": ","}),
        ("voxpopuli", {"delimiter": ";"}),
    ],
)
def test_a_table_that_was_plainly_saved_again_loses_its_quotes(root, corpus, options):
    name, expected = CORPORA[corpus](root)
    save_again(root / TABLES[corpus], **options)
    assert_rows(served(root, name), expected)


@pytest.mark.parametrize(("corpus", "line"), [("covost", 2), ("mls", 1)])
def test_quotes_that_may_be_a_spreadsheets_are_warned_of(root, caplog, corpus, line):
    name, expected = CORPORA[corpus](root)
    served(root, name)
    assert "quoted" not in caplog.text
    save_again(root / TABLES[corpus])
    served(root, name)
    assert re.search(rf"{TABLES[corpus]} has a cell in line {line} .*quoting=spreadsheet", caplog.text)
    assert_rows(served(root, name, manifest={"quoting": "spreadsheet"}), expected)


@pytest.mark.parametrize(
    ("corpus", "pattern", "replacement"),
    [
        *((corpus, "\n", "\t\r\n") for corpus in ("fleurs", "mls", "wav2vec")),
        ("wav2vec", r"\t(\d+)", r"\t\1.0"),
        ("fleurs", r"\t4(\d+)\t", r"\t4.\1E+03\t"),
        ("piper", "\n", "\n|\n"),
    ],
)
def test_a_spreadsheets_numbers_and_empty_cells_change_nothing(root, corpus, pattern, replacement):
    name, expected = CORPORA[corpus](root)
    edit(root / TABLES[corpus], pattern, replacement)
    assert_rows(served(root, name), expected)


@pytest.mark.parametrize(
    ("corpus", "pattern", "replacement", "message"),
    [
        ("wav2vec", "\t4000", "\tn/a", "line 2: samples is 'n/a'"),
        ("fleurs", "said no", "said\tno", "line 1: 8 cells"),
        ("mls", "^", "My transcripts\n", "line 1: 1 cells"),
        ("piper", "au lait", "au\nlait", r"line 3: 1 cells, but the first row has 2"),
    ],
)
def test_one_faulty_line_is_named_and_does_not_hide_the_layout(root, corpus, pattern, replacement, message):
    name, _ = CORPORA[corpus](root)
    edit(root / TABLES[corpus], pattern, replacement, count=1)
    with pytest.raises(DataError, match=f"{TABLES[corpus]}, {message}"):
        served(root, name)


def test_mls_with_transcripts_in_another_form_is_not_silently_plain_audio(root, caplog):
    name, _ = mls(root)
    edit(root / TABLES["mls"], "\t", ";")
    with pytest.raises(DataError, match="has no text"):
        module(root, train=name).train_dataloader()
    assert "plain audio, without 'transcripts.txt'" in caplog.text


def test_pipers_speakers_are_read_once_the_columns_are_named(root):
    name, rows = piper(root, speakers=("ann", "bo", "cy"))
    assert_rows(served(root, name, manifest={"columns": ["id", "speaker", "text"]}), rows)


def test_covosts_clips_that_common_voice_has_dropped_are_warned_of(root, caplog):
    name, rows = covost(root, is_release=True)
    edit(root / "en/validated.tsv", "c1\t.*\n", "")
    assert served(root, name)[1].source_text == ""
    where = re.search(r'1 clip.* validated\.tsv lacks.* where="(.*)"', caplog.text)[1]
    assert_rows(served(root, Source(name, where=where)), rows[::2])


def two_sides_of_a_call(root):
    call = sound(root / "call.wav", 0, 8000, channels=2)
    write(root / "calls.csv", "id,audio,side,start,end,text", "a,call.wav,B,0,0.25,one", "b,call.wav,A,0.25,0.5,two")
    source = Source("calls.csv", manifest={"columns": {"channel": "side"}})
    return source, [Row("a", call[:4000, 1], "one"), Row("b", call[4000:, 0], "two")]


@pytest.mark.parametrize("corpus", [mustc, two_sides_of_a_call, wenet])
def test_a_pack_holds_the_same_samples(root, tmp_path, corpus):
    name, expected = corpus(root)
    (manifest,) = pack(module(root, train=name), tmp_path / "packed").values()
    assert_rows(served(tmp_path / "packed", manifest.name), expected)
