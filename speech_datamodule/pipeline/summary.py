"""The description of a pipeline that `prepare` prints."""

from speech_datamodule.pipeline.pipeline import Pipeline
from speech_datamodule.text.coverage import coverage_table
from speech_datamodule.util.reporting import format_table


def summary(pipeline: Pipeline) -> str:
    reader = pipeline.reader
    rows = [[f"{role} {table.name}", len(table)] for role in reader.splits for table in reader.tables(role)]
    sections = [format_table(["split", "rows"], rows)]
    if reader.splits["train"]:
        sections += _of_training(pipeline)
    sections += _of_tokenizers(pipeline)
    of_task = pipeline.task.make_report(pipeline.first_split()).summary()
    sections += [of_task] if isinstance(of_task, str) else of_task
    return "\n\n".join([*sections, f"Cache: {pipeline.config.cache.folder}"])


def _of_training(pipeline: Pipeline) -> list[str]:
    pipeline.require_sound_plan()
    training = pipeline.training()
    draws = str(training.plan.draw_count)
    if pipeline.config.mixing.schedule:
        draws = f"up to {draws}"
    batches = f"An epoch has {draws} draws in {training.plan.batch_count} batches."
    return [training.report, "\n".join(filter(None, [training.warning, batches]))]


def _of_tokenizers(pipeline: Pipeline) -> list[str]:
    if not pipeline.tokenizers:
        return []
    coverage = pipeline.tokenizers.coverage()
    sizes = []
    if pipeline.front_end:
        sizes.append(f"Feature size: {pipeline.front_end.feature_size()}.")
    # Speech with no text needs no tokenizer.
    if coverage or not pipeline.is_speech:
        sizes.append(f"Vocabulary size: {pipeline.tokenizers.tokenizer('tokenizer').vocab_size}.")
    if not coverage:
        return [" ".join(sizes)]
    return [" ".join(sizes), coverage_table(coverage)]
