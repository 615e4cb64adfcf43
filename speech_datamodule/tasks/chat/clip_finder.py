"""Shows the check for leaks which clips a conversation has."""

from typing import Any

from speech_datamodule.corpus.clip_table import ClipFinder
from speech_datamodule.pipeline.row import Row, RowSource
from speech_datamodule.table.table import Corpus, Table
from speech_datamodule.tasks.chat.conversations import MAIN_AUDIO, TURN_COLUMNS, read_conversation

# An audio part has that word as its type, and a tag has it too.
_MARK = "audio"


class ConversationClips(ClipFinder):
    def marks(self, table: Table) -> dict[str, str]:
        columns = filter(None, map(table.own_column, TURN_COLUMNS))
        return dict.fromkeys(columns, _MARK)

    def clips(self, table: Table, index: int) -> list[Any]:
        row = Row(RowSource(corpus=Corpus([table]), assets={}), index)
        # Whether tags are expected decides only whether a row with no clips is bad.
        conversation = read_conversation(row, expects_tags=False)
        return [clip for clip in conversation.clips if clip is not MAIN_AUDIO]
