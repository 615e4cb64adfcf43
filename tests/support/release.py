"""Records what the package gives, through public names only, so that a release can run it.

    PYTHONPATH=<a checkout of the release> python tests/support/release.py tests/samples/release-<commit>

tests/test_release.py compares today's code with each such record. A record is never made again.
"""

import contextlib
import dataclasses
import inspect
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import soundfile
import torch
import yaml
from lightning.pytorch import LightningModule, Trainer

import speech_datamodule

WORDS = ["red", "green", "blue", "one", "two", "three", "north", "south", "little", "tall", "river"]
CHARACTERS = {"model_type": "char"}
FEW_BINS = {"num_mel_bins": 10}
SPEECH = {"train": ["en", "fr"], "val": "dev", "batching": {"max_seconds": 2.5}}
SETUPS = {
    "recognition": (
        "SpeechToTextDataModule",
        SPEECH
        | {"features": FEW_BINS, "normalize": "global", "transforms": ["deltas"], "extras": ["topic"], "seed": 3}
        | {"augment": ["speed", "gain", "noise", "reverb", "specaugment"], "mixing": {"alpha": 0.5}}
        | {"tokenizer": {"model_type": "bpe", "vocab_size": 40}, "filter": {"exclude": "exclude.txt"}},
    ),
    "waveform": (
        "SpeechToTextDataModule",
        SPEECH
        | {"features": "waveform", "targets": "ctc", "tokenizer": CHARACTERS, "on_error": "skip"}
        | {"batching": {"max_rows": 4, "order": "sorted"}, "mixing": {"weights": {"en": 0.4}}},
    ),
    "chunks": (
        "KaldiChunkDataModule",
        {"train": "kaldi", "val": "kaldi", "augment": "specaugment", "batching": {"max_rows": 6}}
        | {"chunks": {"min_frames": 10, "max_frames": 25, "repeat": 10, "window_frames": 30}},
    ),
    "synthesis": (
        "TextToSpeechDataModule",
        SPEECH | {"sample_rate": 16000, "normalize": True, "window_frames": 4, "spectrogram": {"n_mels": 12}},
    ),
    "translation": (
        "TextDataModule",
        {"train": "text", "val": "text", "pairs": "en-fr", "tokenizer": CHARACTERS, "batching": {"max_tokens": 90}},
    ),
    # The first release planned this one differently.
    "short epochs": (
        "SpeechToTextDataModule",
        SPEECH
        | {"features": FEW_BINS, "tokenizer": CHARACTERS, "batching": {"max_rows": 2}}
        | {"mixing": {"by": "speaker", "alpha": 0.5, "epoch_hours": 0.0008}},
    ),
    "crops": (
        "AudioDataModule",
        SPEECH | {"crop": {"seconds": 0.3}, "label": "topic", "augment": "gain", "batching": {"max_rows": 5}},
    ),
    "prompts": (
        "SpeechToTextDataModule",
        {"train": [{"path": "en", "where": "topic == 't0'"}, "fr"], "val": "dev", "batching": {"max_tokens": 90}}
        | {"features": FEW_BINS, "tokenizer": CHARACTERS, "prompt": "<|{topic}|>"},
    ),
}
CONFIGS = (
    *("speech_to_text", "fairseq", "kaldi_chunks", "text", "text_to_speech", "audio", "task"),
    *("demo", "demo_chunks", "demo_text"),
)
# A run that goes on from the checkpoint of "waveform" under other settings. Its state has format 2.
CONTINUED = {"batching": {"max_rows": 2, "order": "sorted"}, "on_change": "continue"}
PACKS = {"audio": ["data.train=fr"], "features": ["data.train=fr", "data.features.num_mel_bins=10"]}
SAVED_AFTER = 2


def scrambled(count, salt):
    """Numbers from -1 to 1 that no library's release can change."""
    values = (np.arange(count, dtype=np.int64) + salt * 7919) ** 2 * 48271 % 65521
    return values / 32760 - 1


def sentence(number):
    return " ".join(WORDS[(number * 5 + place * place) % len(WORDS)] for place in range(2 + number % 3))


