"""Exact match in plain transformers, with none of Paceline's code."""


def greedy_score(model, tokenizer, tasks, max_tokens):
    """The tokenizer must pad on the left."""
    prompts = tokenizer.apply_chat_template(
        [task["prompt"] for task in tasks], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = model.generate(**prompts, max_new_tokens=max_tokens, do_sample=False, use_cache=True)
    replies = tokenizer.batch_decode(output[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
    return sum(reply.strip() == task["answer"] for reply, task in zip(replies, tasks, strict=True)) / len(
        tasks
    )
