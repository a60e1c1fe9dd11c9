"""The JSON for one group, and for an episode's turns. A long episode is sent in several parts."""

import functools
import json
from typing import Any

from orchestrator.results.ledger.payloads import read_record
from orchestrator.results.timing import seconds, timing_line
from orchestrator.viewer.failures import cause_name
from orchestrator.viewer.search import row_fields
from orchestrator.viewer.transcript import ShownMessage, Transcriber, find_transcriber
from orchestrator.viewer.watcher import Row
from paceline._core.arrays import count, floats, ints
from paceline._core.errors import FatalError
from paceline._core.records import EpisodeRecord, Failure, GroupRecord, Turn
from paceline._core.reply import Message
from paceline._core.runfolder.layout import RunFolder

_STRETCH_TURNS = 20
_STRETCH_TOKENS = 10_000


class Episodes:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._record = functools.lru_cache(4)(lambda run_id, group_id: read_record(folder, group_id))
        self._transcribers: dict[str, Transcriber | None] = {}

    def group(self, run_id: str, row: Row) -> dict[str, Any]:
        record, summary = GroupRecord(), row.group.summary
        problem = summary.first_error if summary and not row.group.has_record else None
        try:
            record = self._record(run_id, row.group.id) if row.group.has_record else record
        except (FatalError, OSError) as error:
            problem = str(error)
        return row_fields(row) | {
            "problem": problem,
            "path": record.path,
            "metadata": _as_text(record.metadata),
            "metrics": record.metrics,
            "objective": record.objective,
            "answer": None if record.answer is None else _text(record.answer),
            "prompt": list(map(_shown_message, record.prompt or [])),
            "episodes": list(map(_outline, record.episodes)),
        }

    def turns(self, run_id: str, row: Row, episode: int, start: int) -> dict[str, Any]:
        record = self._record(run_id, row.group.id)
        if episode >= len(record.episodes):
            raise FatalError(f"Group {row.group.id} has {len(record.episodes)} episodes.")
        turns = record.episodes[episode].turns
        has_ids = any(turn.outside is None for turn in turns)
        transcriber = self._transcriber(run_id) if has_ids else None
        shown, tokens = [], 0
        for index in range(start, min(len(turns), start + _STRETCH_TURNS)):
            lacks_loss = row.group.split == "train" and not turns[index].trained
            shown.append(_turn(turns, index, transcriber) | {"lacks_loss": lacks_loss})
            tokens += count(turns[index].new_prompt_ids) + count(turns[index].token_ids)
            if tokens > _STRETCH_TOKENS:
                break
        return {"turns": shown, "lacks_tokenizer": has_ids and transcriber is None}

    def _transcriber(self, run_id: str) -> Transcriber | None:
        """The run's transcriber. A missing one is looked for again: the user may have fetched the model."""
        if not self._transcribers.get(run_id):
            self._transcribers = {run_id: find_transcriber(self._folder)}
        return self._transcribers.get(run_id)


def _outline(episode: EpisodeRecord) -> dict[str, Any]:
    versions = {version for turn in episode.turns for version in ints(turn.versions).tolist()}
    replies = [turn.reply.content for turn in episode.turns if turn.hook == "play"]
    shared = ("reward", "independent_reward", "explanation", "advantage", "error", "stop", "metrics")
    return {name: getattr(episode, name) for name in shared} | {
        "stalled": episode.stalled,
        "note": episode.note,
        "error_place": episode.error_place,
        "cause": episode.error and cause_name(Failure(1, episode.error_place, episode.error)),
        "role_rewards": list(episode.role_rewards.items()),
        "last_reply": replies[-1] if replies else None,
        "has_teacher": any(turn.teacher_logprobs for turn in episode.turns),
        "timing": timing_line(episode.timing),
        "tokens": sum(map(_sampled_count, episode.turns)),
        "versions": sorted(versions),
        "turns": [
            {"model_s": turn.model_s, "env_s": turn.env_s, "timing": _turn_timing(turn)}
            for turn in episode.turns
        ],
    }


def _turn(turns: list[Turn], index: int, transcriber: Transcriber | None) -> dict[str, Any]:
    turn, sampled = turns[index], ints(turns[index].token_ids).tolist()
    prompt = ints(turn.new_prompt_ids).tolist()
    if turn.outside:
        messages = list(map(_shown_message, turn.outside.messages))
    elif transcriber:
        last_sampled = [] if turn.parent is None else ints(turns[turn.parent].token_ids)[-1:].tolist()
        messages = transcriber.messages(prompt, after=last_sampled)
    elif turn.messages:
        messages = list(map(_shown_message, turn.messages))
    else:
        messages = [ShownMessage("undecoded", f"{len(prompt)} tokens")]
    reply = turn.reply
    return {
        "index": index,
        "parent": turn.parent,
        "is_outside": turn.outside is not None,
        "messages": messages,
        "prompt": transcriber.text(prompt) if transcriber else " ".join(map(str, prompt)),
        "reasoning": reply.reasoning,
        "content": reply.content,
        "calls": [{"name": call.name, "arguments": _as_text(call.arguments)} for call in reply.tool_calls],
        "malformed": reply.malformed,
        "finish": reply.finish,
        "temperature": turn.temperature,
        "role": turn.role,
        "reward": turn.reward,
        "advantage": turn.advantage,
        "timing": _turn_timing(turn),
        "sampled": _sampled_count(turn),
        "ids": sampled,
        "pieces": transcriber.pieces(sampled) if transcriber else None,
        "logprobs": _rounded(turn.logprobs),
        "teacher_logprobs": _rounded(turn.teacher_logprobs),
        "versions": ints(turn.versions).tolist(),
    }


def _rounded(logprobs: bytes) -> list[float]:
    return floats(logprobs).astype(float).round(4).tolist()


def _sampled_count(turn: Turn) -> int:
    return turn.outside.completion_tokens if turn.outside else count(turn.token_ids)


def _turn_timing(turn: Turn) -> str:
    return f"model {seconds(turn.model_s)}, env {seconds(turn.env_s)}"


def _shown_message(message: Message) -> ShownMessage:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text", part) if isinstance(part, dict) else part for part in parts)
    return ShownMessage(str(message.get("role", "prompt")), "\n".join(map(_text, texts)))


def _as_text(fields: dict[str, Any]) -> list[tuple[str, str]]:
    """Pairs of text, because a browser would reorder the keys and round large numbers."""
    return [(name, _text(value)) for name, value in fields.items()]


def _text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    except (ValueError, RecursionError):  # an integer of thousands of digits, or nesting as deep
        return "(too large to show)"
