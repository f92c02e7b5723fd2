"""vLLM in this process, behind one coroutine, `generate`. Also the checks on its weights."""

import asyncio
import gc
import os
import sys
import tempfile
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, TypeVar
from unittest.mock import Mock

import numpy as np
import torch
from tqdm import tqdm

from plumbing.messages import UserError, say
from plumbing.training import exits, models, process, ranks
from plumbing.training.clock import timed

T = TypeVar("T")

THREADS = 256  # for a task's calls, which mostly wait: for a grader's process, or for a server
IDLE_SECONDS = 0.05  # between looks for a request to stop, while there is nothing to decode


def required_settings(model: str, dtype: str, on_gpu: bool) -> dict[str, Any]:
    """What vLLM needs to share a process and a device with the trainer."""
    return {
        "distributed_executor_backend": "external_launcher",  # in this process, one per rank
        "gpu_memory_utilization": 0.2,  # only the share that must be free at the start
        "enable_sleep_mode": on_gpu,
        "enforce_eager": not on_gpu,
        "enable_chunked_prefill": on_gpu,  # on a CPU, vLLM crashes on half of a seeded prompt
        "block_size": None if on_gpu else 32,  # a CPU's default, 128, would share few prompts
        "use_tqdm_on_load": False,
        **_for_qwen3_5(model, dtype),
    }


def _for_qwen3_5(model: str, dtype: str) -> dict[str, Any]:
    """On a CPU, vLLM needs help with Qwen3.5."""
    if process.has_gpu() or not models.model_config(model).model_type.startswith("qwen3_5"):
        return {}
    if dtype != "bfloat16":
        raise UserError(f"On a CPU, vLLM runs {model} only with --dtype bfloat16.")
    # Its module imports this one, which needs torchvision, and which text does not use.
    sys.modules.setdefault("transformers.models.qwen2_vl.image_processing_qwen2_vl", Mock())
    from vllm.model_executor.models import ModelRegistry, qwen3_5

    ModelRegistry.register_model("Qwen3_5ForCausalLM", qwen3_5.Qwen3_5ForCausalLM)
    return {"enable_prefix_caching": False}


def sampling_params(**choices: Any) -> Any:
    """vLLM's SamplingParams, set to return a whole reply with its tokens' log-probabilities."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    return SamplingParams(
        logprobs=0,  # only the chosen token's
        flat_logprobs=True,
        detokenize=bool(choices.get("stop")),  # vLLM needs the text only to find a stop string
        skip_special_tokens=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        **choices,
    )


class Engine:
    def __init__(self, settings: dict[str, Any]) -> None:
        from vllm import LLM

        gc.freeze()  # or vLLM searches the libraries' objects for garbage, three times as it starts
        with starting_vllm():
            self.llm = LLM(**settings)
        self.passes = 0  # through the model, so far
        self.on_wake: Callable[[], None] | None = None  # the sync that the next `wake` makes
        self._server = self.llm.llm_engine
        self._names = (f"reply {number}" for number in count())
        self._replies: dict[str, asyncio.Future[Any]] = {}  # those that are awaited
        self._can_stay_awake: Callable[[], bool] = lambda: False
        self._count_updates: Callable[[], int] = lambda: 0
        self._synced_updates = 0

    def follow(self, deepspeed_engine: Any, can_stay_awake: Callable[[], bool]) -> None:
        """From now on, refuse to sample if that engine has made an update since the last sync."""
        self._count_updates = lambda: deepspeed_engine.global_steps
        self._can_stay_awake = can_stay_awake

    @property
    def asleep(self) -> bool:
        return self._server.is_sleeping()

    @timed("sync")
    def sleep(self) -> None:
        """Hand the device to the trainer. To sample again takes a new sync."""
        exits.stop_if_requested()  # the last chance before an update
        self.on_wake = None
        if not self.asleep:  # level 0 only pauses, and level 2 gives up the weights and the cache
            self.llm.sleep(level=0 if self._can_stay_awake() else 2)

    @timed("sync")
    def wake(self) -> None:
        """Make the sync that is waiting, if there is one."""
        sync, self.on_wake = self.on_wake, None
        if sync:
            sync()
            self._synced_updates = self._count_updates()
        if self.asleep or self._synced_updates != self._count_updates():
            raise RuntimeError("The sampler is asleep, or has old weights: sync before sampling.")

    async def generate(self, tokens: Sequence[int], params: Any) -> Any:
        """The reply to these tokens. Only a coroutine that `run` runs can await it."""
        name = next(self._names)
        self._server.add_request(name, {"prompt_token_ids": list(tokens)}, params)
        self._replies[name] = asyncio.get_running_loop().create_future()
        self._wanted.set()
        reply = await self._replies[name]
        if not np.isfinite(reply.logprobs.logprobs).all():
            raise exits.DeadSampler("The sampler's log-probabilities (vLLM's) are not finite.")
        return reply

    def run(self, jobs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """Run coroutines side by side, and return their results."""
        self.wake()
        try:
            with timed("sample"), _event_loop() as loop:
                results = loop.run_until_complete(self._serve(jobs))
        finally:
            if self._replies:
                self._server.abort_request(list(self._replies))
                self._replies.clear()
            exits.stop_if_requested()  # a signal may have killed graders: rewards are in doubt
        return results

    async def _serve(self, jobs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        self._wanted = asyncio.Event()  # is there anything to do?
        tasks = [asyncio.create_task(job) for job in jobs]
        everything = asyncio.gather(*tasks)
        everything.add_done_callback(lambda _: self._wanted.set())
        hidden = None if ranks.is_first() else True  # None: unless there is a terminal
        with tqdm(desc="groups", total=len(tasks), leave=False, delay=5, disable=hidden) as bar:
            for task in tasks:
                task.add_done_callback(lambda _: bar.update())
            while not everything.done():
                exits.stop_if_requested()
                if self._replies:
                    self._decode()
                    await asyncio.sleep(0)  # the jobs that got a reply go on
                else:
                    self._wanted.clear()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._wanted.wait(), IDLE_SECONDS)
        return everything.result()

    def _decode(self) -> None:
        """One pass through the model, which adds a token to every unfinished reply."""
        self.passes += 1
        for finished in self._server.step():
            self._replies.pop(finished.request_id).set_result(finished.outputs[0])


@contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Unlike asyncio.run, this works in a notebook, and does not wait for a stuck thread."""
    loop, notebooks = asyncio.new_event_loop(), asyncio._get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(THREADS))
    loop.set_exception_handler(lambda *_: None)  # `run` raises the first, and that is enough
    asyncio._set_running_loop(None)
    try:
        yield loop
    finally:
        left = asyncio.all_tasks(loop)
        for task in left:
            task.cancel()
        if left:
            loop.run_until_complete(asyncio.wait(left))
        loop.close()
        asyncio._set_running_loop(notebooks)


