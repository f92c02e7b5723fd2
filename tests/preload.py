"""What the fork server imports once, so that each launched job starts in a second or two."""

import gc
import importlib

from plumbing.training import process

process.prepare_libraries()
for name in (
    "transformers.models.qwen2.modeling_qwen2 vllm.entrypoints.llm vllm.v1.worker.cpu_worker "
    "vllm.model_executor.models.qwen2 deepspeed peft nano_grpo plumbing.reports.figures "
    "matplotlib.figure matplotlib.backends.backend_agg compressed_tensors"
).split():
    importlib.import_module(name)
gc.freeze()  # vLLM collects garbage several times as it starts
