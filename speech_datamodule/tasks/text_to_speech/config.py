"""The pipeline of speech synthesis."""

from pathlib import Path
from typing import Any

from speech_datamodule.formats.readers.paddle_tts import FILES_BESIDE
from speech_datamodule.pipeline.pipeline import Pipeline, PipelineConfig
from speech_datamodule.table.table import Table
from speech_datamodule.tasks.text_to_speech.assets import SynthesisAssets
from speech_datamodule.tasks.text_to_speech.reader import SynthesisReader
from speech_datamodule.tasks.text_to_speech.settings import SynthesisSettings
from speech_datamodule.tasks.text_to_speech.task import TextToSpeech


class TextToSpeechConfig(SynthesisSettings, PipelineConfig):
    kind = "TextToSpeechDataModule"

    def make_pipeline(self) -> Pipeline:
        reader = SynthesisReader(self)
        return Pipeline(self, reader, TextToSpeech(SynthesisAssets(reader)))

    def make_assets(self, pipeline: Pipeline) -> None:
        assets = SynthesisAssets(pipeline.reader)
        assets.reader.layout()
        assets.symbols()
        assets.speakers()
        assets.statistics(pipeline.first_split())
        assets.spelling()

    def costliest(self) -> dict[str, dict[str, Any]]:
        return {"batching": {"costliest_first": "joint"}}

    def reads_only_mono_audio(self, table: Table) -> bool:
        return not table.facts.synthesis_stage

    def files_beside_pack(self, pipeline: Pipeline) -> dict[str, Path]:
        assets = SynthesisAssets(pipeline.reader)
        names = FILES_BESIDE if assets.stage == "normalised" else {}
        return {file_name: source for name, file_name in names.items() if (source := assets.file(name))}
