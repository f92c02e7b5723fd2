"""Rehearse the GPU's training step at full size, with no GPU and no weights.

The real Trainer and DeepSpeed run on torch's meta device, on the worst episodes that a recipe
allows. It fails on a mixed device or dtype, and on a peak above --dry-run's estimate. There are two
peaks: with vLLM asleep, and with its weights and its cache still on the card.

    python -m checks.rehearse                                  every GPU recipe
    python -m checks.rehearse my_grpo.py --recipe countdown    a fork, and any of its flags
"""

import math
import os
import sys
import tempfile
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from checks import shapes
from checks.meta_gpu import META, CudaError, MetaGpu, key, tensors
from plumbing.preflight import memory, settings
from plumbing.preflight.memory import GIB
from plumbing.training import exits, metrics, models, process, tree, weights
from plumbing.training.modules import ROOT, load_file


def weightless_model(name: str, **options: Any) -> Any:
    """Stands in for `from_pretrained`."""
    from transformers import AutoModelForCausalLM

    config = deepcopy(models.model_config(name))
    with META:
        return AutoModelForCausalLM.from_config(config, **options).eval()


def flash_attention(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> Any:
    """CUDA's kernel. Left to choose, the meta device would make the whole matrix of scores."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]


class AnyGenerator(torch.Generator):
    """The meta device has none of its own."""

    def __new__(cls, device: Any = None) -> Any:
        return super().__new__(cls)


def _on_meta(values: Any, dtype: torch.dtype) -> Any:
    return torch.tensor(values, dtype=dtype).to(META)


def collective(*args: Any, **kwargs: Any) -> None:
    """With one rank there is nothing to exchange."""
    if not all(tensor.is_meta for tensor in tensors(*args, *kwargs.values())):
        raise CudaError("the ranks exchange a tensor that is on the CPU, which NCCL cannot")


@contextmanager
def pretend_cuda() -> Iterator[MetaGpu]:
    """Whatever asks which device it has, in our code or DeepSpeed's, gets a GPU's answer."""
    process.start()
    import deepspeed
    from transformers import AutoModelForCausalLM

    accelerator, backend = deepspeed.get_accelerator(), deepspeed.comm.comm.cdb
    optimizer = sys.modules["torch.optim.optimizer"]
    chunk, dtype_name = tree.head_chunk(on_gpu=True), process.dtype_name
    answers = [
        (AutoModelForCausalLM, "from_pretrained", weightless_model),
        (models, "model_folder", lambda model, *_: model),
        (process, "BUCKET", {"meta": process.BUCKET["cuda"], **process.BUCKET}),
        (tree, "head_chunk", lambda on_gpu: chunk),
        (process, "dtype_name", lambda chosen, on_gpu: dtype_name(chosen, True)),
        (metrics, "MOST_GAP", math.inf),  # the model's numbers are made up
        (metrics, "check_alive", lambda number: None),
        (torch, "Generator", AnyGenerator),
        (tree, "best_attention", lambda *_: tree.varlen_attention),
        (torch.nn.functional, "scaled_dot_product_attention", flash_attention),
        (optimizer, "_get_fused_kernels_supported_devices", lambda: ["meta", "cpu"]),
        (accelerator, "device_name", lambda *_: "meta"),
        (accelerator, "current_device_name", lambda: "meta"),
        (accelerator, "is_bf16_supported", lambda: True),
        (accelerator, "available_memory", lambda *_: 60 * GIB),
    ]
    for name, dtype in (("FloatTensor", torch.float32), ("ByteTensor", torch.uint8)):
        answers.append((type(accelerator), name, staticmethod(partial(_on_meta, dtype=dtype))))
    for name in ("all_reduce", "broadcast", "all_gather", "all_gather_into_tensor"):
        answers.append((backend, name, collective))
    with ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(patch.object(owner, name, answer))
        yield stack.enter_context(MetaGpu())


def make_groups(script: Any, cfg: Any, episodes: Sequence[tuple[list[int], int]]) -> list[Any]:
    """Groups that are ready to train on, from each episode's prompt and its reply's length."""
    made = []
    for number, (prompt, length) in enumerate(episodes):
        reward = float(number % 2)
        episode = script.Episode({}, lengths=[length], reward=reward, parts={"correct": reward})
        episode.extend(prompt)
        reply = np.random.default_rng(number).integers(256, size=length)
        episode.extend(reply.tolist(), [0.0] * length)
        made.append(episode)
    while len(made) % cfg.group_size:
        made.append(replace(made[-1]))
    groups = [made[at : at + cfg.group_size] for at in range(0, len(made), cfg.group_size)]
    script.assign_advantages(groups, cfg)
    script.assign_weights(groups, cfg)
    return groups


def worst_episodes(cfg: Any, uses_tree: bool) -> list[tuple[list[int], int]]:
    """Two of the costliest micro-batch, since the first runs with no gradient in memory yet.

    Then a third, of the longest episodes.
    """
    budget, most_tokens = cfg.micro_batch_tokens, cfg.max_turns * cfg.max_tokens
    prompt = min(cfg.max_prompt_tokens, cfg.max_model_len - 1)
    longest_reply = min(most_tokens, cfg.max_model_len - prompt)
    count = max(1, budget // (prompt + longest_reply))
    longest = [([2 + n] * prompt, longest_reply) for n in range(count)]

    if uses_tree:  # it gathers the most keys for many short replies to one long prompt
        count = min(cfg.prompts_per_step * cfg.group_size, 1 + 7 * budget // prompt)
        reply = max(1, min((budget - prompt) // count, longest_reply))
    else:  # the padded pass reads the most logits where nearly every token is a reply's
        count = math.ceil(budget / min(1 + most_tokens, cfg.max_model_len))
        prompt, reply = 1, budget // count - 1
    return [([0] * prompt, reply)] * count + [([1] * prompt, reply)] * count + longest


def warm_trainer(script: Any, cfg: Any, gpu: MetaGpu) -> Any:
    """A Trainer after its first update, in which Adam's state appears."""
    trainer = script.Trainer(cfg, META)
    zero = trainer.engine.optimizer  # a real GPU has the first on meta, and the second on the host
    offloaded = getattr(zero, "param_buffer_of_bit16_for_cpu_offload_groups", [])
    for elsewhere in tensors(zero.round_robin_bit16_meta, offloaded):
        gpu.live -= gpu.sizes.get(key(elsewhere), 0)
        gpu.sizes[key(elsewhere)] = 0
    gpu.peak = gpu.live
    trainer.update(make_groups(script, cfg, [([0], 2), ([0], 2)]), cfg, cfg.lr)
    return trainer


def counted_peak(script: Any, cfg: Any) -> int:
    """The most bytes that the trainer's tensors take at once."""
    with pretend_cuda() as gpu:
        trainer = warm_trainer(script, cfg, gpu)
        (group,) = make_groups(script, cfg, [([0], 2)])
        with torch.no_grad():  # a run starts by comparing this pass with the tree's
            script.token_logprobs(trainer.model, group, replace(cfg, prefix_tree=False))
        episodes = worst_episodes(cfg, tree.is_used(trainer.model, cfg.prefix_tree))
        trainer.update(make_groups(script, cfg, episodes), cfg, cfg.lr)
        deque(weights.plain_weights(trainer.model), maxlen=3)  # as vLLM takes them in a sync
    return gpu.peak


def rehearse(script: Any, cfg: Any) -> bool:
    """Print a row of the table, and say whether it passed."""
    try:
        peak = counted_peak(script, cfg) + memory.CONTEXT
    except CudaError as error:
        print(f"{cfg.recipe:18}FAILED: {error}, at {place_of(error)}", flush=True)
        return False
    needs = memory.estimate(cfg, on_gpu=True)
    awake = peak + needs.weights + needs.cache
    verdict = f"ok, and vLLM {'stays awake' if needs.awake else 'sleeps'}"
    if (awake if needs.awake else peak) > needs.card:
        verdict = "FAILED: it does not fit the card"
    elif peak > needs.update:
        verdict = "FAILED: above the estimate"
    row = "".join(f"{size / GIB:11.1f}" for size in (peak, needs.update, awake, needs.card))
    print(f"{cfg.recipe:18}{row}   {verdict}", flush=True)
    return verdict.startswith("ok")


def place_of(error: BaseException) -> str:
    """The innermost line of a traceback that is neither a library's nor the rehearsal's."""
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        path = Path(frame.filename)
        if "site-packages" not in path.parts and path.parent != Path(__file__).parent:
            return f"{path.name}:{frame.lineno}: {frame.line}"
    return f"{frames[-1].filename}:{frames[-1].lineno}"


def gpu_configs(script: Any, flags: Sequence[str], scratch: Path) -> list[Any]:
    """The settings that `flags` choose, or else those of every GPU recipe with `flags` on top."""
    commands = [list(flags)]
    if not any(flag.startswith(("--recipe", "--task")) for flag in flags):
        names = [name for name in settings.recipes() if not name.endswith("-cpu")]
        commands = [["--recipe", name, *flags] for name in names]
    configs = [settings.parse(script.Config, [*command, "--dry-run"]) for command in commands]
    return [replace(cfg, model=shapes.weightless(cfg.model, scratch)) for cfg in configs]


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        return print(__doc__)
    path, flags = ROOT / "nano_grpo.py", list(argv)
    if flags and not flags[0].startswith("-"):
        path = Path(flags.pop(0))
    with exits.clean_exit(), tempfile.TemporaryDirectory() as scratch:
        process.prepare_libraries()
        script = load_file(path, path.stem)
        configs = gpu_configs(script, flags, Path(scratch))
        print(f"The peak while training, in GiB, with {memory.CONTEXT / GIB} for CUDA itself:")
        print(f"{'':18}     asleep  estimated      awake       card", flush=True)
        passed = [rehearse(script, cfg) for cfg in configs]
    if not all(passed):
        sys.exit(1)


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    main(sys.argv[1:])
