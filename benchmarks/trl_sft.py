"""The peer in sft.py: TRL's SFTTrainer on the same conversations. Runs in an environment of its own."""

import json
import sys
from pathlib import Path

import torch
from datasets import load_dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

job_file = Path(sys.argv[1])
job = json.loads(job_file.read_text())
trainer = SFTTrainer(
    model=AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32),
    train_dataset=load_dataset("json", data_files=job["path"], cache_dir=job_file.parent / "cache")["train"],
    args=SFTConfig(
        output_dir=str(job_file.parent / "trl"),
        num_train_epochs=1,
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["batch"] // job["micro_batch"],
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    ),
)
figures = trainer.train().metrics
trainer.save_model()
job_file.with_name("trl-figures.json").write_text(json.dumps(figures))
