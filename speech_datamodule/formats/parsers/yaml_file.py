"""Reads hand-written YAML, with errors that name the line."""

import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from speech_datamodule.util.errors import ManifestError
from speech_datamodule.util.limits import MAX_YAML_VALUES
from speech_datamodule.util.textfile import numbered_lines


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        # Aliases of aliases let a few lines stand for billions of values.
        nodes = [node]
        for one in nodes:
            if isinstance(one, yaml.CollectionNode):
                nodes += itertools.chain(*one.value) if isinstance(one, yaml.MappingNode) else one.value
            if len(nodes) > MAX_YAML_VALUES:
                raise yaml.YAMLError(f"it has over the limit of {MAX_YAML_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML would keep the last of two equal keys silently.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 5e-1 as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_yaml(path: Path, loader: Any = _Loader) -> Any:
    text = "\n".join(line.rstrip() for _, line in numbered_lines(path))
    try:
        return yaml.load(text, loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or error
        raise ManifestError(f"{place}: {problem}. Fix the YAML; indent with spaces, not tabs.") from error


def read_yaml_mapping(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_yaml(path), dict):
        raise ManifestError(f"{path} is not a YAML mapping. Write one `key: value` on each line.")
    return content
