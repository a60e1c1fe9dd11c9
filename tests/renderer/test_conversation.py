import json
import tracemalloc
from dataclasses import replace

import pytest
from openai.types.chat import ChatCompletionMessage

from renderer.bridge import Context
from renderer.chat_template.jinja import JinjaTemplate
from renderer.conversation import Conversation
from renderer.vocabulary import Vocabulary
from tests.renderer.dialogues import SYSTEM, TOOLS, answer, call, calling, result, sample, user
from tests.renderer.stand_ins import FAMILIES, encode, for_families, load
from tests.renderer.templates import GEMMA4, GLM, HARMONY, HERMES, KIMI, LLAMA, MISTRAL, PLAIN

THINKING_CALL = (
    '<think>Hm</think> Wait \n<tool_call>{"arguments":{"port":"é","days":2.0},"name":"tide"}</tool_call>'
)


class Episode:
    """Plays a conversation as an agent does, and checks that each prompt extends the last turn."""

    def __init__(self, family, **options):
        self.family, self.renderer = family, load(family, **options)
        self.conversation = Conversation(self.renderer)
        self.messages = [SYSTEM, user("Tide?")]
        self.prompt = self.conversation.prompt(self.messages, TOOLS)
        self.turns = 0

    def say(self, sampled):
        ids = encode(self.family, sampled) if isinstance(sampled, str) else sampled
        self.so_far = self.prompt.ids + ids
        self.turns += 1
        reply = self.conversation.finish(self.prompt, ids)
        self.messages.append(reply.message)
        return reply

    def ask(self, *messages):
        self.messages += messages
        self.prompt = self.conversation.prompt(self.messages, TOOLS)
        return self.prompt

    def extend(self, *messages):
        """The text that the new messages add."""
        prompt = self.ask(*messages)
        assert (prompt.parent, prompt.shared) == (self.turns - 1, len(self.so_far))
        assert prompt.ids[: prompt.shared] == self.so_far
        return self.renderer.decode(prompt.ids[prompt.shared :])


@for_families(FAMILIES)
def test_each_prompt_is_the_last_turn_and_then_the_tail_of_a_full_render(family):
    episode = Episode(family)
    one_at_a_time = family.dialect in ("llama3_json", "harmony")
    for step, calls in enumerate([1, 1, 0, 1 if one_at_a_time else 2, 0, 0]):
        written = [call(f"call000{step}{index}", days=step) for index in range(calls)]
        reply = episode.say(sample(family, calling(*written) if calls else answer("High.")))
        new = [result(call.id, f"{step} m <|im_end|>") for call in reply.tool_calls] or [user(f"And {step}?")]
        assert len(reply.tool_calls) == calls
        assert new[-1]["content"] in episode.extend(*new)

        history = episode.messages
        if family.dialect == "kimi_k2":  # a result quotes the id as sampled, even if we had to rename it
            ids = {call.id: f"functions.tide:{index}" for index, call in enumerate(reply.tool_calls)}
            history = [{**m, "tool_call_id": ids.get(m.get("tool_call_id"), "")} for m in history]
        tail = episode.prompt.ids[episode.prompt.shared - 1 :]
        full = episode.renderer.render(history, TOOLS)
        assert full[-len(tail) + 1 :] == tail[1:]
        assert episode.renderer.decode([full[-len(tail)]]) in (episode.renderer.decode(tail[:1]), "<|end|>")


@for_families(FAMILIES)
def test_cut_malformed_and_empty_replies_are_extended(family):
    episode = Episode(family)
    whole = sample(family, calling(call(port="a long name of a port")))
    broken = whole[: len(encode(family, episode.renderer.decode(whole).partition(" name of")[0]))]
    assert episode.say(broken).finish == "length"
    assert "Cut off" in episode.extend(user("Cut off"))
    assert episode.say(broken + whole[-1:]).malformed == 1
    assert "Unreadable" in episode.extend(result("none", "Unreadable"))
    assert episode.say(whole[-1:]).content == ""
    assert "Empty" in episode.extend(user("Empty"))
    reply = episode.say(whole)
    added = episode.extend(result(reply.tool_calls[0].id, "Result"), user("Remark"))
    assert added.index("Result") < added.index("Remark")


