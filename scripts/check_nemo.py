"""Compares data/features=nemo with NeMo's own preprocessor, on real speech.

NeMo needs an older Lightning than we do, so run this in an environment of its own:

    pip install 'nemo_toolkit[asr]' soxr && PYTHONPATH=. python scripts/check_nemo.py
"""

import sys

import numpy as np
import soundfile
import torch
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor
from timing import REFERENCE_DATA

from speech_datamodule import NemoLogMel
from speech_datamodule.features.chain import FeatureChain
from speech_datamodule.util.rng import Draw

# Our options, and the same in NeMo's names.
SETTINGS = [
    ({}, {"window_size": 0.025, "features": 80, "n_fft": 512}),
    ({"num_mel_bins": 128}, {"window_size": 0.025, "features": 128}),
    ({"num_mel_bins": 64, "frame_length_ms": 20}, {}),
    (
        {"sample_rate": 22050, "fft_size": 1024, "low_freq": 50, "high_freq": 7600, "preemphasis_coefficient": 0},
        {
            "sample_rate": 22050,
            "window_size": 0.025,
            "features": 80,
            "n_fft": 1024,
            "lowfreq": 50,
            "highfreq": 7600,
            "preemph": None,
        },
    ),
]


def main():
    clips = [
        soundfile.read(path, dtype="float32")[0] for path in sorted(REFERENCE_DATA.glob("prompts/audio/*/*.flac"))[::20]
    ]
    worst = 0.0
    for ours, theirs in SETTINGS:
        for normalize, steps in (("NA", []), ("per_feature", [NemoLogMel.usual_normalize])):
            pipeline, errors = FeatureChain(NemoLogMel(**ours), steps), []
            nemo = AudioToMelSpectrogramPreprocessor(**theirs, normalize=normalize).eval()
            for clip in clips:
                features, lengths = nemo(input_signal=torch.tensor(clip[None]), length=torch.tensor([len(clip)]))
                expected, found = features[0, :, : lengths[0]].T.numpy(), pipeline.compute(clip, Draw(0, 0, 0), None)
                assert found.shape == expected.shape, (found.shape, expected.shape)
                errors.append(np.abs(found - expected).ravel())
            errors = np.concatenate(errors)
            print(
                f"{ours}, normalize={normalize}: {len(clips)} clips, mean {errors.mean():.1e}, most {errors.max():.1e}"
            )
            worst = max(worst, errors.max() / 1e-2, errors.mean() / 1e-4)
    sys.exit("They differ by over 1e-4 in the mean, or 1e-2 at most." if worst > 1 else 0)


if __name__ == "__main__":
    main()
