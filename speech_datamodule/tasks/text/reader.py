"""Opens text splits as tables. It binarizes raw text as it does so, and so it also holds the tokenizers."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from speech_datamodule.config.source import Source
from speech_datamodule.corpus.config import RunConfig
from speech_datamodule.corpus.reader import Reader
from speech_datamodule.corpus.stages import stage
from speech_datamodule.pipeline import text_checks, tokenizing, unknown_tokens
from speech_datamodule.pipeline.tokenizers import Tokenizers, Use
from speech_datamodule.pipeline.tokenizing import TokenizerSource
from speech_datamodule.storage.indexed import IndexedSequences
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.tasks.text.files import Side, TextSplit, TextTable, find_dictionary, find_text_splits
from speech_datamodule.text.binarizing import binarize
from speech_datamodule.text.blocks import file_lines
from speech_datamodule.text.cached_training import digest_of_texts
from speech_datamodule.text.coverage import Coverage, measure_coverage
from speech_datamodule.text.options import TokenizerOptions
from speech_datamodule.text.protocol import TokenizerLike, fingerprint
from speech_datamodule.text.sentences import Texts
from speech_datamodule.text.unicode_steps import in_language
from speech_datamodule.util.cache import digest, file_version
from speech_datamodule.util.errors import SettingsError
from speech_datamodule.util.parallel import usable_cores
from speech_datamodule.util.textfile import reading
from speech_datamodule.util.urls import is_url

TOKENIZERS = ("tokenizer", "source_tokenizer")


class TextReader(Reader, Tokenizers):
    """`sources` has what each of the `TOKENIZERS` is made from. The one for sources may be left out."""

    def __init__(
        self, config: RunConfig, sources: Mapping[str, TokenizerSource], pairs: list[str], *, alignments: bool
    ) -> None:
        super().__init__(config)
        if any(source != Source(key, name=key) for key, source in self.sources.items()):
            raise SettingsError("Text has no columns to choose from, so its splits cannot be a Source. Give names.")
        if self.paths.root_url or any(map(is_url, self.sources)):
            raise SettingsError("Text is memory-mapped, so it cannot be read by URL. Copy it to a local folder.")
        self._sources = sources
        self._pairs = pairs
        self._alignments = alignments

    def tables_of(self, key: str) -> list[Table]:
        return [self.stages.once(("table", one.name), functools.partial(self._open, one)) for one in self._files(key)]

    def names(self, role: str) -> list[str]:
        return [split.name for split in self._files_of_role(role)]

    def make_assets(self) -> None:
        for name in TOKENIZERS:
            self.tokenizer_asset(name)

    @stage
    def tokenizer(self, name: str) -> TokenizerLike:
        """`name` is one of `TOKENIZERS`."""
        source = self._sources.get(name, self._sources["tokenizer"])
        return tokenizing.tokenizer_of(self.tokenizer_asset(name), source)

    def tokenizer_asset(self, name: str) -> dict[str, Any]:
        def make() -> dict[str, Any]:
            source, has_own = self._sources.get(name, self._sources["tokenizer"]), "source_tokenizer" in self._sources
            splits = next(filter(None, map(self._files_of_role, self.splits)), [])
            sources, targets = [split.source for split in splits if split.source], [split.target for split in splits]
            sides = (sources or targets) if name == "source_tokenizer" else targets
            counted_sides = sides
            if isinstance(source, TokenizerOptions) and source.trains and any(side.is_binarized for side in sides):
                source = dataclasses.replace(
                    source, dictionary=find_dictionary([side for side in sides if side.is_binarized])
                )
            elif not has_own:
                sides, counted_sides = sources + targets, targets

            def texts() -> Sequence[Texts]:
                self.require("train")
                return [
                    Texts.of_file(side.path, side.language, own_rows=side in counted_sides)
                    for side in dict.fromkeys(sides)
                    if not side.is_binarized
                ]

            asset = tokenizing.make_tokenizer_asset(source, texts, self, is_source=name == "source_tokenizer")
            if "special_ids" in asset and self._has_added_end_token(sides, tokenizing.tokenizer_of(asset, source)):
                del asset["special_ids"]
            return asset

        return self.assets.get(name, make)

    def _has_added_end_token(self, sides: Sequence[Side], tokenizer: TokenizerLike) -> bool:
        """Earlier releases ended binarized text with an id of their own, even if the model had `<sos/eos>`."""
        for side in sides:
            if side.is_binarized:
                sequences = self._sequences("target", side)
                if len(sequences) and (sequences[0][-1:] >= tokenizer.vocab_size).any():
                    return True
        return False

    def coverage(self, most: int = text_checks.MOST_LINES) -> dict[str, Coverage]:
        """Measures the first `most` lines of each raw text file."""

        def measure(side: Side, tokenizer: TokenizerLike) -> Coverage:
            lines = file_lines(side.path)
            texts = (in_language(line, side.language) for line in itertools.islice(lines, most))
            coverage = measure_coverage(tokenizer, texts)
            has_more = next(lines, None) is not None
            return dataclasses.replace(coverage, sample=f"its first {most:,} lines" if has_more else None)

        return {
            side.path.name: measure(side, self.tokenizer(name))
            for role in self.splits
            for split in self._files_of_role(role)
            for side, name in ((split.source, "source_tokenizer"), (split.target, "tokenizer"))
            if side and not side.is_binarized
        }

    def unknown_rows(self, corpus: Corpus, use: Use) -> list[unknown_tokens.UnknownRows]:
        """Looks at raw text only. Whoever binarized the rest chose its unknown tokens."""
        found = []
        for table in corpus.tables:
            assert isinstance(table, TextTable)
            for side, name in (("source", "source_tokenizer"), ("target", "tokenizer")):
                ids = table.sides.get(side)
                if ids is None or ids.data == table.origins[side]:
                    continue
                tokenizer = functools.partial(self.tokenizer, name)
                source = self._sources.get(name, self._sources["tokenizer"])
                if unknown_tokens.is_counted(self, table, source, tokenizer, use == "training"):
                    found.append(unknown_tokens.in_file(table, table.origins[side], ids, tokenizer(), self))
        return found

    def _files(self, split: str) -> list[TextSplit]:
        find = functools.partial(find_text_splits, split, self.paths.root, self._pairs)
        return self.stages.once(("files", split), lambda: find(wants_alignments=self._alignments))

    def _files_of_role(self, role: str) -> list[TextSplit]:
        return [files for split in self.splits[role] for files in self._files(split)]

    def _open(self, split: TextSplit) -> TextTable:
        sides = {name: side for name in ("source", "target", "alignments") if (side := getattr(split, name))}
        return TextTable(
            split.name,
            {name: self._sequences(name, side) for name, side in sides.items()},
            {name: Path(f"{side.path}.bin") if side.is_binarized else side.path for name, side in sides.items()},
            {f"{name}_language": side.language for name, side in sides.items()},
            self.config.cache,
        )

    def _sequences(self, name: str, side: Side) -> IndexedSequences:
        if side.is_binarized:
            return IndexedSequences(Path(f"{side.path}.idx"), Path(f"{side.path}.bin"))
        options: dict[str, Any] = {"kind": "alignments"}
        with reading(side.path):
            key = [file_version(side.path)]
        if name != "alignments":
            asset = "source_tokenizer" if name == "source" else "tokenizer"
            options = {"model": self.tokenizer(asset), "language": side.language}
            key += [digest(self.tokenizer_asset(asset)), fingerprint(options["model"]), side.language]
            code = tokenizing.users_code(options["model"])
            if code:
                key.append(digest_of_texts(str(code(line)) for line in file_lines(side.path)))
        index, data = self.config.cache.files(
            "text",
            key,
            (".idx", ".bin"),
            lambda stem: binarize(side.path, stem, workers=min(usable_cores(), 8), **options),
        )
        return IndexedSequences(index, data, is_cached=True)
