"""First and second differences along time."""

import dataclasses

import torch

from speech_datamodule.config.options import Options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Deltas(Options):
    """Appends deltas and delta-deltas to the features, which triples their width.

    In a config, this is `data.transforms=[deltas]`. The delta-deltas are the deltas of the deltas, so in the first and
    last frames they differ from those of Kaldi's `add-deltas`.

    Args:
        win_length: The number of frames that each delta is computed from, centred on its own frame. The first and last
            frames are repeated to fill the window.

    Example:
        data = SpeechToTextDataModule(root="corpus", train="train_en", transforms=[Deltas()])
    """

    key = "data.transforms.deltas"

    win_length: int = 5

    def check(self) -> None:
        self.require("win_length", self.win_length >= 3, "3 or more")

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        first = self._slope(features)
        return torch.cat([features, first, self._slope(first)], dim=1)

    def _slope(self, values: torch.Tensor) -> torch.Tensor:
        reach, frames = (self.win_length - 1) // 2, len(values)
        padded = torch.cat([values[:1].expand(reach, -1), values, values[-1:].expand(reach, -1)])
        scale = 2 * sum(step**2 for step in range(1, reach + 1))
        slope = torch.zeros_like(values)
        for step in range(1, reach + 1):
            slope.add_(padded[reach + step :][:frames] - padded[reach - step :][:frames], alpha=step / scale)
        return slope