@pytest.mark.parametrize(
    ("family", "sampled", "role", "added"),
    [
        (HERMES, "Hi", "user", "<|im_end|>\n<|im_start|>user\nX<|im_end|>\n<|im_start|>assistant\n"),
        (
            HERMES,
            "<think>Hm",
            "user",
            "</think><|im_end|>\n<|im_start|>user\nX<|im_end|>\n<|im_start|>assistant\n",
        ),
        (HERMES, "Hi<|endoftext|>", "user", "\n<|im_start|>user\nX<|im_end|>\n<|im_start|>assistant\n"),
        (GLM, "Hi<|user|>", "user", "X<|assistant|>"),
        (GLM, "Hi<|endoftext|>", "user", "<|user|>X<|assistant|>"),
        (GLM, "<tool_call>tide</tool_call><|user|>", "tool", "<|observation|>X<|assistant|>"),
        (
            HARMONY,
            "<|channel|>final<|message|>Hi<|return|>",
            "user",
            "<|start|>user<|message|>X<|end|><|start|>assistant",
        ),
        (
            LLAMA,
            '{"name": "tide", "parameters": {}}<|eom_id|>',
            "tool",
            '<|head|>ipython\n"X"<|eot_id|><|head|>assistant\n',
        ),
        (GEMMA4, "Hi<|tool_response>", "user", "<turn|>\n<|turn>user\nX<turn|>\n<|turn>model\n"),
    ],
)
def test_the_seam_after_each_way_of_stopping(family, sampled, role, added):
    episode = Episode(family)
    episode.say(sampled)
    assert episode.extend({"role": role, "content": "X"}) == added


def test_sampled_ids_are_kept_even_where_encoding_their_text_would_differ():
    episode = Episode(PLAIN)
    letters = [token for letter in "the tide" for token in encode(PLAIN, letter)]
    assert letters != encode(PLAIN, "the tide")
    episode.say([*letters, 10**6, *episode.renderer.stop_ids])
    assert "More" in episode.extend(user("More"))


def _reserialise(message):
    message["tool_calls"][0]["function"]["arguments"] = json.dumps({"days": 2, "port": "é"}, indent=2)


@pytest.mark.parametrize(
    "change",
    [
        _reserialise,
        lambda message: message.pop("reasoning_content"),
        lambda message: message.update(reasoning=message.pop("reasoning_content")),
        lambda message: message.update(content=[{"type": "text", "text": " Wait\n"}]),
        lambda message: message.update(
            refusal=None, audio=None, annotations=[], function_call=None, own=object()
        ),
        lambda message: message["tool_calls"][0].update(id="renamed", index=0),
    ],
)
def test_history_is_recognised_however_it_comes_back(change):
    episode = Episode(HERMES)
    episode.say(THINKING_CALL + "<|im_end|>")
    change(episode.messages[-1])
    assert "High" in episode.extend(result("any", "High"))


@pytest.mark.parametrize(
    ("index", "fields", "parent"),
    [
        (1, {"content": "Another question"}, None),
        (2, {"content": "Rewritten"}, None),
        (3, {"content": "Rewritten"}, 0),
        (4, {"reasoning_content": "Rewritten"}, 0),
        (4, {"tool_calls": [call(days=3)]}, 0),
        (5, {"content": "Rewritten"}, 1),
    ],
)
def test_a_history_changed_in_place_branches_from_the_deepest_turn_that_still_matches(index, fields, parent):
    episode = Episode(HERMES)
    for _ in range(3):
        episode.extend(result(episode.say(THINKING_CALL + "<|im_end|>").tool_calls[0].id, "High"))
    episode.messages[index].update(fields)
    prompt = episode.ask()
    assert prompt.parent == parent
    assert (
        prompt.ids[prompt.shared :]
        == episode.renderer.render(episode.messages, TOOLS)[prompt.shared - len(prompt.ids) :]
    )

    episode.say("Done<|im_end|>")
    assert "Thanks" in episode.extend(user("Thanks"))


def test_a_message_object_of_the_openai_sdk_is_recognised():
    episode = Episode(HERMES)
    episode.messages[-1] = ChatCompletionMessage(**episode.say(THINKING_CALL + "<|im_end|>").message)
    assert "High" in episode.extend(result("any", "High"))


def test_other_tools_start_afresh():
    episode = Episode(HERMES)
    episode.say("Hi<|im_end|>")
    prompt = episode.conversation.prompt([*episode.messages, user("More")], TOOLS[:1])
    assert (prompt.parent, prompt.shared) == (None, 0)


