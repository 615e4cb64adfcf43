"""A batch's `inputs`, allocated once and filled in place."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from speech_datamodule import native
from speech_datamodule.corpus.lengths import step_seconds
from speech_datamodule.corpus.rows import SpeechRows
from speech_datamodule.corpus.wav_batch import WavBatch, WavReader
from speech_datamodule.features.chain import FeatureChain
from speech_datamodule.features.contracts import Waveform
from speech_datamodule.features.normalize import FEATURE_VARIANCE_FLOOR, Normalize, Statistics
from speech_datamodule.features.specaugment import SpecAugment
from speech_datamodule.frontend.augmenting import Augmenter
from speech_datamodule.plan.batching import Batching
from speech_datamodule.storage.locations import Locator
from speech_datamodule.storage.stored_batch import Finishing, read_chunks
from speech_datamodule.util.errors import RowError, SettingsError
from speech_datamodule.util.rng import Draw
from speech_datamodule.workers.containers import DeviceFeatures, LazyInput
from speech_datamodule.workers.padding import allocate

# A row that declares more frames than this is checked against its file before a batch is allocated for it.
_MOST_TRUSTED_FRAMES = 20_000
# Manifests round lengths, so a row may pass `most_seconds` by this much. That end is cut off.
_ROUNDING_SECONDS = 0.1
_BY_UTTERANCE = Normalize(mode="utterance")


@dataclasses.dataclass(slots=True)
class SpeechItem(LazyInput):
    """A row that is known to be good. `chain` is still to be run on `values`, unless it is None.

    Finished `values` are longer than `shape` says if they end in silence that pads them.
    """

    inputs: "SpeechInputs"
    row: int
    shape: tuple[int, ...]
    values: np.ndarray
    chain: FeatureChain | None
    draw: Draw
    speaker: Statistics | None
    # The length of the signal after augmentation.
    seconds: float = 0.0

    def __len__(self) -> int:
        return self.shape[0]

    def padded(self, items: Sequence[Any]) -> torch.Tensor | DeviceFeatures:
        return self.inputs.padded(items)

    def concatenated(self, items: Sequence[Any]) -> torch.Tensor:
        return self.inputs.concatenated(items)


class PaddedRows(NamedTuple):
    """A padded batch, with each row's steps in it, and the samples that were read of it."""

    drawn: list[tuple[int, Draw]]
    inputs: Any
    lengths: np.ndarray
    samples: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeechInputs:
    """There is a chain for each table. `width` is that of the extracted features, which all rows must share."""

    rows: SpeechRows
    chains: Sequence[FeatureChain]
    width: int | None
    batching: Batching
    speaker_statistics: Callable[[int], Statistics] | None = None
    augmenter: Augmenter | None = None
    # By the number of a table, why any stored features in it may not be served.
    stored_refusals: Mapping[int, str] = dataclasses.field(default_factory=dict)
    audio_refusal: str | None = None
    most_seconds: float | None = None

    @property
    def reads_into_batch(self) -> bool:
        """Whether stored features may be read straight into the batch."""
        return (
            bool(self.width and native.kernels())
            and not self.augmenter
            and not self.stored_refusals
            and all(chain.works_in_place and not chain.silent_frames for chain in self.chains)
        )

    def chain(self, row: int) -> FeatureChain:
        return self.chains[self.rows.corpus.locate(row)[0]]

    def speaker(self, row: int) -> Statistics | None:
        return self.speaker_statistics(row) if self.speaker_statistics else None

    def item(self, row: int, signal: np.ndarray, draw: Draw, most_samples: int | None = None) -> SpeechItem:
        """Augments a row's signal, cuts the result to `most_samples`, and checks that it can join a batch."""
        speaker = self.speaker(row)
        signal = self.augmenter(signal, draw)[:most_samples] if self.augmenter else signal
        if signal.ndim == 1 and self.audio_refusal:
            raise SettingsError(f"{self.rows.corpus.describe(row)} is audio. {self.audio_refusal}")
        if signal.ndim == 2 and self.stored_refusals:
            refusal = self.stored_refusals.get(self.rows.corpus.locate(row)[0])
            if refusal:
                raise SettingsError(refusal)
        try:
            if self.most_seconds:
                signal = self._within_limit(row, signal, self.most_seconds)
            item = self._item(row, signal, draw, speaker)
        except RowError as error:
            raise RowError(f"{self.rows.location(row)}: {error}") from error
        item.seconds = len(signal) / self._rate_of(signal)
        return item

    def _rate_of(self, signal: np.ndarray) -> float:
        return self.rows.extractor.sample_rate if signal.ndim == 1 else 1 / step_seconds(self.rows.extractor)

    def _within_limit(self, row: int, signal: np.ndarray, most: float) -> np.ndarray:
        """Deals with a row that is longer than its manifest says. The plan has dealt with any other."""
        rate = self._rate_of(signal)
        seconds = len(signal) / rate
        if seconds <= most or self.rows.declared_seconds(*self.rows.corpus.locate(row)) > most + 1e-6:
            return signal
        if seconds > most + _ROUNDING_SECONDS:
            raise RowError(
                f"it lasts {seconds:.2f} s, which is more than its manifest says and than "
                f"data.batching.pad_to_seconds={most:g}. Correct its length in the manifest."
            )
        return signal[: round(most * rate)]

    def _item(self, row: int, signal: np.ndarray, draw: Draw, speaker: Statistics | None) -> SpeechItem:
        chain = self.chain(row)
        width = signal.shape[1] if signal.ndim == 2 else getattr(chain.extractor, "feature_size", None)
        if width != self.width:
            for locator in self.rows.locators:
                locator.known.doubt_samples()
            raise RowError(f"it gives {width} bins, but the corpus has {self.width}. Use one kind of features.")
        if chain.works_in_place:
            shape = chain.extracted_shape(signal)
            chain.require_steps(shape[0])
            return SpeechItem(self, row, shape, signal, chain, draw, speaker)
        values, steps = chain.compute_with_length(signal, draw, speaker)
        return SpeechItem(self, row, (steps, *values.shape[1:]), values, None, draw, speaker)

    def finished(self, row: int, signal: np.ndarray, draw: Draw) -> np.ndarray:
        """Returns one row's input, outside any batch. The signal may be overwritten."""
        item = self.item(row, signal, draw)
        return item.chain.compute(item.values, draw, item.speaker) if item.chain else item.values

    @property
    def step_seconds(self) -> float:
        return step_seconds(self.rows.extractor) * self.chains[0].stack

    def step_shape(self) -> tuple[int, ...]:
        """The shape of one step of the model's input."""
        return () if self.width is None else (self.chains[0].output_width(self.width),)

    def padded_steps(self, longest: int) -> int:
        return self.batching.padded_steps(longest, self.step_seconds)

    def batch_steps(self, items: Sequence[SpeechItem]) -> int:
        """Returns the length that these are padded to. A pack was planned by its sum, so it may not fit."""
        steps = self.padded_steps(max(item.shape[0] for item in items))
        cap = self.batching.seconds_cap
        seconds = steps * self.step_seconds
        if self.batching.packed and cap and len(items) > 1 and seconds > cap / len(items) + _ROUNDING_SECONDS:
            raise SettingsError(
                f"pad would make {len(items) * seconds:.0f} s of a pack, which exceeds data.batching.max_seconds="
                f"{cap:g}. With data.batching.packed, give the results of row.inputs to concatenate. To pad them all "
                "the same, set max_seconds to null, and cap the packs by max_tokens."
            )
        return steps

    def padded(self, items: Sequence[SpeechItem]) -> torch.Tensor | DeviceFeatures:
        steps = self.batch_steps(items)
        inputs = allocate((len(items), steps, *items[0].shape[1:]))
        for out, item in zip(inputs.numpy(), items, strict=True):
            if item.chain is None:
                out[: len(item.values)], out[len(item.values) :] = item.values, 0
            else:
                item.chain.fill(out, item.values, item.draw, item.speaker)
        return inputs

    def concatenated(self, items: Sequence[SpeechItem]) -> torch.Tensor:
        batching = self.batching
        if batching.pad_to_seconds:
            raise SettingsError(
                "data.batching.pad_to_seconds pads each row, but these are put end to end. Set it to null. For one "
                "length, set data.batching.fixed_length=true."
            )
        total = sum(map(len, items))
        steps = total + -total % (batching.pad_to_multiple or 1)
        if batching.fixed_length and batching.seconds_cap:
            steps = max(steps, round(batching.seconds_cap / self.step_seconds))
        inputs = allocate((steps, *items[0].shape[1:]))
        values = inputs.numpy()
        start = 0
        for item in items:
            out = values[start : start + len(item)]
            start += len(item)
            if item.chain is None:
                out[:] = item.values[: len(item)]
            else:
                item.chain.fill(out, item.values, item.draw, item.speaker)
        values[total:] = 0
        return inputs

    @functools.cached_property
    def wav_reader(self) -> WavReader:
        return WavReader(self.rows)

    def from_wavs(self, wavs: WavBatch, drawn: list[tuple[int, Draw]], *, longest_first: bool) -> PaddedRows:
        """Any row that `wavs` lacks is read whole, in the usual way. A bad row raises `RowError`."""
        if self._is_plain_waveform and wavs.counts.all():
            order = np.argsort(-wavs.counts, kind="stable") if longest_first else np.arange(len(drawn))
            inputs = allocate((len(drawn), self.padded_steps(int(wavs.counts.max()))))
            wavs.widen(order, inputs.numpy())
            lengths = wavs.counts[order]
            return PaddedRows([drawn[place] for place in order.tolist()], inputs, lengths, lengths.copy())
        # All are read first, so that a bad row is found before any is worked on.
        pairs = zip(drawn, wavs.signals(), strict=True)
        signals = [self.rows.read(*one) if signal is None else signal for one, signal in pairs]
        items = [
            (self.item(row, signal, draw), len(signal)) for (row, draw), signal in zip(drawn, signals, strict=True)
        ]
        if longest_first:
            items.sort(key=lambda pair: -len(pair[0]))
        sizes = np.array([(len(item), samples) for item, samples in items], np.int64).T.copy()
        return PaddedRows(
            [(item.row, item.draw) for item, _ in items], self.padded([item for item, _ in items]), *sizes
        )

    @functools.cached_property
    def _is_plain_waveform(self) -> bool:
        """Whether a row's input is just its samples."""
        is_changed = self.augmenter or self.audio_refusal or self.most_seconds
        is_chain_empty = all(
            type(chain.extractor) is Waveform and chain.stack == 1 and not chain.steps for chain in self.chains
        )
        return type(self) is SpeechInputs and is_chain_empty and not is_changed

    def stored_places(self, rows: np.ndarray) -> tuple[list[tuple[Locator, str]], np.ndarray] | None:
        return self.rows.stored_places(rows, self.width) if self.width and self.reads_into_batch else None

    def read_directly(
        self,
        files: Sequence[tuple[Locator, str]],
        chunks: np.ndarray,
        lengths: list[int],
        draws: Iterable[tuple[int, Draw]],
    ) -> torch.Tensor | None:
        """Reads stored features straight into a batch, repeating short rows up to `lengths`.

        Returns None if any row does not match its declared shape.
        """
        if not self.width or max(lengths) > _MOST_TRUSTED_FRAMES:
            return None
        inputs, read = allocate((len(chunks), self.padded_steps(max(lengths)), self.width)), chunks[:, 4].tolist()
        values, drawn = inputs.numpy(), list(draws)
        done, finishing = self._done_by_reader(drawn, chunks[:, 4]) if read == lengths else (0, Finishing())
        if not read_chunks(files, chunks, values, finishing):
            return None
        if read != lengths or any(chain.steps[done:] for chain in self.chains):
            for out, count, length, (row, draw) in zip(values, read, lengths, drawn, strict=True):
                if count < length:
                    out[:length] = out[np.arange(length) % count]
                self.chain(row).transform(out[:length], None, draw, self.speaker(row), done)
        return inputs

    def _done_by_reader(self, drawn: Sequence[tuple[int, Draw]], frames: np.ndarray) -> tuple[int, Finishing]:
        """Returns how many steps the C reader can do while a row is still in the CPU's cache, and their settings."""
        first = self.chains[0]
        if any(chain.steps[:1] != [_BY_UTTERANCE] for chain in self.chains):
            return 0, Finishing()
        step = first.steps[1] if len(first.steps) > 1 else None
        if (
            not isinstance(step, SpecAugment)
            or step.time_warp
            or any(other.steps[1:2] != [step] for other in self.chains)
        ):
            return 1, Finishing(FEATURE_VARIANCE_FLOOR)
        spans = step.spans(first.numbers(1, [draw for _, draw in drawn]), frames, self.width or 0)
        return 2, Finishing(FEATURE_VARIANCE_FLOOR, spans, step.mask_counts[0], step.mask_value or 0.0)
