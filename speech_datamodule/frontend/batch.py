"""A batch whose `inputs` come from the front end."""

import dataclasses

from torch import Tensor

from speech_datamodule.features.batched import DeviceWork
from speech_datamodule.loading.batch import Batch, Usage


@dataclasses.dataclass(kw_only=True, eq=False)
class SpeechBatch(Batch):
    inputs: Tensor
    input_lengths: Tensor
    # Where each input starts in its row. It is not a tensor, so that training in low precision cannot round it.
    start_seconds: list[float] = dataclasses.field(default_factory=list)
    # With data.features_on_device, `to` computes `inputs` from this.
    _pending: DeviceWork | None = dataclasses.field(default=None, repr=False)

    def finish_on_device(self) -> None:
        if self._pending:
            self.inputs, self._pending = self._pending.run().to(self.inputs.dtype), None

    def measure(self, step_seconds: float, time_axis: int = 1) -> Usage:
        steps = self._pending.padded_steps if self._pending else self.inputs.shape[time_axis]
        return Usage(self.rows.tolist(), self.input_lengths.tolist(), steps, step_seconds)