def write_corpus():
    """Into the working folder."""
    for salt, (name, count, language) in enumerate([("en", 20, "en"), ("fr", 5, "fr"), ("dev", 5, "en")]):
        lines = ["id\taudio\tn_frames\ttgt_text\tspeaker\ttgt_lang\ttopic"]
        for index in range(count):
            frames, number = 20 + index * 7 % 41, 100 * salt + index
            samples = (6000 * scrambled(frames * 160 + 240, number)).astype(np.int16)
            soundfile.write(audio := f"{name}{index}.{'flac' if index % 2 else 'wav'}", samples, 16000)
            lines.append(
                f"{name}{index}\t{audio}\t{frames}\t{sentence(number)}\ts{index % 7}\t{language}\tt{index % 2}"
            )
        Path(f"{name}.tsv").write_text("\n".join(lines) + "\n")
    Path("exclude.txt").write_text("en3\nen11\n")
    for language, offset in (("en", 0), ("fr", 40)):
        Path(f"text.{language}").write_text("".join(f"{sentence(offset + line)}\n" for line in range(24)))
    Path("kaldi").mkdir()
    with (
        open("kaldi/feats.ark", "wb") as ark,
        open("kaldi/feats.scp", "w") as scp,
        open("kaldi/utt2spk", "w") as labels,
    ):
        for index in range(9):
            key, frames = f"s{index // 3}-{index}", 18 + 5 * index
            ark.write(f"{key} ".encode())
            print(key, f"feats.ark:{ark.tell()}", file=scp)
            print(key, key[:2], file=labels)
            ark.write(b"\0BFM " + struct.pack("<bibi", 4, frames, 4, 30))
            ark.write(scrambled(frames * 30, index).astype("<f4").tobytes())


def make(name, **changes):
    kind, options = SETUPS[name]
    return getattr(speech_datamodule, kind)(**options | changes, loader={"num_workers": 0})


def listed(value):
    """Whole numbers in full. Of each row of floats, three means that any change of a mask, crop or noise would move."""
    if not torch.is_tensor(value):
        return value
    if not value.is_floating_point():
        return value.tolist()
    rows = value.double().reshape(len(value), -1).numpy()
    means = [rows.mean(axis=1), np.abs(rows).mean(axis=1), rows @ scrambled(rows.shape[1], 1) / rows.shape[1] ** 0.5]
    return {"shape": list(value.shape), "type": str(value.dtype), "means": np.round(means, 6).tolist()}


def fields_of(batch):
    return {
        field.name: listed(getattr(batch, field.name)) for field in dataclasses.fields(batch) if field.name[0] != "_"
    }


class Model(LightningModule):
    def __init__(self, checkpoint):
        super().__init__()
        self.weight, self.checkpoint, self.seen = torch.nn.Parameter(torch.ones(())), checkpoint, []

    def training_step(self, batch, batch_index):
        self.seen.append({"epoch": self.current_epoch} | fields_of(batch))
        return self.weight * len(batch)

    def on_train_batch_end(self, *_):
        if self.checkpoint and len(self.seen) == SAVED_AFTER:
            self.trainer.save_checkpoint(self.checkpoint)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def trained(data, *, save_to=None, resume_from=None):
    """The training batches of two epochs."""
    model = Model(save_to)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    Trainer(accelerator="cpu", devices=1, max_epochs=2, **quiet).fit(model, datamodule=data, ckpt_path=resume_from)
    return model.seen


def fresh_run(name, save_to=None):
    data = make(name)
    return {
        "training": trained(data, save_to=save_to),
        "validation": [fields_of(batch) for batch in data.val_dataloader()],
        "plan on three ranks": [rows.tolist() for rows in data.plan(5, world_size=3)],
    }


def command(*arguments):
    call = [sys.executable, "-m", "speech_datamodule", *arguments]
    return subprocess.run(call, check=True, capture_output=True, text=True, timeout=150).stdout


def pack(content, output):
    command("pack", *PACKS[content], f"pack.content={content}", f"output={output}", "data.loader.num_workers=0")


