"""Real speech in each format, with a reference decode of each clip."""

import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import soundfile
from timing import REFERENCE_DATA

SAMPLE_RATE = 16000


@dataclasses.dataclass(frozen=True)
class Format:
    title: str
    suffix: str
    clips: tuple[int, int]  # For waveforms and for features. There are fewer where the work is slow.
    seconds: tuple[int, int] = (8, 17)
    encoding: str = ""  # Options of the ffmpeg program, for a lossy format.
    rate: int = SAMPLE_RATE
    augmented: bool = False


FORMATS = {
    "flac": Format("FLAC", "flac", (120, 48)),
    "wav": Format("WAV", "wav", (240, 48)),
    "short": Format("WAV of 2 to 4 s", "wav", (800, 240), seconds=(2, 4)),
    "mp3-48k": Format("MP3, 48 kHz", "mp3", (24, 24), encoding="-b:a 64k", rate=48000),
    "mp3-16k": Format("MP3, 16 kHz", "mp3", (48, 24), encoding="-b:a 32k"),
    "opus-16k": Format("Opus, 16 kHz", "opus", (16, 16), encoding="-b:a 32k"),
    "opus-48k": Format("Opus, tagged 48 kHz", "opus", (16, 16), encoding="-b:a 32k", rate=48000),
    "m4a": Format("M4A, 16 kHz", "m4a", (24, 24), encoding="-b:a 64k"),
    "flac-augmented": Format("FLAC, augmented", "flac", (48, 48), augmented=True),
    "wav-augmented": Format("WAV, augmented", "wav", (48, 48), augmented=True),
    "zip": Format("Features in a zip", "zip", (0, 240)),
}


@dataclasses.dataclass(frozen=True)
class Corpus:
    format: Format
    folder: Path
    manifest: str
    paths: list[str]
    texts: list[str]

    def reference(self, row):
        """The samples at 16 kHz, as they were written or, for a lossy format, as the ffmpeg program decodes them."""
        if self.format.encoding:
            return np.fromfile(f"{self.paths[row]}.raw", np.float32)
        return soundfile.read(self.folder / f"{row}.wav", dtype="float32")[0]


def make_corpus(root, name, clips):
    """Writes what `root` does not hold yet."""
    # Not at the top: a contender's process imports this module before it chooses its checkout of the package.
    from long_clips import make_long_clips, read_rows, write_rows

    form = FORMATS[name]
    folder = root / "{}-clips-of-{}-to-{}".format(clips, *form.seconds)
    if not (folder / "zip.tsv").exists():
        folder.mkdir(parents=True, exist_ok=True)
        make_long_clips(REFERENCE_DATA / "prompts/train_en.tsv", folder, clips, *form.seconds)
    if form.augmented:
        write_noises_and_rooms(folder)
    manifest = folder / f"{name if form.encoding else form.suffix}.tsv"
    if not manifest.exists():
        rows = read_rows(folder / "wav.tsv")
        for row in rows:
            source = folder / row[1]
            row[1] = f"{source.stem}-{name}.{form.suffix}"
            encode(source, folder / row[1], form)
        write_rows(manifest, rows)
    rows = read_rows(manifest)
    return Corpus(form, folder, manifest.name, [str(folder / row[1]) for row in rows], [row[3] for row in rows])


def encode(source, target, form):
    ffmpeg = ["ffmpeg", "-nostdin", "-y", "-v", "error", "-i"]
    subprocess.run([*ffmpeg, source, "-ar", str(form.rate), *form.encoding.split(), target], check=True)
    subprocess.run([*ffmpeg, target, "-ar", str(SAMPLE_RATE), "-f", "f32le", f"{target}.raw"], check=True)


def write_noises_and_rooms(folder):
    """Ten noises of a minute, and ten impulse responses that fall by 60 dB in 0.5 s."""
    rng = np.random.default_rng(0)
    for name, seconds, decay in (("noises", 60, 0), ("rooms", 0.5, -3)):
        (folder / name).mkdir(exist_ok=True)
        envelope = 0.2 * 10 ** np.linspace(0, decay, int(seconds * SAMPLE_RATE))
        for number in range(10):
            samples = rng.standard_normal(len(envelope)) * envelope
            path = folder / name / f"{number}.wav"
            if not path.exists():
                soundfile.write(path, samples, SAMPLE_RATE)
