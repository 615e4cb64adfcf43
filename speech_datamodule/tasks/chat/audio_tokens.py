"""Which token stands for audio, and how many of it a clip takes."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

from speech_datamodule.config.components import function_from
from speech_datamodule.config.options import Options
from speech_datamodule.util.errors import SettingsError

_WHISPER_SHIFT = 160


@dataclasses.dataclass(frozen=True, kw_only=True)
class AudioTokens(Options):
    """Says how a clip appears among a conversation's tokens: as one token, repeated for each of the encoder's vectors.

    The length that counts is the clip's real one, after augmentation. Conversations of text alone need none of this.

    Args:
        token: The token that stands for audio. It may be any token of the vocabulary, and text never gives it.
        per_second: How many tokens a second takes. A clip's number is rounded up.
        count: In place of `per_second`, a function from a clip's number of samples, at the features' rate, to its
            number of tokens. A longer clip must not give fewer. In a config, name it with `_target_`. `qwen2_audio` is
            that model's own function.

    Example:
        audio_tokens = AudioTokens(token="<|audio|>", count=lambda samples: samples // 1280 + 1)
    """

    key = "data.audio_tokens"

    token: str | None = dataclasses.field(default=None, metadata={"secret": False})
    per_second: float | None = None
    count: Literal["qwen2_audio"] | Callable[[int], int] | dict[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", function_from(self.count, f"{self.key}.count"))
        super().__post_init__()

    def check(self) -> None:
        self.require_positive("per_second")
        self.require("count", not isinstance(self.count, dict), "a function, or a mapping with _target_")
        if self.token is None:
            self.require_unset("or set data.audio_tokens.token too", "per_second", "count")
        elif self.count is None:
            self.require("per_second", self.per_second is not None, "the number of tokens in a second of audio")
        else:
            self.require_unset("data.audio_tokens.count is set", "per_second")

    def of_clip(self, samples: int, sample_rate: int) -> int:
        if self.per_second is not None:
            return math.ceil(self._exact_rate * samples / sample_rate)
        if not callable(self.count):
            # A convolution of stride 2 rounds up, and then a pooling of stride 2 rounds down.
            return (begun_frames(samples) + 1) // 4
        count = self.count(samples)
        if not isinstance(count, numbers.Integral) or count < 0:
            raise SettingsError(f"{self.key}.count returned {count!r} for {samples} samples. Return a whole number.")
        return int(count)

    @functools.cached_property
    def _exact_rate(self) -> Fraction:
        """With floats, a whole number of tokens could come out a little over, and be rounded up."""
        assert self.per_second is not None
        return Fraction(self.per_second).limit_denominator()


def begun_frames(samples: int) -> int:
    """Qwen2-Audio counts a last frame of Whisper's features that the clip fills only in part."""
    return -(-samples // _WHISPER_SHIFT)