def pack_contents(folder):
    """Its manifest's ids and texts, its shards' members, and the batches that it gives."""
    data = speech_datamodule.SpeechToTextDataModule(
        root=folder, train="fr", features=FEW_BINS, tokenizer=CHARACTERS, loader={"num_workers": 0}
    )
    return {
        "header": Path(folder, "fr.tsv").read_text().splitlines()[0],
        "members": {shard.name: zipfile.ZipFile(shard).namelist() for shard in sorted(Path(folder).glob("*.zip"))},
        "batches": [fields_of(batch) for batch in data.train_dataloader()],
    }


def store_text(folder):
    """Saves a tokenizer, and the text that it has binarized."""
    speech_datamodule.train_tokenizer("text.en", **CHARACTERS).save(folder / "spm")
    speech_datamodule.binarize("text.en", folder / "train.en", model=folder / "spm.model", workers=1)


def text_contents(folder):
    tokenizer = {"model": folder / "spm.model"}
    data = speech_datamodule.TextDataModule(
        root=folder, train="train", pairs="en", tokenizer=tokenizer, loader={"num_workers": 0}
    )
    return {"encoded": data.tokenizer.encode(sentence(1)), "batches": list(map(fields_of, data.train_dataloader()))}


def arguments_of(value):
    """Each argument's default."""
    parameters = inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters
    return {
        name: "required" if parameter.default is parameter.empty else repr(parameter.default)
        for name, parameter in parameters.items()
        if name != "self" and name[0] != "_" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def public_names(documented):
    """`documented` is the text of the docs, since a member that they do not name is internal."""
    names, words = {}, set(re.findall(r"`\.?(\w+)", documented))
    for name in speech_datamodule.__all__:
        value = getattr(speech_datamodule, name)
        own = [cls for cls in getattr(value, "__mro__", ()) if cls.__module__.startswith("speech_datamodule")]
        members = {member for cls in own for member in vars(cls) if member[0] != "_"} & words
        names[name] = {"arguments": arguments_of(value), "members": sorted(members - {"check", "of", "key", "files"})}
    return names


def config_keys():
    """As `--help` prints them. Where a class lives is not public."""

    def without_targets(config):
        if not isinstance(config, dict):
            return config
        return {name: without_targets(value) for name, value in config.items() if name[0] != "_"}

    def printed(arguments):
        from speech_datamodule.cli.main import main

        output, sys.argv[1:] = Path("help.yaml"), [*arguments, "--help"]
        with output.open("w") as file, contextlib.redirect_stdout(file), contextlib.suppress(SystemExit):
            main()
        return without_targets(yaml.safe_load(output.read_text()))

    calls = [["prepare", f"data={name}"] for name in CONFIGS] + [["binarize"], ["normalize"]]
    calls += [["prepare", "data/augment=[speed,gain,noise,reverb,specaugment]", "data/normalize=global"]]
    return {" ".join(arguments): printed(arguments) for arguments in calls}


def record(folder):
    docs = Path(speech_datamodule.__file__).parents[1] / "docs"
    folder.mkdir()
    with tempfile.TemporaryDirectory() as working:
        os.chdir(working)
        os.environ["XDG_CACHE_HOME"] = working
        write_corpus()
        result = {"runs": {name: fresh_run(name, folder / f"{name.replace(' ', '-')}.ckpt") for name in SETUPS}}
        continued = make("waveform", **CONTINUED)
        result["continued"] = trained(
            continued, resume_from=folder / "waveform.ckpt", save_to=folder / "continued.ckpt"
        )
        (folder / "text").mkdir()
        store_text(folder / "text")
        result["text"] = text_contents(folder / "text")
        for content in PACKS:
            pack(content, content)
            shutil.copytree(content, folder / f"pack-{content}", ignore=shutil.ignore_patterns(".*"))
        result["packs"] = {content: pack_contents(content) for content in PACKS}
        result["names"] = public_names("".join(page.read_text() for page in docs.glob("*.md")))
        result["config"] = config_keys()
    (folder / "record.json").write_text(json.dumps(result, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
