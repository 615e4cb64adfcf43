"""Writes docs/api.md, docs/configuration.md and Hydra's configs from the public names and the typed config.

python scripts/make_reference.py [--check]

Each page keeps its introduction, down to the marker. It is an error if a docstring lacks an argument or an example.
"""

import argparse
import dataclasses
import inspect
import re
import sys
import textwrap
from pathlib import Path

import docstring_parser
from make_configs import DATAMODULES, config_files

import speech_datamodule
from speech_datamodule.corpus.config import WINDOWS, RunConfig
from speech_datamodule.features.specaugment import PRESETS, UNSET
from speech_datamodule.frontend.config import FrontEndConfig
from speech_datamodule.lightning.datamodules.base import BaseDataModule

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARKER = "<!-- scripts/make_reference.py writes the rest of this page from the docstrings. Edit those instead. -->"
EVERY_BATCH = """\
Every batch is a dataclass with `len()`, `pin_memory()` and `to(device)`. Give `self.log` a `batch_size=len(batch)`.
In shapes, B is the number of rows, T of frames, and F of bins. All batches have these fields:"""

SECTIONS = {
    "DataModules": [*DATAMODULES, "compose_datamodule", "demo_corpus"],
    "Batches": ["SpeechToTextBatch", "ChatBatch", "ChunkBatch", "AudioBatch", "TextToSpeechBatch", "TextBatch"],
    "Reading data": ["Source", "Join", "Segments", "Manifest", "Remote", "read_manifest", "read_kaldi_matrix"],
    "Planning and loading": ["Batching", "Filter", "Mixing", "Partner", "Loader", "BadRows"],
    "Cutting audio": ["Windows", "LongForm", "Chunks", "Crop", "FrameLabels", "Activity"],
    "Features": ["Fbank", "Waveform", "WhisperLogMel", "NemoLogMel", "Spectrogram", "Normalize", "Deltas"],
    "Augmentation": ["SpecAugment", "Speed", "Gain", "Noise", "Reverb", "BandLimit", "MuLaw", "OneOf", "OnWaveform"],
    "Text": ["TokenizerOptions", "AudioTokens", "Tokenizer", "train_tokenizer", "Dictionary", "binarize"],
    "Your own task": [
        "Task",
        "Row",
        "Clip",
        "Segment",
        "Draw",
        "Split",
        "Planner",
        "Report",
        "pad",
        "concatenate",
        "assert_exact",
    ],
    "Callbacks and tools": ["PredictionWriter", "DataMonitor", "find_max_batch", "replay", "normalize"],
    "Other training loops": ["TransformersMixin"],
    "Errors": ["DataError", "RowError"],
}
# An option class's heading is its config key, unless it shares that key or has none.
HEADINGS = {
    "Fbank": "data/features=fbank",
    "Waveform": "data/features=waveform",
    "WhisperLogMel": "data/features=whisper",
    "NemoLogMel": "data/features=nemo",
    "Source": "A source",
    "Deltas": "Deltas",
    "OneOf": "OneOf",
    "OnWaveform": "OnWaveform",
}
# Users are handed these, and never construct them.
HANDED_OUT = {*SECTIONS["Batches"], *SECTIONS["Errors"], "Task", "Row", "Clip", "Segment", "Draw", "Split", "Planner"}

SHARED = {name: one.description for name, one in (FrontEndConfig.settings | {"windows": WINDOWS}).items()}
COMMON = [name for name in RunConfig.settings if name != "mixing"]
PUBLIC = {name: getattr(speech_datamodule, name) for name in speech_datamodule.__all__}
OPTION_HEADINGS = {
    name: HEADINGS.get(name, PUBLIC[name].key)
    for names in SECTIONS.values()
    for name in names
    if issubclass(PUBLIC[name] if inspect.isclass(PUBLIC[name]) else object, speech_datamodule.config.options.Options)
}


@dataclasses.dataclass
class Docstring:
    description: str
    arguments: dict[str, str]
    attributes: dict[str, str]
    outcomes: list[str]
    members: list[str]
    example: str


