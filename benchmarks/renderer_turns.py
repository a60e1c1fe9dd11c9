"""What one turn of a long tool episode costs: Paceline, the `renderers` package, and `apply_chat_template`.

All three play the same episode in one process, and must arrive at the same ids. A turn is reading the sampled
reply and building the next prompt; `apply_chat_template` is charged for the prompt alone.
docs/benchmarks.md has the set-up.
"""

import argparse
import inspect
import json
import os
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}

from renderers.qwen3 import Qwen3Renderer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from renderer import Renderer
from renderer.conversation import Conversation

TURNS = 50
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
PARAMETERS = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Runs {name}.", "parameters": PARAMETERS}}
    for name in ("shell", "search", "edit")
]
OPENING = [
    {"role": "system", "content": "You fix bugs."},
    {"role": "user", "content": "Make the tests pass."},
]


def build_model_folder(vocabulary, template, folder):
    converter = TikTokenConverter(
        vocab_file=str(vocabulary), pattern=QWEN_SPLIT, extra_special_tokens=SPECIAL
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=converter.converted(), eos_token="<|im_end|>")
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template = template.read_text()
    tokenizer.save_pretrained(folder)
    return folder


def script_episode(tokenizer):
    """Per turn: the sampled ids, the same reply as a message, and the tool's result."""
    source = inspect.getsource(argparse) + inspect.getsource(inspect)  # real code and prose, on any machine
    source_ids = iter(tokenizer.encode(source, add_special_tokens=False))

    def excerpt(tokens):
        return tokenizer.decode(list(islice(source_ids, tokens))).strip()

    turns = []
    for _ in range(TURNS - 10):
        thought, function = excerpt(60), {"name": "shell", "arguments": {"cmd": excerpt(10)}}
        text = f"<think>\n{thought}\n</think>\n\n<tool_call>\n{json.dumps(function)}\n</tool_call><|im_end|>"
        calls = [{"type": "function", "function": function}]
        reply = {"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": calls}
        result = {"role": "tool", "content": excerpt(495)}
        turns.append((tokenizer.encode(text, add_special_tokens=False), reply, result))
    return turns + turns[:10]  # the last ten then differ from the first ten only in the history before them


def play_paceline(renderer, turns):
    conversation, messages = Conversation(renderer), list(OPENING)
    prompt = conversation.prompt(messages, TOOLS)
    yield prompt.ids
    for sampled, _, result in turns:
        messages += [conversation.finish(prompt, sampled).message, result]
        prompt = conversation.prompt(messages, TOOLS)
        yield prompt.ids


def play_renderers(peer, turns, parse):
    ids = peer.render_ids(OPENING, tools=TOOLS, add_generation_prompt=True)
    yield ids
    for sampled, _, result in turns:
        if parse:
            peer.parse_response(sampled, tools=TOOLS, prompt_ids=ids)
        ids = peer.bridge_to_next_turn(ids, sampled, [result], tools=TOOLS).token_ids
        yield ids


def play_transformers(tokenizer, turns):
    messages = list(OPENING)
    for new in [[], *([reply, result] for _, reply, result in turns)]:
        messages += new
        yield tokenizer.apply_chat_template(
            messages, tools=TOOLS, add_generation_prompt=True, return_dict=False
        )


def time_turns(prompts):
    """Each turn's CPU time in ms, and the last prompt."""
    ids, times = next(prompts), []
    for _ in range(TURNS):
        start = time.process_time()
        ids = next(prompts)
        times.append(1000 * (time.process_time() - start))
    return times, ids


def compare(model, repeats):
    tokenizer, renderer = AutoTokenizer.from_pretrained(model), Renderer.load(model)
    peer, turns = Qwen3Renderer(tokenizer), script_episode(tokenizer)
    players = {
        "paceline": lambda: play_paceline(renderer, turns),
        "renderers": lambda: play_renderers(peer, turns, parse=True),
        "renderers, no parsing": lambda: play_renderers(peer, turns, parse=False),
        "apply_chat_template": lambda: play_transformers(tokenizer, turns),
    }
    runs, last_prompts = {name: [] for name in players}, set()
    for _ in range(repeats):  # interleaved, so that a change in the machine's load falls on all alike
        for name, play in players.items():
            times, ids = time_turns(play())
            runs[name].append(times)
            last_prompts.add(tuple(ids))
    if len(last_prompts) != 1:
        raise SystemExit("the methods gave different ids")

    print(f"{TURNS} turns, {len(ids):,} tokens, the same ids from all")
    print(f"CPU ms per turn, each turn at its best of {repeats} runs")
    report({name: list(map(min, zip(*times, strict=True))) for name, times in runs.items()})


def report(best):
    ours = statistics.mean(best["paceline"])
    print(f"{'':24}{'mean':>8}{'first 10':>10}{'last 10':>10}{'x paceline':>12}")
    for name, times in best.items():
        mean, first, last = map(statistics.mean, (times, times[:10], times[-10:]))
        print(f"{name:24}{mean:8.2f}{first:10.2f}{last:10.2f}{mean / ours:12.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-8B", help="a Qwen3 model's name or folder")
    parser.add_argument("--vocabulary", type=Path, help="Qwen's .tiktoken file, in place of --model")
    parser.add_argument("--template", type=Path, help="Qwen3's chat template, with --vocabulary")
    parser.add_argument("--repeats", type=int, default=11)
    args = parser.parse_args()
    if bool(args.vocabulary) != bool(args.template):
        parser.error("--vocabulary and --template go together")
    with tempfile.TemporaryDirectory() as folder:
        model = build_model_folder(args.vocabulary, args.template, folder) if args.vocabulary else args.model
        compare(model, args.repeats)


if __name__ == "__main__":
    main()
