"""The batch of `AudioDataModule`."""

import dataclasses

from torch import Tensor

from speech_datamodule.workers.batch import SpeechBatch


@dataclasses.dataclass(kw_only=True, eq=False)
class AudioBatch(SpeechBatch):
    """A batch of audio or of crops of it, from `AudioDataModule`. See docs/audio.md.

    Attributes:
        ids: Each row's id.
        rows: (B,) each row's number. Rows are counted through the set's manifests in order, before filtering.
        extras: A list of the rows' values for each column in `data.extras`.
        skipped: The ids of the rows that could not be read, with `data.on_error=skip`.
        inputs: (B, samples), (B, channels, samples), or (B, T, F) with features such as `fbank`. It is padded with 0.
        input_lengths: (B,) each row's number of samples or frames in `inputs`.
        start_seconds: Where each crop or window starts in its row, in seconds, as a list.
        end_seconds: Where each window ends. It is None if the rows are not cut into windows.
        starts: (B,) where each crop starts in its row, in samples.
        sample_lengths: (B,) each crop's number of samples.
        audio: A tensor for each name in `data.columns`, with the same samples of that column. These are never
            normalised or augmented.
        labels: (B,) each row's class, or None if there are no labels. A row with no label, or with one that the
            training data lacks, has -100. For a column of lists it is (B, classes) of float32, with 1 for each of the
            row's classes.
        frame_labels: (B, frames) the labels that go with each crop, or None without `data.frame_labels`. It is padded
            with -100, which torch's losses ignore.
        frame_label_lengths: (B,) each crop's number of frame labels, or None.
        activity: (B, frames, speakers) of float32, with 1 where a speaker is active, or None without `data.activity`.
            It is padded with 0 on both axes.
        activity_lengths: (B,) each row's number of frames in `activity`, or None.
        speakers: For each row, the names of its speakers in `activity`, which are sorted. It is None without that.

    Example:
        data = AudioDataModule(root="corpus", train="train_de", crop=Crop(seconds=0.5), loader={"num_workers": 0})
        batch = next(iter(data.train_dataloader()))
        print(batch.inputs.shape, batch.starts, batch.labels)
    """

    starts: Tensor
    sample_lengths: Tensor
    end_seconds: list[float] | None = None
    audio: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    labels: Tensor | None = None
    frame_labels: Tensor | None = None
    frame_label_lengths: Tensor | None = None
    activity: Tensor | None = None
    activity_lengths: Tensor | None = None
    speakers: list[list[str | None]] | None = None
