"""A Trainer on torch's `meta` device, which has no values: whatever would wait for a GPU's results raises there."""

import warnings

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.jobs import trainer


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


class OnMeta(SingleDeviceStrategy):
    def __init__(self):
        super().__init__("meta", accelerator=AnyDevice())

    def reduce(self, tensor, *args, **kwargs):
        """Lightning reads the sum of a loader's lengths when it sets it up. With 0, it only warns."""
        return 0

    def teardown(self):
        """The model has no values to move back."""


def meta_trainer(**options):
    warnings.filterwarnings("ignore", "Total length of")
    return trainer(accelerator="auto", strategy=OnMeta(), inference_mode=False, **options)


class Operations(TorchDispatchMode):
    """Records each copy to `meta` as (source, whether it blocks), and the names of all operations."""

    def __init__(self):
        super().__init__()
        self.copies, self.names = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.name()
        self.names.append(name)
        if torch.is_tensor(result) and result.is_meta:
            if name == "aten::_to_copy" and args[0].is_cpu:
                self.copies.append((args[0], not kwargs.get("non_blocking")))
            elif name == "aten::copy_" and args[1].is_cpu:
                self.copies.append((args[1], not any(args[2:])))
            elif name == "aten::index.Tensor":
                self.copies += [(index, True) for index in args[1] if index is not None and index.is_cpu]
        return result


class Literals(TorchFunctionMode):
    """Counts calls such as `torch.tensor([1], device="meta")`. Each is a blocking copy that `Operations` cannot see."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and result.is_meta:
            self.count += 1
        return result
