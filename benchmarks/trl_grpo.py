"""The peer in quickstart.py: TRL's GRPOTrainer on the quick start's tasks and settings.

Runs in an environment of its own, and reads the job that quickstart.py wrote as JSON.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from plain_score import greedy_score
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

job_file = Path(sys.argv[1])
job = json.loads(job_file.read_text())
tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
scores = []


def evaluate():
    """One greedy batch over the held-out tasks, which is cheaper than TRL's own evaluation."""
    scores.append(greedy_score(model, tokenizer, job["eval"], job["max_tokens"]))


class EvaluateEvery(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % job["eval_every"] == 0:
            evaluate()


def exact_match(completions, answer, **kwargs):
    pairs = zip(completions, answer, strict=True)
    return [float(reply[0]["content"].strip() == wanted) for reply, wanted in pairs]


trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=exact_match,
    train_dataset=Dataset.from_list(job["train"]),
    callbacks=[EvaluateEvery()],
    args=GRPOConfig(
        output_dir=str(job_file.parent / "trl"),
        max_steps=job["steps"],
        per_device_train_batch_size=job["groups_per_step"] * job["group_size"],
        num_generations=job["group_size"],
        temperature=job["temperature"],
        max_completion_length=job["max_tokens"],
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        seed=job["seed"],
        beta=0.0,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    ),
)
evaluate()
trainer.train()
trainer.save_model()
job_file.with_name("trl-scores.json").write_text(json.dumps(scores))
