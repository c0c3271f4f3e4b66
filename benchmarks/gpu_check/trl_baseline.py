"""The parts `trl` and `trl_grpo` time TRL's stock trainers on the work of `sft` and `grpo_text`.

They are set up for speed: no gradient checkpointing, no padding, the fused optimizer and weights in bf16, which spares
them the fp32 master weights that ours keeps. `SFTTrainer` gets the best of several micro-batch sizes.
"""

import gc
from tempfile import TemporaryDirectory
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback

from benchmarks.gpu_check.generation import VLLM_SHARE
from benchmarks.gpu_check.part import Part
from benchmarks.gpu_check.reward import noise
from benchmarks.gpu_check.training import GROUP, STEPS, problems, trajectories
from benchmarks.speed.measuring import now
from hybridlink.model.checkpoint import load_description
from hybridlink.model.devices import pick_device, pick_dtype


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self._started)


def trl_baseline(part: Part) -> None:
    tokenizer, records = load_description(part.model("training"))[1], []
    for trajectory in trajectories(part.scale):
        chat = [{"role": "user", "content": trajectory["question"]}]
        prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
        reply = tokenizer.encode(trajectory["rounds"][0]["assistant"].removeprefix("<think>") + tokenizer.eos_token)
        records.append({"input_ids": prompt + reply, "completion_mask": [0] * len(prompt) + [1] * len(reply)})
    tokens = sum(len(record["input_ids"]) for record in records)
    part.check("examples_have_their_length", tokens == len(records) * part.scale.length)

    speeds: dict[int, float] = {}
    for size in (part.scale.micro_batch * factor for factor in (1, 2, 4)):
        try:
            seconds, first_loss = _train(part, tokenizer, Dataset.from_list(records), size)
        except torch.OutOfMemoryError:
            if not speeds:
                raise
            return part.record(out_of_memory_at=size)
        speeds[size] = tokens / seconds
        best = {"tokens_per_second": max(speeds.values()), "first_loss": first_loss, "compile": part.compile}
        part.record(by_micro_batch=speeds, **best)
        gc.collect()
        torch.cuda.empty_cache()


def trl_grpo(part: Part) -> None:
    """Time whole steps of `GRPOTrainer` with colocated vLLM: the weight sync, generation, rewards and the update.

    On a CPU it generates with transformers, because vLLM's CPU build packs its weights, and TRL cannot then sync them.
    """
    scale, folder, clock = part.scale, part.model("cycle"), _Clock()
    rows = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in problems(scale, scale.batch // GROUP)]

    def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        return [noise() for _ in completions]

    with TemporaryDirectory() as output:
        arguments = trl.GRPOConfig(
            output,
            max_steps=STEPS,
            num_generations=GROUP,
            max_completion_length=scale.reply,
            model_init_kwargs={"dtype": pick_dtype(pick_device())},
            use_vllm=not part.small,
            vllm_mode="colocate",
            vllm_enable_sleep_mode=True,
            vllm_gpu_memory_utilization=VLLM_SHARE,
            vllm_max_model_length=scale.context,
            **_arguments(part, scale.batch, 2 * scale.micro_batch),
        )
        trainer = trl.GRPOTrainer(str(folder), reward, arguments, Dataset.from_list(rows), callbacks=[clock])
        trainer.train()
    tokens = trainer.state.log_history[0]["completions/mean_length"]
    part.record(step_seconds=min(clock.seconds[1:]), reply_tokens=tokens)
    part.check("replies_have_their_length", tokens == scale.reply)


def _train(part: Part, tokenizer: Any, data: Dataset, micro_batch: int) -> tuple[float, float]:
    """Return the seconds of the best step after the first, and the first step's loss."""
    clock, shared = _Clock(), _arguments(part, len(data), micro_batch)
    with TemporaryDirectory() as output:
        arguments = trl.SFTConfig(output, num_train_epochs=STEPS, max_length=None, completion_only_loss=True, **shared)
        model = AutoModelForCausalLM.from_pretrained(part.model("training"), dtype=pick_dtype(pick_device()))
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[clock])
        trainer.train()
    trainer.accelerator.free_memory()
    return min(clock.seconds[1:]), trainer.state.log_history[0]["loss"]


def _arguments(part: Part, batch: int, micro_batch: int) -> dict[str, Any]:
    return {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "learning_rate": 7e-6,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "torch_compile": part.compile,
        "bf16": pick_dtype(pick_device()) == torch.bfloat16,
        "use_cpu": part.small,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
