"""Files of timed annotations, one at a time."""

import gzip
import random
import sys

import pytest

from speech_datamodule.formats.annotations import fields
from speech_datamodule.formats.annotations.reading import format_of, read_annotations
from speech_datamodule.util.errors import ManifestError, SettingsError

RTTM = """\
;; a meeting
SPKR-INFO m1 1 <NA> <NA> <NA> adult_female zoë <NA>
SPEAKER m1 1 0.1 0.2 <NA> <NA> zoë <NA> <NA>
LEXEME m1 1 0.1 0.1 hello lex zoë <NA>
SPEAKER m1 2 0.25 4 <NA> <NA> 007
SPEAKER m1 1 3 0 <NA> <NA> nobody <NA> <NA>
SPEAKER 002 <NA> 1e1 2.5 <NA> <NA> <NA> 0.9
"""
CTM = """\
;; words
m1 A 0.5 0.25 café
m1 A 0.75 0 "NA" 0.9
m1 A 0.75 0.25 <eps> 1.0
m1 1 1 0.5 good<space>day NA lex bob
m1 1 2 0.5 NA NA lex NA
m1 1 3 0.5 cat 1.0 cap sub
"""
STM = """\
;; LABEL "O" "Overall" "All"
m1 A zoë 0.5 2 <o,f0,female> <unk> good day
m1 A inter_segment_gap 2 3 <o,,unknown>
m1 A inter_segment_gap 3 4 <o,,unknown> ignore_time_segment_in_scoring
m1 B bob 4 5 <laugh> a < b; #1
m1 B bob 5 6 <O> yes
m1 B bob 6 7 IGNORE_TIME_SEGMENT_IN_SCORING
m1 B bob 7 8
m1 B bob 8 9 no
"""
UEM = "m1 1 0 12.5\n002 A 20 30\n"
SRT = """\
1
00:00:01,118 --> 00:00:02,500 X1:10 X2:20
{\\an8}<i>Good</i> <font color="#fff">day</font>,
zoë

2
00:00:03,000 --> 00:00:04,000

3
01:00:03.000 --> 01:00:04.000
a < b and c > d <unk> <laugh> --> so
1984
"""
WEBVTT = """\
WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

NOTE not
spoken

intro
00:01.118 --> 00:02.500 align:start position:10%
<v.loud Zoë A>Good <c.red>day</c>,<00:02.000> R&amp;D &lt;i&gt;</v>
- <v Bob><ruby>東<rt>ひがし</rt></ruby> <unk>

01:00:03.000 --> 01:00:04.000
<lang en>cut&copy</lang>&nbsp;a
< b
"""
TEXTGRID = """\
File type = "ooTextFile"
Object class = "TextGrid"

xmin = 0
xmax = 3
tiers? <exists>
size = 2
item []:
    item [1]:
        class = "TextTier"
        name = "bell"
        xmin = 0
        xmax = 3
        points: size = 1
        points [1]:
            number = 1
            mark = "ding"
    item [2]:
        class = "IntervalTier"
        name = "speech"
        xmin = 0
        xmax = 3
        intervals: size = 3
        intervals [1]:
            xmin = 0
            xmax = 5e-05
            text = " "
        intervals [2]:
            xmin = 5e-05
            xmax = 2
            text = "zoë said ""item [3]"" !
twice"
        intervals [3]: ! the 3rd
            xmin = 2
            xmax = 3
            text = "42"
"""
SAMPLES = {
    "rttm": (
        RTTM,
        [
            ("m1", "1", 0.1, 0.1 + 0.2, "zoë", "", 3),
            ("m1", "2", 0.25, 4.25, "007", "", 5),
            ("002", "", 10, 12.5, "", "", 7),
        ],
    ),
    "ctm": (
        CTM,
        [
            ("m1", "A", 0.5, 0.75, "", "café", 2),
            ("m1", "A", 0.75, 0.75, "", '"NA"', 3),
            ("m1", "1", 1, 1.5, "bob", "good day", 5),
            ("m1", "1", 2, 2.5, "", "NA", 6),
            ("m1", "1", 3, 3.5, "", "cat", 7),
        ],
    ),
    "stm": (
        STM,
        [
            ("m1", "A", 0.5, 2, "zoë", "<unk> good day", 2),
            ("m1", "A", 3, 4, "", "", 4),
            ("m1", "B", 4, 5, "bob", "<laugh> a < b; #1", 5),
            ("m1", "B", 5, 6, "bob", "yes", 6),
            ("m1", "B", 6, 7, "", "", 7),
            ("m1", "B", 7, 8, "bob", "", 8),
            ("m1", "B", 8, 9, "bob", "no", 9),
        ],
    ),
    "uem": (UEM, [("m1", "1", 0, 12.5, "", "", 1), ("002", "A", 20, 30, "", "", 2)]),
    "srt": (
        SRT,
        [
            ("", "", 1.118, 2.5, "", "Good day, zoë", 2),
            ("", "", 3603, 3604, "", "a < b and c > d <unk> <laugh> --> so 1984", 10),
        ],
    ),
    "vtt": (
        WEBVTT,
        [
            ("", "", 1.118, 2.5, "Zoë A", "Good day, R&D <i>", 11),
            ("", "", 1.118, 2.5, "Bob", "東 <unk>", 11),
            ("", "", 3603, 3604, "", "cut&copy a < b", 15),
        ],
    ),
    "TextGrid": (TEXTGRID, [("", "", 5e-05, 2, "", 'zoë said "item [3]" ! twice', 29), ("", "", 2, 3, "", "42", 34)]),
}
SAVED = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "spaces": lambda text: text.replace(" ", "   "),
    "padded": lambda text: text.replace("\n", " \n "),
    "blank lines": lambda text: text + "\n \n\n",
    "no line end": lambda text: text.rstrip("\n"),
}