def test_concurrent_and_retried_chats_each_find_their_own_turn():
    conversation = Conversation(load(HERMES))
    prompts = [conversation.prompt([user("Go")]) for _ in range(5)]
    texts = ["<think>A</think>Yes", "No", "<think>B</think>Yes", "No "]
    sampled = [encode(HERMES, text + "<|im_end|>") for text in texts]
    replies = [conversation.finish(prompt, ids) for prompt, ids in zip(prompts, sampled, strict=False)]

    returned = [reply.message for reply in replies] + [answer("Yes")]
    for message, turn in zip(returned, [0, 3, 2, 3, 2], strict=True):
        prompt = conversation.prompt([user("Go"), message, user("Why?")])
        assert (prompt.parent, prompt.ids[: prompt.shared]) == (turn, prompts[0].ids + sampled[turn])


@for_families([HERMES, KIMI, MISTRAL])
def test_call_ids_are_unique_and_repeatable(family):
    def play():
        episode, ids = Episode(family), []
        for _ in range(3):
            reply = episode.say(sample(family, calling(call(), call())))
            ids += [call.id for call in reply.tool_calls]
            episode.extend(*(result(call.id, "High") for call in reply.tool_calls))
        return ids

    assert len(set(play())) == 6
    assert play() == play()


@pytest.mark.parametrize("reasoning", ["keep", "template"])
def test_reasoning_is_kept_or_dropped_as_the_template_would(reasoning):
    episode = Episode(HERMES, reasoning=reasoning)
    episode.extend(result(episode.say(THINKING_CALL + "<|im_end|>").tool_calls[0].id, "High"))
    episode.say("High.<|im_end|>")
    prompt = episode.ask(user("Thanks"))
    if reasoning == "keep":
        assert prompt.parent == 1
    else:
        assert (prompt.parent, prompt.ids) == (None, episode.renderer.render(episode.messages, TOOLS))
    assert ("Hm" in episode.renderer.decode(prompt.ids)) == (reasoning == "keep")
    episode.say("Welcome.<|im_end|>")
    assert "Bye" in episode.extend(user("Bye"))


@for_families([HARMONY, MISTRAL, GEMMA4])
def test_reasoning_that_was_not_sampled_here_is_put_where_the_template_reads_it(family):
    messages = [user("Go"), calling(call(), reasoning_content="Look first"), result("call00001", "High")]
    assert "Look first" in load(family).decode(Conversation(load(family)).prompt(messages, TOOLS).ids)


def test_a_template_that_counts_turns_is_shown_the_history():
    assert load(KIMI)._bridge.context is Context.HISTORY
    assert load(HERMES)._bridge.context is Context.SYSTEM


@pytest.mark.parametrize("messages", ["messages[-3:]", "messages | reverse"])
def test_a_template_that_cannot_be_extended_is_rendered_afresh(messages):
    episode = Episode(replace(PLAIN, template=PLAIN.template.replace("in messages", f"in {messages}")))
    episode.say("Hi<|im_end|>")
    prompt = episode.ask(user("More"))
    assert (prompt.parent, prompt.ids) == (None, episode.renderer.render(episode.messages, TOOLS))


def test_a_late_system_message_that_the_template_moves_to_the_top_starts_afresh():
    hoisted = "messages | selectattr('role', 'eq', 'system') | list"
    hoisted += " + messages | rejectattr('role', 'eq', 'system') | list"
    episode = Episode(replace(PLAIN, template=PLAIN.template.replace("in messages", f"in {hoisted}")))
    episode.say("Hi<|im_end|>")
    episode.extend(user("More"))
    prompt = episode.ask({"role": "system", "content": "New rule"}, user("Go"))
    assert prompt.parent is None
    assert "New rule" in episode.renderer.decode(prompt.ids)


def test_a_turn_renders_and_tokenizes_only_what_is_new(monkeypatch):
    episode, work = Episode(HERMES), []
    render, tokenize = JinjaTemplate.render, Vocabulary.encode
    monkeypatch.setattr(
        JinjaTemplate, "render", lambda self, *args: work.append(len(args[0])) or render(self, *args)
    )
    monkeypatch.setattr(
        Vocabulary, "encode", lambda self, text: work.append(len(text)) or tokenize(self, text)
    )
    for _ in range(30):
        episode.extend(result(episode.say(THINKING_CALL + "<|im_end|>").tool_calls[0].id, "High"))
    assert work == work[:2] * 30


def test_memory_is_linear_in_the_tokens():
    def bytes_held(turns):
        tracemalloc.start()
        episode = Episode(PLAIN)
        for turn in range(turns):
            episode.say("Yes<|im_end|>")
            episode.ask(user(f"{turn} " + "xyz " * 100))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return held

    load(PLAIN)
    assert bytes_held(60) < 5 * bytes_held(15)
