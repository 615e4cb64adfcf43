"""Describes the arguments that several DataModules take, so that each description is written once."""

import inspect
import re
import textwrap
from typing import TypeVar

Class = TypeVar("Class", bound=type)

EVERY_DATAMODULE = {
    "root": "The corpus's folder or URL. Relative manifest paths start here. Paths inside a manifest are tried here, "
    "and beside the manifest. One that is a different file in each place is an error. "
    "None is the folder in which the job was launched.",
    "train": "The training data: a split's name (`dev` finds `dev.tsv`), a manifest, a corpus's folder, plain audio or "
    "a `Source`. Give several as a list, or as one string with commas. See docs/sources.md.",
    "val": "The validation data, given like `train`. Each set gets a loader of its own, and `Source([a, b])` makes one "
    "set of several manifests.",
    "test": "The test data, given like `train`. Each set gets a loader of its own.",
    "predict": "The data to predict on, given like `train`. It needs no text or labels. See docs/evaluation.md.",
    "batching": "The size, order and shape of batches: a `Batching`, or a mapping of its options.",
    "filter": "Which rows to leave out: a `Filter`, or a mapping of its options.",
    "seed": "The seed of every random choice. It must be the same on all ranks.",
    "seed_model": "Also seeds the model's random numbers, such as dropout's, at each step, from `seed`. A Trainer "
    "resumes them exactly without this, but a plain loop needs it. The `train` command turns it on.",
    "extras": "Manifest columns to pass on in `batch.extras`.",
    "on_error": "What happens at a row that cannot be read. `raise` stops the run. `skip` logs the row and goes on.",
    "bad_rows": "How many rows may be skipped, and how often a read is retried: a `BadRows`, or a mapping of its "
    "options.",
    "on_change": "What a resume does if the data or the settings have changed. `raise` stops and names the change. "
    "`continue` finishes the epoch under the new settings. `new_epoch` starts the next epoch. See docs/long-runs.md.",
    "handle_signals": "During `fit`, SIGTERM and SLURM's requeue signal wait for the end of a step and then save a "
    "checkpoint. See docs/guarantees.md.",
    "loader": "Workers, prefetching and pinning: a `Loader`, or a mapping of its options. It is the only setting that "
    "may be assigned after the DataModule is made.",
    "cache_dir": "Where tables, tokenizers, statistics and seek indexes are kept. Nothing is written beside a corpus. "
    "It is safe to delete, even during a run. None is `speech_datamodule` in `$XDG_CACHE_HOME`, or on Linux "
    "usually `~/.cache/speech_datamodule`.",
}

SOME_DATAMODULES = {
    "mixing": "How often each language or corpus is drawn: a `Mixing`, or a mapping of its options.",
    "on_leak": "What happens if a row of `val` or `test` has the same audio and span as a training row. `raise` "
    "refuses the run. `drop` leaves those rows out of training, and `keep` trains on them. See docs/evaluation.md.",
    "windows": "How long recordings are cut for prediction: a `Windows`, or a mapping of its options.",
    "manifest": "How manifests are read: a `Manifest`, or a mapping of its options.",
    "n_frames_unit": "What a TSV's `n_frames` column counts: `frames`, or `samples` at the features' sample rate. "
    "`auto` finds out from a few files' headers, once.",
    "audio_root": "A folder or URL in which relative audio paths are tried first.",
    "allow_commands": "Allows a manifest's `command |` entries, which are run through the shell, in the root. "
    "A checkpoint never turns this on.",
    "remote": "Credentials and other options for URLs: a `Remote`, or a mapping of its options.",
    "features": "What the model takes as input: an `Fbank`, `Waveform`, `WhisperLogMel` or `NemoLogMel`, a name such "
    'as `"waveform"`, or an extractor of your own. None is `Fbank`. In a config, choose with `data/features=`. '
    "See docs/features.md.",
    "normalize": 'How features are normalised: a `Normalize`, a mapping of its options, or a mode such as `"global"`. '
    "In a config, choose the mode with `data/normalize=`.",
    "transforms": 'A list of steps that follow normalising in every split: `"deltas"`, or your own. They are refused '
    "on waveforms.",
    "split_transforms": "Further lists of steps, by split. A split takes the list under its name, or else under "
    "`_train` or `_eval`, or else under `*`. An example is `data.split_transforms.dev=[deltas]`.",
    "augment": 'Augmentation for training: a step such as `SpecAugment()` or `"speed"`, or a list of steps. They run '
    "in the order given, and those on the waveform run before features are made. In a config, choose with "
    "`data/augment=`.",
    "features_on_device": "Computes features for the whole batch on the GPU, so that workers only decode. "
    "See docs/scale.md.",
}

SHARED = EVERY_DATAMODULE | SOME_DATAMODULES
_ENTRY = textwrap.TextWrapper(116, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False)


def describes_shared_arguments(cls: Class) -> Class:
    """Adds the arguments that a DataModule's docstring does not describe to the end of its `Args` section."""
    # Python drops docstrings under -OO.
    start, heading, example = inspect.cleandoc(cls.__doc__ or "").partition("\n\nExample:")
    described = re.findall(r"^    (\w+):", start, re.MULTILINE)
    entries = [
        _ENTRY.fill(f"{name}: {SHARED[name]}")
        for name in inspect.signature(cls).parameters
        if name in SHARED and name not in described
    ]
    cls.__doc__ = "\n".join([start, *entries]) + heading + example
    return cls