@pytest.fixture
def read(tmp_path):
    def rows(suffix, content, tiers=()):
        path = tmp_path / f"a.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [tuple(row.values()) for row in read_annotations(path, tiers).to_pylist()]

    return rows


def short_textgrid(*names):
    """Each tier has one interval, whose text is the tier's name."""
    tiers = "".join(f'"IntervalTier"\n"{name}"\n0\n1\n1\n0\n1\n"{name}"\n' for name in names)
    return f'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n1\n<exists>\n{len(names)}\n{tiers}'


@pytest.mark.parametrize("suffix", SAMPLES)
def test_a_file_reads_the_same_however_it_was_saved(read, suffix):
    text, expected = SAMPLES[suffix]
    for name, save in SAVED.items():
        assert read(suffix, save(text)) == expected, name
    assert read(f"{suffix}.gz", gzip.compress(text.encode())) == expected


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("rttm", ""),
        ("rttm", "NOSCORE m 1 0 1\n"),
        ("ctm", ";; x\n"),
        ("ctm", "m 1 0 1 <eps>"),
        ("stm", "\n"),
        ("uem", ""),
        ("stm", "m 1 inter_segment_gap 0 1\n"),
        ("srt", ""),
        ("srt", "\n\n"),
        ("vtt", "WEBVTT\n"),
        ("TextGrid", short_textgrid()),
        ("TextGrid", short_textgrid("")),
    ],
)
def test_a_file_may_have_no_segments(tmp_path, suffix, text):
    path = tmp_path / f"a.{suffix}"
    path.write_text(text)
    table = read_annotations(path)
    assert len(table) == 0
    assert table.column_names == ["recording", "channel", "start", "end", "speaker", "text", "line"]
    assert list(map(str, table.schema.types)) == [
        *["large_string"] * 2,
        *["double"] * 2,
        *["large_string"] * 2,
        "int64",
    ]


def test_the_name_says_the_format(read):
    names = ["a.b.RTTM", "a.TextGrid", "a.uem.gz", "a.srt.txt", "rttm", "a.gz"]
    assert list(map(format_of, names)) == [".rttm", ".textgrid", ".uem", None, None, None]
    with pytest.raises(ManifestError, match="does not say what format"):
        read("txt", UEM)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_blocks_may_end_anywhere(read, monkeypatch, ending):
    for size in range(1, 40, 3):
        monkeypatch.setattr(fields, "BLOCK_BYTES", size)
        assert read("ctm", CTM.replace("\n", ending)) == SAMPLES["ctm"][1]
        with pytest.raises(ManifestError, match="line 8: this is not UTF-8"):
            read("ctm", CTM.replace("\n", ending).encode() + b"m 1 0 1 caf\xe9\n")


