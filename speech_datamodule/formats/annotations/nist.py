"""Reads NIST's formats, which have a segment on each line: RTTM, CTM, STM and UEM."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from speech_datamodule.formats.annotations.columns import EMPTY, TEXT, checked_part, sizes
from speech_datamodule.formats.annotations.fields import NUMBER, Fields, field_blocks, is_among, matches
from speech_datamodule.table.blocks import Part


def _words(text: str) -> pa.Array:
    return pa.array(text.split(), TEXT)


_SPEAKER = _words("SPEAKER")
_RTTM_TYPES = _words(
    "SPEAKER SPKR-INFO SEGMENT NOSCORE NO_RT_METADATA LEXEME NON-LEX NON-SPEECH FILLER EDIT IP CB A/P SU"
)
_NO_VALUE = _words("<NA> <na> NA N/A null None")

_ALTERNATIVES = _words("<ALT_BEGIN> <ALT> <ALT_END> <alt_begin> <alt> <alt_end>")
# Kaldi's silence, and the blank of NeMo's aligner.
_NO_WORD = _words("<eps> <b>")
_WORD_TYPES = _words("lex frag fp un-lex for-lex non-lex misc noscore NA <NA>")

_TAG = r"^<[^<>]*>"
_LABEL = r"^<([^<>]*,[^<>]*|[A-Za-z]?\d*|NA)>"
_SOUND = r"(?i)^<(unk|sil|silence|\w*noise|laugh|laughter|cough|breath|music|inaudible|unintelligible|foreign)>"
_GAP = _words("inter_segment_gap")
_IGNORED = _words("ignore_time_segment_in_scoring")


def read_rttm(path: Path) -> Iterator[Part]:
    shape = "SPEAKER recording channel start duration <NA> <NA> speaker <NA> <NA>"
    wrong_count = f"it has {{count}} field(s), and RTTM has 8 to 10. Write `{shape}`, with no space in a name."
    for fields in field_blocks(path):
        types = pc.ascii_upper(fields.field(0))
        is_turn = is_among(types, _SPEAKER)
        if not is_turn.all():
            fields.refuse(~is_among(types, _RTTM_TYPES), f"{{word}} is not a type of RTTM line. Write `{shape}`.")
        fields.refuse((fields.counts > 10) | (is_turn & (fields.counts < 8)), wrong_count)
        fields = fields.only(is_turn)
        fields.refuse_cut_after(8)
        start = fields.seconds(3)
        end = start + fields.seconds(4)
        _require_confidence(fields, 8, "speaker's name")
        yield checked_part(
            path,
            fields.lines,
            start,
            end,
            recording=fields.field(1),
            channel=fields.optional(2),
            speaker=fields.optional(7),
            text=fields.optional(5),
        )


def read_ctm(path: Path) -> Iterator[Part]:
    for fields in field_blocks(path):
        fields.refuse(
            fields.counts < 5,
            "it has {count} field(s), and CTM has 5 or more. Write `recording channel start duration word`.",
        )
        fields.refuse_cut_after(5)
        words = fields.field(4)
        fields.refuse(
            is_among(words, _ALTERNATIVES),
            "{word} marks alternatives, and only one of them was said. Keep that one, and remove the ALT lines.",
            4,
        )
        fields = fields.only(~is_among(words, _NO_WORD))
        start = fields.seconds(2)
        end = start + fields.seconds(3)
        _require_confidence(fields, 5, "word")
        yield checked_part(
            path,
            fields.lines,
            start,
            end,
            recording=fields.field(0),
            channel=fields.optional(1),
            speaker=_ctm_speakers(fields),
            # NeMo's aligner writes whole sentences in this way.
            text=pc.replace_substring(fields.optional(4), "<space>", " "),
        )


def read_stm(path: Path) -> Iterator[Part]:
    for fields in field_blocks(path):
        fields.refuse(
            fields.counts < 5,
            "it has {count} field(s), and STM has 5 or more. Write `recording channel speaker start end text`.",
        )
        fields.refuse_cut_after(5)
        start = fields.seconds(3)
        end = fields.seconds(4)
        speakers = fields.optional(2)
        texts = _without_labels(fields, fields.rest(5))
        is_gap = is_among(pc.ascii_lower(speakers), _GAP)
        is_ignored = is_among(pc.ascii_lower(texts), _IGNORED)
        is_kept = ~is_gap | (sizes(texts) > 0)
        yield checked_part(
            path,
            fields.lines[is_kept],
            start[is_kept],
            end[is_kept],
            recording=fields.only(is_kept).field(0),
            channel=fields.only(is_kept).optional(1),
            speaker=pc.if_else(is_gap | is_ignored, EMPTY, speakers).filter(is_kept),
            text=pc.if_else(is_ignored, EMPTY, texts).filter(is_kept),
        )


def read_uem(path: Path) -> Iterator[Part]:
    for fields in field_blocks(path):
        fields.refuse(
            fields.counts != 4, "it has {count} field(s), and UEM has 4. Write `recording channel start end`."
        )
        start = fields.seconds(2)
        end = fields.seconds(3)
        yield checked_part(path, fields.lines, start, end, recording=fields.field(0), channel=fields.optional(1))


def _require_confidence(fields: Fields, place: int, before: str) -> None:
    """Anything else in that field is likely to be the second half of the one before."""
    fields = fields.only(fields.counts > place)
    values = fields.field(place)
    is_right = is_among(values, _NO_VALUE)
    if not is_right.all():
        fields.refuse(
            ~(is_right | matches(values, f"(?i)^({NUMBER}|-?nan|-?inf)$")),
            f"field {place + 1} is {{word}}, which is not a confidence. Write a number or <NA> there, "
            f"and no space in the {before}.",
            place,
        )


def _ctm_speakers(fields: Fields) -> pa.Array:
    """NIST and NeMo write a word's type, and then its speaker. Other tools use those two fields for other things."""
    if not (fields.counts > 7).any():
        return pa.repeat(EMPTY, len(fields.lines))
    speakers = fields.field(7)
    return pc.if_else(is_among(fields.field(6), _WORD_TYPES) & ~is_among(speakers, _NO_VALUE), speakers, EMPTY)


def _without_labels(fields: Fields, texts: pa.Array) -> pa.Array:
    """STM's label, such as <o,f0,male>, is optional, and a text may begin with a tag too, such as <unk>."""
    has_bracket = pc.starts_with(texts, "<").to_numpy(zero_copy_only=False)
    if not has_bracket.any():
        return texts
    has_tag = matches(texts, _TAG)
    is_sound = matches(texts, _SOUND)
    has_label = has_tag & ~is_sound
    fields.refuse(
        ~has_tag & matches(texts, r"^<\w*,\S*$"), "the label {word} does not end. Close it with >, or remove it.", 5
    )
    if not np.all(has_label | (sizes(texts) == 0)):
        fields.refuse(
            has_label & ~matches(texts, _LABEL),
            "{word} may be a label or a part of the text, since other lines have no label. "
            "If it is text, put the empty label <> before it. If not, remove it.",
            5,
        )
    return pc.if_else(has_label, pc.replace_substring_regex(texts, _TAG + " ?", "", max_replacements=1), texts)
