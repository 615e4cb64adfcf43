"""The task that serves binarized text, alone or in pairs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from speech_datamodule.pipeline import text_checks
from speech_datamodule.pipeline.planner import Planner
from speech_datamodule.pipeline.report import Report
from speech_datamodule.pipeline.row import Row
from speech_datamodule.pipeline.split import Split
from speech_datamodule.plan.results import Evaluation, Training
from speech_datamodule.table.table import Corpus
from speech_datamodule.tasks.built_in import BuiltInTask
from speech_datamodule.tasks.text.batch import TextBatch
from speech_datamodule.tasks.text.files import TextTable
from speech_datamodule.text.pretrained import adds_language
from speech_datamodule.text.protocol import TokenizerLike
from speech_datamodule.text.targets import TagPlace, Targets
from speech_datamodule.util.errors import RowError
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.batch import Usage
from speech_datamodule.workers.padding import decoder_inputs, long_tensor, pad_ids


class TextItem(NamedTuple):
    row: int
    source: np.ndarray | None
    target: np.ndarray
    alignments: np.ndarray | None


class _Tags(NamedTuple):
    """The language tokens that go before and after each text on one side of a table."""

    before: Sequence[int] = ()
    after: Sequence[int] = ()

    @property
    def length(self) -> int:
        return len(self.before) + len(self.after)

    def around(self, ids: np.ndarray) -> np.ndarray:
        if not (self.before or self.after):
            return ids
        return np.concatenate([np.array(self.before, np.int64), ids, np.array(self.after, np.int64)])


def _has_id_outside(ids: np.ndarray, vocab_size: int) -> bool:
    # As unsigned, a negative id is too large as well. On one sentence, argmax is several times quicker than max.
    unsigned = ids.view(np.uint64)
    return len(ids) > 0 and unsigned.item(unsigned.argmax()) >= vocab_size


class TextTask(BuiltInTask):
    def __init__(self, language_tag: TagPlace) -> None:
        self._language_tag = language_tag

    # Batches

    def prepare(self, split: Split) -> None:
        self._tokenizers = _tokenizers_of(split)
        self._vocab_sizes = {side: tokenizer.vocab_size for side, tokenizer in self._tokenizers.items()}
        self._tags = self._tags_of(split)
        self._multiple = split.config.batching.pad_to_multiple or 1

    def load(self, row: Row, draw: Draw) -> TextItem:
        corpus = self.fields.corpus
        number, index = corpus.locate(row.number)
        table = corpus.tables[number]
        assert isinstance(table, TextTable)
        ids = {}
        for side, sequences in table.sides.items():
            ids[side] = sequences[index].astype(np.int64)
            vocab_size = self._vocab_sizes.get(side)
            if vocab_size is not None and _has_id_outside(ids[side], vocab_size):
                raise RowError(
                    f"{table.origins[side]} has an id outside the vocabulary of {vocab_size}. "
                    "Use the dictionary that it was binarized with."
                )
        tags, pairs = self._tags[number], ids.get("alignments")
        if pairs is not None:
            if len(pairs) % 2 or (pairs.reshape(-1, 2) >= (len(ids["source"]), len(ids["target"]))).any():
                raise RowError(
                    f"{table.origins['alignments']} aligns a position past a sentence's end. Make the alignments from "
                    "the same tokens as the text."
                )
            pairs = pairs.reshape(-1, 2) + np.array([len(tags["source"].before), len(tags["target"].before)])
        source = tags["source"].around(ids["source"]) if "source" in ids else None
        return TextItem(row.number, source, tags["target"].around(ids["target"]), pairs)

    def collate(self, items: list[TextItem]) -> TextBatch:
        items.sort(key=lambda item: -len(item.target if item.source is None else item.source))
        rows, targets = [item.row for item in items], [item.target for item in items]
        tokenizer = self._tokenizers["target"]
        padded, lengths = pad_ids(targets, tokenizer.pad_id, self._multiple), long_tensor(map(len, targets))
        starts: Any = tokenizer.decoder_start_id
        if adds_language(tokenizer) and tokenizer.is_language_last:
            starts = [int(target[-1]) for target in targets]
        fields: dict[str, Any] = {}
        if sources := [item.source for item in items if item.source is not None]:
            fields["sources"] = pad_ids(sources, self._tokenizers["source"].pad_id, self._multiple)
            fields["source_lengths"] = long_tensor(map(len, sources))
        if aligned := [
            np.insert(item.alignments, 0, place, axis=1)
            for place, item in enumerate(items)
            if item.alignments is not None
        ]:
            fields["alignments"] = torch.from_numpy(np.concatenate(aligned))
        return TextBatch(
            **self.fields.common(rows),
            **fields,
            targets=padded,
            target_lengths=lengths,
            prev_output_tokens=decoder_inputs(padded, lengths, starts, tokenizer.pad_id),
            source_languages=self.fields.column("source_language", rows),
            target_languages=self.fields.column("target_language", rows),
        )

    def measure_batch(self, batch: TextBatch) -> Usage:
        return Usage(batch.rows.tolist(), batch.target_lengths.tolist(), batch.targets.shape[1], None)

    # Planning

    def plan_batches(self, split: Split, planner: Planner) -> Training | Evaluation:
        parts = []
        for table, tags in zip(split.corpus.tables, self._tags_of(split), strict=True):
            assert isinstance(table, TextTable)
            sides = [side for side in tags if side in table.sides]
            parts.append(np.max([table.sides[side].lengths.astype(np.int64) + tags[side].length for side in sides], 0))
        return planner.by_tokens(np.concatenate(parts))

    def make_report(self, split: Split) -> Report:
        return _TextReport(split)

    def _tags_of(self, split: Split) -> list[dict[str, _Tags]]:
        """Returns the tags of each table, by side. Only a pretrained translation model has any on the source side."""
        targets = Targets(split.tokenizer, "seq2seq", self._language_tag)
        split.refuse_training(text_checks.check_language_tags(targets, split.corpus))
        plain = len(targets.tokenizer.encode("")) + 1
        found = []
        for table in split.corpus.tables:
            assert isinstance(table, TextTable)
            tags = {"source": _Tags(), "target": _Tags(targets.encode("", table.value("target_language", 0))[:-plain])}
            for side, tokenizer in _tokenizers_of(split).items():
                if side in table.sides and adds_language(tokenizer):
                    text_checks.require_model_languages(tokenizer, Corpus([table]), f"{side}_language")
                    tag = [tokenizer.language_ids[table.value(f"{side}_language", 0)]]
                    tags[side] = _Tags(after=tag) if tokenizer.is_language_last else _Tags(before=tag)
            found.append(tags)
        return found


class _TextReport(Report):
    def preview(self, batch: TextBatch) -> tuple[torch.Tensor | None, str]:
        tokenizers = _tokenizers_of(self.split)
        sides = {"source": batch.sources, "target": batch.targets}
        texts = [tokenizers[side].decode(ids[0].tolist()) for side, ids in sides.items() if ids is not None]
        return None, " → ".join(texts)


def _tokenizers_of(split: Split) -> dict[str, TokenizerLike]:
    return {"source": split.source_tokenizer, "target": split.tokenizer}