def test_an_end_is_pythons_sum_of_onset_and_duration(read):
    rng = random.Random(0)
    times = [(f"{rng.uniform(0, 9999):.{rng.randrange(18)}f}", f"{rng.uniform(1, 9):.3f}") for _ in range(2000)]
    rows = read("rttm", "".join(f"SPEAKER m 1 {onset} {length} <NA> <NA> a\n" for onset, length in times))
    assert [row[2:4] for row in rows] == [(float(onset), float(onset) + float(length)) for onset, length in times]


def test_a_comma_that_can_only_mark_decimals_is_read(read):
    assert [row[2:4] for row in read("uem", "m 1 0,500 12,25\nm 1 +20 1234,567\n")] == [(0.5, 12.25), (20, 1234.567)]


def test_files_that_were_joined_have_a_bom_each(read):
    assert [row[0] for row in read("uem", 2 * ("\ufeff" + UEM))] == ["m1", "002"] * 2
    assert [row[5] for row in read("srt", 2 * ("\ufeff" + SRT))] == [row[5] for row in SAMPLES["srt"][1]] * 2


def test_a_tag_on_every_line_of_an_stm_is_its_label(read):
    assert [row[5] for row in read("stm", "m 1 a 0 1 <male> hi\nm 1 b 1 2 <o, female> <yawn> ho\n")] == [
        "hi",
        "<yawn> ho",
    ]


