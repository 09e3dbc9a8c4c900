"""GRPO: the model answers each question several times, and learns from the better ones."""

import argparse

import torch
from datasets import Dataset, Value
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import Mean, Rollouts, Trainer, TrainerArgs, TrainerConfig

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("questions", help='A JSONL file with {"question": ..., "answer": ...} a line.')
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--new_tokens", type=int, default=32)
options, _ = parser.parse_known_args()  # the other flags are the trainer's

GROUP, CLIP = 4, 0.2
tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def log_probabilities(model, batch):
    """Of each new token."""
    tokens, mask, length = batch["input_ids"], batch["attention_mask"], batch["is_answer"].shape[1]
    logits = model(tokens, mask, position_ids=(mask.cumsum(1) - 1).clamp(0)).logits[:, -length - 1 : -1]
    return logits.log_softmax(-1).gather(-1, tokens[:, -length:, None]).squeeze(-1)


def generate(questions, trainer):
    chats = [[{"role": "user", "content": each}] for each in questions["question"] for _ in range(GROUP)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "max_new_tokens": options.new_tokens}
    tokens = trainer.model.generate(**prompts.to(trainer.device), **sampling)
    new = tokens[:, prompts["input_ids"].shape[1] :]
    is_end = torch.isin(new, new.new_tensor(trainer.model.generation_config.eos_token_id))
    is_answer = is_end.cumsum(1) - is_end.long() == 0  # up to the end token, and with it
    texts = tokenizer.batch_decode(new, skip_special_tokens=True)
    hits = [questions["answer"][row // GROUP] in text for row, text in enumerate(texts)]
    rewards = torch.tensor(hits, dtype=torch.float32, device=trainer.device).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    mask = torch.cat([prompts["attention_mask"], is_answer], 1)
    batch = {"input_ids": tokens, "attention_mask": mask, "is_answer": is_answer}
    scores = {"rewards": rewards.flatten(), "advantages": advantages.flatten()}
    return batch | scores | {"when_sampled": log_probabilities(trainer.model, batch)}


def step(batch, trainer):
    ratio = (log_probabilities(trainer.model, batch) - batch["when_sampled"]).exp()
    advantages = batch["advantages"][:, None]
    gains = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss = -(gains * batch["is_answer"]).sum() / batch["is_answer"].sum()
    return {"loss": loss, "reward": Mean(batch["rewards"].mean(), len(batch["rewards"]))}


questions = Dataset.from_json(options.questions).cast_column("answer", Value("string"))
config = TrainerConfig(run_name="grpo", epochs=1, optimizer="AdamW", lr=1e-5, target_loss="reward", target_mode="max")
trainer = Trainer(
    TrainerArgs(auto_resume=True, grad_accum_steps=2),
    config,
    model=AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    train_step=step,
    train_loader=Rollouts(DataLoader(questions, batch_size=2, shuffle=True), generate, reuse=2),
    preprocessor=tokenizer,
)
trainer.fit()
