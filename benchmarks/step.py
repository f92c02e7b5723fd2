"""The first step of `countdown-cpu`, repeated: our sampling loop, and the whole beside TRL's."""

import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import util
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import tyro

import nano_grpo as grpo
from benchmarks import measure
from plumbing import models, process, report, settings
from plumbing.curves import draw_curves
from plumbing.problems import Problem
from plumbing.workers import Workers


def against_generate(
    sampler: grpo.Sampler, problems: list[Problem], cfg: Any, repeats: int
) -> None:
    engine = sampler.llm.llm_engine
    with patch.object(engine, "add_request", wraps=engine.add_request) as added:
        sampler.sample(problems, cfg, "bench")
    _, prompts, params = zip(*(call.args for call in added.call_args_list))

    def cold(job: Any, *args: Any, **options: Any) -> float:
        sampler.llm.reset_prefix_cache()
        return measure.timed(partial(job, *args, **options))

    sides = {
        "llm.generate": partial(cold, sampler.llm.generate, prompts, params, use_tqdm=False),
        "our loop": partial(cold, sampler.sample, problems, cfg, "bench"),
    }
    print("\nSampling and grading, against a bare llm.generate of the same requests")
    measure.show(measure.alternate(sides, repeats))


class Lockstep(Workers):
    """Starts no turn until the last one's slowest reply has ended."""

    def continuing(self, wait: bool) -> Iterator[str]:
        while wait and self.busy:
            yield from super().continuing(wait)


def against_lockstep(sampler: grpo.Sampler, cfg: Any, repeats: int) -> None:
    """Six turns, whose replies are mostly short and now and then long, as Wordle's are."""
    params = sampler.params

    def uneven(cfg: grpo.Config, seed: int, top_p: float) -> Any:
        made = params(cfg, seed, top_p).clone()
        made.min_tokens = min(40, round(random.Random(seed).expovariate(1 / 8)))
        made.logit_bias = {sampler.chat.stop_tokens[0]: 100.0}
        return made

    def play(workers: type) -> float:
        sampler.llm.reset_prefix_cache()
        with patch.object(grpo, "Workers", workers):
            return measure.timed(partial(sampler.sample, [{}], cfg, "bench"))

    cfg = replace(cfg, max_turns=6, max_tokens=64, group_size=8)
    task = SimpleNamespace(
        build_prompt=lambda *_: [{"role": "user", "content": "Guess."}], reward=lambda *_: {"r": 0}
    )
    with patch.object(sampler, "params", uneven), patch.object(sampler, "task", task):
        sides = {"our loop": partial(play, Workers), "turn by turn": partial(play, Lockstep)}
        print("\n8 episodes of 6 uneven turns, against waiting for each turn's slowest reply")
        measure.show(measure.alternate(sides, repeats))


def trl_step(sampler: grpo.Sampler, problems: list[Problem], cfg: Any) -> Any:
    from benchmarks.trl_side import TrlSide

    def reward(completions: list[str], number: list[int], **_: Any) -> list[float]:
        pairs = zip(number, completions)
        return [sum(sampler.task.reward(problems[n], ["<think>" + c]).values()) for n, c in pairs]

    messages = [sampler.task.build_prompt(problem, []) for problem in problems]
    prompts = [sampler.chat.tokenizer.decode(sampler.chat.encode(each)) for each in messages]
    return TrlSide(cfg, prompts, reward, micro=4).step


def whole_step(sampler: grpo.Sampler, data: grpo.Data, cfg: Any, repeats: int) -> None:
    trainer, folder = grpo.Trainer(cfg, process.start()), grpo.RunFolder(cfg, "", [])
    folder.open()
    log = grpo.Report(cfg, folder, sampler.chat.tokenizer.decode)
    rests = []

    def ours() -> float:
        groups: list[grpo.Group] = []
        metrics: dict[str, float] = {}
        sampling = measure.timed(lambda: groups.extend(sampler.sample(data.draw(1), cfg, "step 1")))
        rest = measure.timed(partial(grpo.compare, groups, cfg))
        rest += measure.timed(partial(sampler.llm.sleep, level=2))
        training = measure.timed(lambda: metrics.update(trainer.update(groups, cfg, 0.0)))
        rest += measure.timed(partial(grpo.sync, trainer.model, sampler.llm))
        with patch.object(report, "say"), patch.object(report, "REDRAW_SECONDS", float("inf")):
            rest += measure.timed(partial(log.log, 1, metrics, groups))
        drawing = measure.timed(partial(draw_curves, folder.path))
        rest += drawing * min(1, (sampling + training) / report.REDRAW_SECONDS)
        rests.append(rest / (sampling + training + rest))
        return sampling + training + rest

    sides = {"nano-grpo": ours}
    if util.find_spec("trl"):
        sides["TRL"] = trl_step(sampler, data.draw(1), cfg)
    print("\nThe whole step. TRL samples with transformers here, not with vLLM", flush=True)
    notes = {name: f"peak {measure.peak_gib(side):.1f} GiB" for name, side in sides.items()}
    measure.show(measure.alternate(sides, repeats), notes)
    print(f"  All but sampling and training: {median(rests[1:]):.1%} of our step.")


def main(repeats: int = 3, flags: tuple[str, ...] = ()) -> None:
    """`flags` go to the trainer, each as --name=value."""
    with tempfile.TemporaryDirectory() as out:
        cfg = settings.parse(grpo.Config, ["--recipe", "countdown-cpu", "--out", out, *flags])
        task, chat = grpo.Task(cfg), grpo.Chat(models.tokenizer(cfg.model))
        data = grpo.Data(cfg, task, chat.encode)
        sampler = grpo.Sampler(task, chat, grpo.vllm_settings(cfg, process.start()))
        print(measure.hardware())
        against_generate(sampler, data.draw(1), cfg, 2 * repeats)
        against_lockstep(sampler, cfg, repeats)
        whole_step(sampler, data, cfg, repeats)


if __name__ == "__main__":
    tyro.cli(main)
