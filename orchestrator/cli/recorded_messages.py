"""A record's conversations as messages, also where it holds only token ids or an endpoint's turns."""

from functools import cached_property

from orchestrator.viewer.transcript import Transcriber, find_transcriber
from paceline._core.arrays import ints
from paceline._core.records import GroupRecord, Turn, conversation
from paceline._core.reply import Message
from paceline._core.runfolder.layout import RunFolder


class MessageFiller:
    """Fills in `Turn.messages` for a record of an earlier release, if the run's tokenizer is at hand."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.lacked_tokenizer = False

    @cached_property
    def _transcriber(self) -> Transcriber | None:
        return find_transcriber(self._folder)

    def fill(self, record: GroupRecord) -> None:
        decoded: dict[tuple[bytes, ...], list[Message]] = {}  # a group's episodes share their prompt
        for turns in (episode.turns for episode in record.episodes):
            if not turns or turns[0].messages or turns[0].outside:
                continue
            if not self._transcriber:
                self.lacked_tokenizer = True
                return
            for turn in turns:
                ids = turn.new_prompt_ids, b"" if turn.parent is None else turns[turn.parent].token_ids
                if ids not in decoded:
                    decoded[ids] = _decode(self._transcriber, *ids)
                turn.messages = decoded[ids]


def _decode(transcriber: Transcriber, new_prompt: bytes, last_reply: bytes) -> list[Message]:
    decoded = transcriber.messages(ints(new_prompt).tolist(), ints(last_reply)[-1:].tolist())
    # "prompt" is what the transcriber calls text whose role it cannot tell.
    return [
        {"role": "user" if each.role == "prompt" else each.role, "content": each.text} for each in decoded
    ]


def new_messages(turn: Turn) -> list[Message]:
    return turn.outside.messages if turn.outside else turn.messages


def last_conversation(turns: list[Turn]) -> list[Message]:
    """Through the last reply of `play`. An endpoint's turns name no parent, so they are taken in order."""
    played = [index for index, turn in enumerate(turns) if turn.hook == "play"]
    if not played:
        return []
    if not turns[played[-1]].outside:
        return conversation(turns, played[-1])[0]
    return [each for index in played for each in (*new_messages(turns[index]), turns[index].reply.message)]


def prompt_of(record: GroupRecord) -> list[Message] | None:
    """The task's prompt, or else what the model was first given in `play`."""
    played = (turn for episode in record.episodes for turn in episode.turns if turn.hook == "play")
    return record.prompt or next(map(new_messages, played), None) or None
