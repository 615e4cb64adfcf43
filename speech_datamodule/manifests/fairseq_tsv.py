"""fairseq's speech-to-text TSV."""

from pathlib import Path

from speech_datamodule.manifests import packed
from speech_datamodule.manifests.columns import USUAL_NAMES, from_cells, with_users
from speech_datamodule.manifests.delimited import DelimitedFile, find_header
from speech_datamodule.manifests.facts import Reading
from speech_datamodule.manifests.guessing import override
from speech_datamodule.source import Manifest

REQUIRED = ("id", "audio", "n_frames")
# Our name for each optional column, and fairseq's.
OPTIONAL = {
    "text": "tgt_text",
    "speaker": "speaker",
    "label": "label",
    "source_text": "src_text",
    "source_language": "src_lang",
    "target_language": "tgt_lang",
}
_NAMES = {name: [name] for name in REQUIRED} | {name: [header] for name, header in OPTIONAL.items()}


def read_fairseq_tsv(path: Path, options: Manifest) -> Reading:
    header = find_header(path, REQUIRED, _remedy)
    if packed.VERSION_COLUMN not in header.names:
        return from_cells(DelimitedFile(path, REQUIRED, options.quoting), with_users(_NAMES, options))
    # The options describe the corpus that was packed. They apply only if another program has re-saved the pack with
    # ambiguous quotes.
    file = DelimitedFile(path, REQUIRED, "spreadsheet" if header.is_quoted else "none")
    if not header.is_quoted and file.first_doubtful_quote() is not None:
        file = DelimitedFile(path, REQUIRED, options.quoting)
    packed.require_version(file)
    return packed.with_packs_columns(file, from_cells(file, _NAMES | packed.NAMES))


def _remedy(names: list[str]) -> str:
    """A table with a `tgt_*` column is detected as fairseq's, though it may be the user's own."""
    advice = f"It is read as fairseq's TSV, which needs the columns {', '.join(REQUIRED)}. Check their spelling."
    if "audio" not in names:
        return f"{advice} For any other table, name its audio column, as in {override({'audio': 'NAME'})}."
    # The `columns` format would silently leave these as extra columns.
    needed = {ours: name for ours, name in OPTIONAL.items() if name in names and name not in USUAL_NAMES[ours]}
    return (
        f"{advice} To read it as a plain table, which needs only audio, set: "
        f"{f'data.manifest.format=columns {override(needed)}'.strip()}\n"
        f"In Python, that is manifest=Manifest(format='columns'{f', columns={needed}' if needed else ''})."
    )