def read_docstring(thing, name):
    text, _, example = (inspect.getdoc(thing) or "").partition("\n\nExample:\n")
    if not text:
        raise ValueError(f"{name} has no docstring.")
    listed = re.search(r"^Members: (.*?)\.$", text, re.MULTILINE | re.DOTALL)
    parsed = docstring_parser.google.parse(text.replace(listed[0], "") if listed else text)
    entries = {"param": {}, "attribute": {}}
    for entry in parsed.params:
        entries[entry.args[0]][entry.arg_name.lstrip("*")] = entry.description
    outcomes = [f"**Returns:** {entry.description}" for entry in parsed.many_returns]
    outcomes += [f"**Raises** `{entry.type_name}`: {entry.description}" for entry in parsed.raises]
    members = re.findall(r"`(\w+)`", listed[1]) if listed else []
    description = re.sub(r"\n{3,}", "\n\n", parsed.description.strip())
    return Docstring(description, entries["param"], entries["attribute"], outcomes, members, textwrap.dedent(example))


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def place_of(name):
    """Each public name is described once: an option class beside its keys, and any other in the API."""
    if name in OPTION_HEADINGS:
        return f"configuration.md#{anchor(OPTION_HEADINGS[name])}"
    return f"api.md#{anchor(name)}"


def with_links(text, *, to_options=False):
    """Turns the pages and the public classes that a docstring names into links."""

    def link_to_class(match):
        if match[1] not in PUBLIC:
            return match[0]
        this_page = "configuration.md" if to_options else "api.md"
        return f"[{match[0]}]({place_of(match[1]).removeprefix(this_page)})"

    def link_to_page(match):
        title = (DOCS / match[1]).read_text().partition("\n")[0].removeprefix("# ")
        return f"[{title}]({match[1]}{match[2] or ''})"

    return re.sub(r"docs/([\w-]+\.md)(#[\w-]+)?", link_to_page, re.sub(r"`([A-Z]\w+)`", link_to_class, text))


def table(header, rows):
    def cell(text):
        # The two kinds of Markdown escape a bar inside backticks in different ways, but agree on HTML.
        def as_html(code):
            plain = code[1].replace("&", "&amp;").replace("<", "&lt;").replace("|", "&#124;").replace("_", "&#95;")
            return f"<code>{plain}</code>" if "|" in code[1] else code[0]

        return " ".join(re.sub(r"`([^`]*)`", as_html, str(text)).split())

    lines = [f"| {' | '.join(map(cell, row))} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]]) if rows else ""


def parameters_of(thing):
    if dataclasses.is_dataclass(thing):
        thing = thing.__init__
    return {name: one for name, one in inspect.signature(thing).parameters.items() if name != "self"}


def default_of(owner, parameter):
    value = parameter.default
    if value is parameter.empty:
        return "" if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) else "required"
    if value is UNSET:
        value = None
    for field in dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ():
        if field.name == parameter.name and field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
    return f"`{list(value) if isinstance(value, tuple) else value!r}`".replace("'", '"')


def argument_rows(thing, name):
    """Each argument's default and meaning, by its name."""
    described, parameters = read_docstring(thing, name).arguments, parameters_of(thing)
    if differing := described.keys() ^ parameters.keys():
        raise ValueError(f"The docstring and the signature of {name} differ in: {', '.join(sorted(differing))}.")
    return {key: [f"`{key}`", default_of(thing, one), described[key]] for key, one in parameters.items()}


def call_of(thing, name):
    """The signature with no types or defaults, which the table has."""
    bare = [one.replace(annotation=one.empty, default=one.empty) for one in parameters_of(thing).values()]
    return f"`{name}{inspect.Signature(bare)}`"


def describe_call(thing, name):
    docstring, rows = read_docstring(thing, name), argument_rows(thing, name)
    return [docstring.description, table(["Argument", "Default", "Meaning"], rows.values()), *docstring.outcomes]


def attribute_table(meanings):
    return table(["Attribute", "Meaning"], [[f"`{name}`", text] for name, text in meanings.items()])


def common_batch_fields():
    """The meaning of each field that every batch has."""
    first, *others = [read_docstring(PUBLIC[name], name).attributes for name in SECTIONS["Batches"]]
    return {name: text for name, text in first.items() if all(other.get(name) == text for other in others)}


def describe_members(cls, docstring):
    values, methods = dict(docstring.attributes), []
    if cls.__name__ in SECTIONS["Batches"]:
        for name in common_batch_fields():
            del values[name]
    for name in docstring.members:
        if inspect.isroutine(member := getattr(cls, name, None)) and not hasattr(member, "attrname"):
            methods += [f"#### {call_of(member, name)}", *describe_call(member, f"{cls.__name__}.{name}")]
        elif name not in values:
            if not hasattr(member, "__get__"):
                raise ValueError(f"The docstring of {cls.__name__} does not describe its attribute {name}.")
            values[name] = read_docstring(member, f"{cls.__name__}.{name}").description
    return [attribute_table(values), *methods]


