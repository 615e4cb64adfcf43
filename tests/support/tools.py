"""The commands' functions, for a DataModule."""

from speech_datamodule.lightning.datamodules.settings import pipeline_of
from speech_datamodule.tools import checking, inspecting, packing


def check(data, *arguments, **options):
    return checking.check(pipeline_of(data), *arguments, **options)


def inspect(data, *arguments, **options):
    return inspecting.inspect(pipeline_of(data), *arguments, **options)


def pack(data, *arguments, **options):
    return packing.pack(pipeline_of(data), *arguments, **options)