TURN = "SPEAKER m 1 0 1 <NA> <NA> anna <NA> <NA>\n"
CUE = "1\n00:00:01,000 --> 00:00:02,000\nhi\n\n"
VTT_CUE = "WEBVTT\n\n00:01.000 --> 00:02.000\nhi\n\n"
FAULTS = [
    ("rttm", TURN + "SPEEKER m 1 0 1 <NA> <NA> a", 2, "not a type"),
    ("rttm", TURN + "SPEAKER m 1 0 1 <NA>", 2, "6 field"),
    ("rttm", TURN + "SPEAKER m 1 0 1 <NA> <NA> an", 2, "stops in the middle"),
    ("rttm", TURN + "SPEAKER m 1 0 1 <NA> <NA> Speaker 1 <NA> <NA>", 2, "11 field"),
    ("rttm", TURN + "SPEAKER m 1 0 1 <NA> <NA> Anna Lee <NA>", 2, "no space in the speaker"),
    ("rttm", TURN + "SPEAKER m 1 -1 2 <NA> <NA> a\n", 2, "cannot start at -1 s"),
    ("rttm", TURN + "SPEAKER m 1 5 -1 <NA> <NA> a\n", 2, "end at 4 s"),
    ("rttm", TURN + "SPEAKER m 1 nan 1 <NA> <NA> a\n", 2, "cannot start at nan"),
    ("rttm", TURN + "SPEAKER m 1 0 inf <NA> <NA> a\n", 2, "end at inf"),
    ("rttm", TURN + "SPEAKER m 1 0 <NA> <NA> <NA> a\n", 2, "not a time"),
    ("rttm", (TURN + TURN).encode("utf-16-le"), 1, "not UTF-8"),
    ("ctm", "\nm 1 0 1\n", 2, "4 field"),
    ("ctm", "m 1 * * <ALT_BEGIN>\n", 1, "alternatives"),
    ("ctm", "m 1 * * word\n", 1, "not a time"),
    ("ctm", "m 1 0 1 New York\n", 1, "no space in the word"),
    ("ctm", "m 1 0 1 one 0.9\nm 1 1 1 tw", 2, "stops in the middle"),
    ("ctm", "m 1 0 1 a\nm 1 0 1 " + "a" * 2**20 + "\n", 2, "longer than the limit"),
    ("stm", "m 1 a 2 1 hi\n", 1, "end at 1 s"),
    ("stm", "m 1 0 1 hi there\n", 1, "not a time"),
    ("stm", "m 1 a 0 1 hi\nm 1 a 1 2 <yawn> ho\n", 2, "may be a label"),
    ("stm", "m 1 a 0 1 <o,f0,ma", 1, "does not end"),
    ("uem", "m 1 0 1,500\n", 1, "decimals or thousands"),
    ("uem", "m 0 1\n", 1, "3 field"),
    ("uem", "m\xa01 0 1\n", 1, "no-break spaces"),
    ("uem", "m 1 0 1\n\x1b[32mm 1 2 3\n", 2, "colour codes"),
    ("srt", "A title\n\n" + CUE, 1, "in no cue"),
    ("srt", CUE + "2\n00:00:03,000 -> 00:00:04,000\nho\n", 6, "not a cue's times"),
    ("srt", CUE + "2\n00:00:03,5 --> 00:00:04,5\nho\n", 6, "not a cue's times"),
    ("srt", CUE + "2\n-00:00:03,000 --> 00:00:04,000\nho\n", 6, "not a cue's times"),
    ("srt", CUE + "2\n00:00:05,000 --> 00:00:04,000\nho\n", 6, "end at 4 s"),
    ("srt", CUE + "2\n00:00:03,000 --> 00:00:04,000\n", 6, "stops before"),
    ("srt", CUE + "2\n00:00:0", 5, "in no cue"),
    ("srt", CUE + "two\n00:00:03,000 --> 00:00:04,000\nho\n", 5, "not a cue's number"),
    ("srt", CUE + "00:00:03 to 00:00:04\nho\n", 5, "in no cue"),
    ("vtt", "", 1, "begins with"),
    ("vtt", CUE, 1, "begins with"),
    ("vtt", VTT_CUE + "00:03,000 --> 00:04,000\nho\n", 6, "not a cue's times"),
    ("vtt", VTT_CUE + "00:03.000 --> 00:64.000\nho\n", 6, "not a cue's times"),
    ("vtt", VTT_CUE + "00:03.000 --> 00:04.000 ho\n\n", 6, "not a cue's times"),
    ("vtt", VTT_CUE + "more of it\n", 6, "in no cue"),
    ("vtt", VTT_CUE + "00:03.0", 6, "in no cue"),
    ("vtt", VTT_CUE + "00:03.000 --> 00:04.000\na --> b\n", 7, "allows --> only"),
    ("vtt", VTT_CUE[:-1] + "2\n00:03.000 --> 00:04.000\nho\n", 6, "blank line"),
    ("TextGrid", "", 1, "stops where"),
    ("TextGrid", TEXTGRID.replace("xmin = 2", "xmin = -2"), 34, "cannot start at -2 s"),
    ("TextGrid", TEXTGRID.replace("xmin = 2", "xmin = 2,5"), 34, "a number such as"),
    ("TextGrid", TEXTGRID.replace("size = 3", "size = 2"), 34, "the end of the file"),
    ("TextGrid", TEXTGRID.replace('"TextGrid"', '"Pitch 1"'), 2, "stands where"),
    ("TextGrid", TEXTGRID.encode("latin-1"), 31, "not UTF-8"),
]


@pytest.mark.parametrize(("suffix", "text", "line", "words"), FAULTS, ids=lambda value: str(value)[-24:])
def test_a_fault_is_refused_with_its_line(read, suffix, text, line, words):
    with pytest.raises(ManifestError, match=rf"a\.{suffix}, line {line}: .*{words}"):
        read(suffix, text)


def test_srt_needs_neither_numbers_nor_blank_lines(read):
    text = "00:00:01,000 --> 00:00:02,000\na\n\nb\n2\n00:00:03,000 --> 00:00:04,000\n7\n\n0:00:05,000-->0:00:06,000\nc"
    assert [row[2:6] for row in read("srt", text)] == [(1, 2, "", "a b"), (3, 4, "", "7"), (5, 6, "", "c")]
    after_an_empty_cue = "00:00:01,000 --> 00:00:02,000\n\n00:00:03,000 --> 00:00:04,000\nd\n"
    assert [row[2:6] for row in read("srt", after_an_empty_cue)] == [(3, 4, "", "d")]


