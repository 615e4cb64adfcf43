"""What a model of audio receives."""

import dataclasses

from torch import Tensor

from speech_datamodule.frontend.batch import SpeechBatch


@dataclasses.dataclass(kw_only=True, eq=False)
class AudioBatch(SpeechBatch):
    """`inputs` is (B, samples), (B, channels, samples) or (B, T, F), padded with 0.

    `starts` is each crop's first sample in its row, and `sample_lengths` its number of samples. `audio` has the same
    samples of each column in `data.columns`, untouched by the front end. `frame_labels` is padded with -100.
    """

    starts: Tensor
    sample_lengths: Tensor
    audio: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    labels: Tensor | None = None
    frame_labels: Tensor | None = None
    frame_label_lengths: Tensor | None = None
