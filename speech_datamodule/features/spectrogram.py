"""Linear and mel spectrograms, with the usual settings of speech synthesis."""

import dataclasses
import functools
from typing import Literal

import torch

from speech_datamodule.config.options import Options
from speech_datamodule.util.errors import RowError

_HIFIGAN_POWER_OFFSET = 1e-9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spectrogram(Options):
    """Sets how `TextToSpeechDataModule` computes spectrograms from audio.

    The window is Hann's. The hop and the sample rate are the DataModule's `hop_length` and `sample_rate`. See
    docs/text-to-speech.md.

    Args:
        kind: `mel` gives `n_mels` bins. `linear` gives all `n_fft // 2 + 1` bins of the FFT.
        framing: `centered` puts the middle of frame t on sample t times the hop, as librosa and torchaudio do.
            `hifigan` puts it half a hop later, gives one frame for each whole hop, and adds 1e-9 to each squared
            magnitude, as HiFi-GAN does.
        n_fft: The size of the FFT, in samples.
        win_length: The length of the window, in samples. None is `n_fft`.
        n_mels: The number of mel filters.
        f_min: The lower edge of the lowest filter, in Hz.
        f_max: The upper edge of the highest filter, in Hz. None is the Nyquist frequency.
        mel_scale: The mel scale. `slaney` filters are normalised to equal area, and `htk` filters are not normalised.
        power: The exponent of the magnitudes: 1 gives a magnitude spectrogram, and 2 a power spectrogram.
        log: The logarithm that is taken last. `ln` is the natural one, and `none` takes no logarithm.
        floor: Smaller values are raised to this before the logarithm.

    Example:
        spectrogram = Spectrogram(n_mels=100, f_max=8000, log="log10")
        data = TextToSpeechDataModule(root="corpus", train="train_en", spectrogram=spectrogram)
    """

    key = "data.spectrogram"

    kind: Literal["mel", "linear"] = "mel"
    framing: Literal["centered", "hifigan"] = "centered"
    n_fft: int = 1024
    win_length: int | None = None
    n_mels: int = 80
    f_min: float = 0.0
    f_max: float | None = None
    mel_scale: Literal["slaney", "htk"] = "slaney"
    power: float = 1.0
    log: Literal["ln", "log10", "none"] = "ln"
    floor: float = 1e-5

    def check(self) -> None:
        self.require_positive("n_fft", "win_length", "n_mels", "power", "floor")
        self.require("win_length", (self.win_length or 0) <= self.n_fft, "n_fft or less")
        self.require("f_min", 0 <= self.f_min < (self.f_max or float("inf")), "a frequency below f_max")

    @property
    def feature_size(self) -> int:
        return self.n_mels if self.kind == "mel" else self.n_fft // 2 + 1

    def __call__(self, waveform: torch.Tensor, sample_rate: int, hop_length: int) -> torch.Tensor:
        """Returns the spectrogram, of shape (frames, feature_size)."""
        is_centered = self.framing == "centered"
        margin = self.n_fft // 2 if is_centered else (self.n_fft - hop_length) // 2
        if len(waveform) <= margin or len(waveform) + 2 * margin < self.n_fft:
            raise RowError("it is too short for one frame of the spectrogram. Remove the row.")
        window, filters = _tables(self, sample_rate)
        padded = torch.nn.functional.pad(waveform[None], (margin, margin), mode="reflect")[0]
        values = torch.stft(padded, self.n_fft, hop_length, len(window), window, center=False, return_complex=True)
        values = values.T.abs()
        if not is_centered:
            values.square_().add_(_HIFIGAN_POWER_OFFSET).sqrt_()
        values = values if self.power == 1 else values.pow_(self.power)
        values = values.contiguous() if filters is None else values @ filters
        if self.log == "none":
            return values
        return values.clamp_min_(self.floor).log_() if self.log == "ln" else values.clamp_min_(self.floor).log10_()


@functools.lru_cache(maxsize=8)
def _tables(options: Spectrogram, rate: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    window = torch.hann_window(options.win_length or options.n_fft, dtype=torch.float32)
    if options.kind == "linear":
        return window, None
    from torchaudio.functional import melscale_fbanks

    norm, top = "slaney" if options.mel_scale == "slaney" else None, options.f_max or rate / 2
    return window, melscale_fbanks(
        options.n_fft // 2 + 1, options.f_min, top, options.n_mels, rate, norm, options.mel_scale
    ).float()