def test_rolling_captions_are_refused_and_a_chorus_is_not(read):
    def webvtt(*cues):
        return "WEBVTT\n" + "".join(f"\n00:{start:06.3f} --> 00:{end:06.3f}\n{text}\n" for start, end, text in cues)

    youtube = webvtt((0, 2, " \none<00:00:01.000><c> two</c>"), (2, 2.01, "one two\n "), (2.01, 4, "one two\nthree"))
    for text in (youtube, webvtt((0, 1, "a"), (1, 2, "a\nb"), (2, 3, "a\nb\nc"), (3, 4, "b\nc\nd"))):
        with pytest.raises(ManifestError, match="rolling captions"):
            read("vtt", text)
    song = webvtt((0, 1, " \nla"), (1, 2, "la"), (2, 3, "la\ndi"), (3, 4, "la\ndi"))
    assert [row[5] for row in read("vtt", song)] == ["la", "la", "la di", "la di"]


@pytest.mark.parametrize(("suffix", "module"), [("srt", "srt"), ("vtt", "webvtt")])
def test_a_missing_extra_is_named(read, monkeypatch, suffix, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SettingsError, match=r"speech-datamodule\[segments\]"):
        read(suffix, SAMPLES[suffix][0])


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-16-le"])
def test_a_textgrid_may_be_utf16(read, encoding):
    assert read("TextGrid", ("\ufeff" + TEXTGRID).encode(encoding)) == SAMPLES["TextGrid"][1]


@pytest.mark.parametrize("text", [TEXTGRID, short_textgrid("words", "phones")], ids=["long", "short"])
def test_a_textgrid_that_is_cut_anywhere_is_refused(read, text):
    for size in range(len(text) - 1):
        with pytest.raises(ManifestError, match=r"line \d+"):
            read("TextGrid", text[:size])


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
def test_what_praatio_writes_is_read(tmp_path, form):
    textgrid = pytest.importorskip("praatio.textgrid")
    intervals = [(0.125, 1 / 3, 'a "b"'), (2.0, 3.5, "größer = 3")]
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.IntervalTier("speech", intervals, 0, 4))
    grid.addTier(textgrid.PointTier("bell", [(1.0, "ding")], 0, 4))
    grid.save(str(tmp_path / "a.TextGrid"), form, includeBlankSpaces=True)
    rows = read_annotations(tmp_path / "a.TextGrid").to_pylist()
    assert [(row["start"], row["end"], row["text"]) for row in rows] == intervals


@pytest.mark.parametrize(
    ("present", "tiers", "expected"),
    [
        (["anna"], [], [("", "anna")]),
        (["words", "phones"], [], [("", "words")]),
        (
            ["A - words", "A - phones", "B - C - words", "B - C - phones"],
            [],
            [("A", "A - words"), ("B - C", "B - C - words")],
        ),
        (["words", "phones"], ["phones"], [("", "phones")]),
        (["anna", "notes", "bob"], ["bob", "anna"], [("anna", "anna"), ("bob", "bob")]),
        (["anna", "notes"], ["bob", "anna"], [("anna", "anna")]),
        (["anna", "bob"], ["*"], [("anna", "anna"), ("bob", "bob")]),
        (["anna"], ["*"], [("anna", "anna")]),
    ],
)
def test_the_tiers_that_are_read_and_their_speakers(read, present, tiers, expected):
    assert [row[4:6] for row in read("TextGrid", short_textgrid(*present), tiers)] == expected


@pytest.mark.parametrize("present", [("anna", "bob"), ("words", "words"), ("A - words", "B - phones"), ("words", "x")])
def test_tiers_that_may_be_speakers_or_levels_are_refused(read, present):
    with pytest.raises(ManifestError, match=rf"'{present[0]}', '{present[1]}'.*\"tiers\": \[\.\.\.\]"):
        read("TextGrid", short_textgrid(*present))
    with pytest.raises(ManifestError, match=f"no interval tier named 'carl'. It has '{present[0]}'"):
        read("TextGrid", short_textgrid(*present), ["carl"])
