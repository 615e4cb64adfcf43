"""The settings of speech synthesis."""

from collections.abc import Mapping
from typing import Any, Literal

from speech_datamodule.config.components import function_from
from speech_datamodule.config.options import PathLike, checked
from speech_datamodule.config.settings import Group, Mark, Plain, Setting, setting
from speech_datamodule.corpus.config import PARTNERS, Partners, SpeechConfig
from speech_datamodule.features.spectrogram import Spectrogram
from speech_datamodule.plan.partners import Partner
from speech_datamodule.tasks.text_to_speech.records import Tokens
from speech_datamodule.text.phones import Blank
from speech_datamodule.util.errors import SettingsError

USUAL_HOP = 256


def _file(description: str, asset: str) -> Any:
    return setting(description, default=None, marks=Mark.ASSET_SOURCE, asset=asset)


def _tokens(given: Any) -> Tokens:
    return checked("data.tokens", function_from(given, "data.tokens"), Tokens)


class SynthesisSettings(SpeechConfig):
    stats: Plain[PathLike | None] = _file(
        "A `.npy` file with the features' means and scales. A feature whose scale is 0 is only centred. None computes "
        "them from the training set.",
        "statistics",
    )
    pitch_stats: Plain[PathLike | None] = _file(
        "The same for raw pitch. With None, pitch is served as it is.", "statistics"
    )
    energy_stats: Plain[PathLike | None] = _file(
        "The same for raw energy. With None, energy is served as it is.", "statistics"
    )
    phones: Plain[PathLike | None] = _file(
        "A file of `name id` lines that numbers the phones. None numbers those of the training set.", "phones"
    )
    speakers: Plain[PathLike | None] = _file("The same for speakers.", "speakers")
    normalize: Plain[bool | None] = setting(
        "Whether features are normalised. None does so for raw metadata, or when `stats` is given. True computes "
        "statistics for audio too.",
        default=None,
        marks=Mark.SIGNAL,
    )
    blank: Plain[Blank | Literal["auto"]] = setting(
        "Where a blank is put between tokens: after each pinyin `syllable`, after each `phone`, or `none`. `auto` is "
        "`syllable` for raw metadata, and `none` for audio.",
        default="auto",
        marks=Mark.REQUEST,
    )
    tokens: Setting[Tokens | Mapping[str, Any], Tokens] = setting(
        "Where a manifest of audio gets its tokens: the name of a column of phones, `characters`, or a function from "
        "text to symbols or ids. `auto` is the column `phones` if there is one, and otherwise `characters`.",
        default="auto",
        convert=_tokens,
        marks=Mark.COMPONENT | Mark.REQUEST,
    )
    sample_rate: Plain[int] = setting(
        "Audio is resampled to this rate. A sound file that metadata names must have it already.",
        default=22050,
        marks=Mark.SIGNAL,
    )
    hop_length: Plain[int | None] = setting(
        "The samples in a frame. Every waveform must match its frames to within one hop. None takes it from stored "
        "features and their waveforms, and is 256 for audio.",
        default=None,
    )
    spectrogram: Setting[Spectrogram | Group, Spectrogram] = setting(
        "How features are computed from audio: a `Spectrogram`, or a mapping of its options.",
        default=None,
        convert=Spectrogram.of,
        marks=Mark.SIGNAL,
    )
    waveforms: Plain[bool] = setting("Whether batches hold the waveforms. False saves reading them.", default=True)
    window_frames: Plain[int | None] = setting(
        "In training, each waveform is a random window of this many frames. None serves it whole.", default=None
    )
    partners: Setting[Partners, Mapping[str, Partner]] = PARTNERS

    def resolve(self) -> None:
        super().resolve()
        if self.partners and [(name, one.count) for name, one in self.partners.items()] != [("prompt", 1)]:
            raise SettingsError(
                "A batch of synthesis has room for one partner, which is called prompt. Give data.partners as in "
                "{prompt: {same: speaker}}, with no count. For others, write a Task."
            )
        for name in ("sample_rate", "hop_length", "window_frames"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise SettingsError(f"data.{name} is {value}. Set it to 1 or more.")
        spectrogram = self.spectrogram
        spectrogram.require(
            "f_max", (spectrogram.f_max or 0) <= self.sample_rate / 2, "half of data.sample_rate or less"
        )
        if spectrogram.framing == "hifigan":
            spectrogram.require("n_fft", spectrogram.n_fft >= (self.hop_length or USUAL_HOP), "a hop or more")
        self.filter.require_unset("it is for recognition", "ctc_subsampling")
