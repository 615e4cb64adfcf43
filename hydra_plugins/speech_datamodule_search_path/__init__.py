"""Lets any Hydra app use speech_datamodule's config groups. Hydra loads every package in hydra_plugins."""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class SpeechDataModuleSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="speech_datamodule", path="pkg://speech_datamodule.conf")