def example_of(name):
    example = read_docstring(PUBLIC[name], name).example
    if not example:
        raise ValueError(f"The docstring of {name} has no example.")
    return f"```python\n{example}\n```"


def describe_name(name):
    docstring = read_docstring(thing := PUBLIC[name], name)
    if name in DATAMODULES:
        parts = [docstring.description, f"Its arguments are in [Configuration](configuration.md#{anchor(name)})."]
    elif name in HANDED_OUT:
        fields = {field.name for field in dataclasses.fields(thing)} if name in SECTIONS["Batches"] else set()
        if missing := {field for field in fields if not field.startswith("_")} - docstring.attributes.keys():
            raise ValueError(f"The docstring of {name} does not describe: {', '.join(sorted(missing))}.")
        parts = [docstring.description]
    else:
        parts = [call_of(thing, name), *describe_call(thing, name)]
    members = describe_members(thing, docstring)
    return [f"### {name}", *map(with_links, parts), example_of(name), *map(with_links, members)]


def api_page():
    if unplaced := PUBLIC.keys() - {name for names in SECTIONS.values() for name in names}:
        raise ValueError(f"Add these to SECTIONS in {Path(__file__).name}: {', '.join(sorted(unplaced))}.")
    contents = [
        [title, ", ".join(f"[{name}]({place_of(name)})" for name in names)] for title, names in SECTIONS.items()
    ]
    yield table(["Section", "Names"], contents)
    for title, listed in SECTIONS.items():
        names = [name for name in listed if name not in OPTION_HEADINGS]
        if not names:
            continue
        yield f"## {title}"
        if title == "DataModules":
            shared = read_docstring(BaseDataModule, "BaseDataModule")
            yield from map(with_links, ["### Every DataModule", shared.description])
            yield from map(with_links, describe_members(BaseDataModule, shared))
        if title == "Batches":
            yield from [EVERY_BATCH, attribute_table(common_batch_fields())]
        for name in names:
            yield from describe_name(name)


def key_table(rows):
    return with_links(table(["Key", "Default", "Meaning"], list(rows)), to_options=True)


def configuration_page():
    rows = {name: argument_rows(PUBLIC[name], name) for name in DATAMODULES}
    usual = rows["SpeechToTextDataModule"]
    yield from [
        "## Common keys",
        "Every DataModule takes these, under `data`.",
        key_table(usual[key] for key in COMMON),
    ]
    yield from ["## Shared keys", "Each DataModule below says which of these it takes."]
    yield key_table(usual[key] for key in SHARED if key not in COMMON)
    for name, choice in DATAMODULES.items():
        own = {key: row for key, row in rows[name].items() if row[2].split() != SHARED.get(key, "").split()}
        shared = ", ".join(f"`{key}`" for key in rows[name] if key not in COMMON and key in SHARED and key not in own)
        yield f"## {name}"
        yield f"This is `data={choice}`. Besides the keys below, it takes the [common keys](#common-keys)" + (
            f", and of the [shared keys](#shared-keys) {shared}." if shared else "."
        )
        yield key_table(own.values())
    for name, heading in OPTION_HEADINGS.items():
        summary, _, details = read_docstring(PUBLIC[name], name).description.partition("\n\n")
        yield f"## {heading}"
        yield f"{with_links(summary, to_options=True)} In Python, this is `{name}`."
        yield example_of(name)
        yield with_links(details, to_options=True)
        yield key_table(argument_rows(PUBLIC[name], name).values())
        if name == "SpecAugment":
            yield presets_table()


def presets_table():
    rows = [[f"`{value}`" for value in (name, *values)] for name, values in PRESETS.items()]
    return table(["Preset", *(f"`{option}`" for option in PRESETS["ld"]._fields)], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is out of date")
    is_check = parser.parse_args().check
    files = config_files()
    for path, parts in ((DOCS / "api.md", api_page()), (DOCS / "configuration.md", configuration_page())):
        introduction = path.read_text().partition(MARKER)[0]
        files[path] = introduction + "\n\n".join([MARKER, *filter(None, parts)]) + "\n"
    for path, text in files.items():
        if not is_check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path} is out of date. Run `python scripts/make_reference.py`.")


if __name__ == "__main__":
    main()