@contextmanager
def starting_vllm() -> Iterator[None]:
    """Hold back what vLLM prints as it starts, its C++ included. Show it if that fails."""
    preload = os.environ.get("LD_PRELOAD", "")  # a CPU's vLLM sets it, and graders must not get it
    with tempfile.TemporaryFile() as held:
        exits.real_stderr.append(os.dup(2))
        if not process.verbose():
            say("Starting vLLM. Set VLLM_LOGGING_LEVEL=INFO to watch it.")
            os.dup2(held.fileno(), 2)
        try:
            yield
            held.truncate(0)
        finally:
            os.environ["LD_PRELOAD"] = preload
            os.dup2(exits.real_stderr[-1], 2)
            os.close(exits.real_stderr.pop())
            held.seek(0)
            sys.stderr.write(held.read().decode(errors="replace"))


# ---- Checks on a sync ----


def finish_reload(llm: Any, sent: Iterable[tuple[str, torch.Tensor]]) -> None:
    """vLLM fuses and repacks some of the tensors that it was sent. The others must equal ours."""

    def compare(served: Any) -> list[bool]:
        _repack_head(served)
        theirs = dict(served.named_parameters())
        equal = []
        for name, ours in sent:
            if name in theirs and theirs[name].shape == ours.shape:
                equal.append(torch.equal(ours, theirs[name]))
        return equal

    (arrived,) = llm.apply_model(compare)
    if not arrived or not all(arrived):
        raise RuntimeError("The sync failed: the sampler's weights are not the policy's.")


def _repack_head(served: Any) -> None:
    """On a CPU, vLLM computes logits from a packed copy of the head, which a reload misses."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    *_, head = (m for m in served.modules() if isinstance(m, VocabParallelEmbedding))
    head.quant_method.process_weights_after_loading(head)


@contextmanager
def guard(engine: Engine) -> Iterator[None]:
    """Around a sleep and a sync of the weights that vLLM has, its outputs must stay the same."""
    before = _probe(engine.llm)
    yield
    engine.wake()
    gap = np.abs(np.subtract(_probe(engine.llm), before)).mean()
    if not gap < (0.02 if process.has_gpu() else 1e-3):
        raise UserError(f"A sync corrupts this model in vLLM, by {gap:.3f}. See docs/models.md.")


def _probe(llm: Any) -> list[float]:
    """vLLM's log-probabilities of a few fixed tokens."""
    from vllm import SamplingParams

    tokens = list(range(min(16, llm.model_config.max_model_len - 1)))
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
    return [found[t].logprob for t, found in zip(tokens[1:], output.prompt_logprobs[1:])]
