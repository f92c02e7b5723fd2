"""Episodes, trainers and samplers for tests that run in pytest's own process."""

import json
import random
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from launch import launch
from safetensors.torch import load_file

import nano_grpo as grpo
from checks.tiny import LETTER_TASK, TEMPLATE
from plumbing.preflight import memory
from plumbing.reports import card
from plumbing.storage.stored import read_log
from plumbing.training import checkpoint, exits, models, process
from plumbing.training.format import checkpoints

ASK = [{"role": "user", "content": "hi"}]
SGD_RATE = 1024.0  # large, so that a step is not lost in the rounding of the weights
ASYNC_SCHEDULER = False  # for `sampler_for`
# Like Qwen3's: a reply loses its reasoning once a user message follows it.
FORGETFUL = (
    TEMPLATE.replace(
        "{{ m.content }}",
        "{{ m.content.split('</think>')[-1] if m.role == 'assistant' and not loop.last "
        "else m.content }}",
    )
    + "{% if enable_thinking is false %}<think></think>{% endif %}"
)
TOOL_TEMPLATE = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}" + TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function.name }}</tool_call>{% endfor %}",
)


def config(model="", **settings):
    small = {"task": str(LETTER_TASK), "group_size": 4, "max_tokens": 12, "max_model_len": 2048}
    return grpo.Config(model=model, **small | {"max_grad_norm": 0.0} | settings)


def episode(prompt=(5,), reply=(6,), reward=0.0, truncated=False):
    made = grpo.Episode({}, reward=reward, truncated=truncated, lengths=[len(reply)])
    made.extend(list(prompt))
    made.extend(list(reply), [0.0] * len(reply))
    return made


def assign(groups, cfg):
    """What the loop does between sampling and the update."""
    grpo.assign_advantages(groups, cfg)
    grpo.assign_weights(groups, cfg)


def task_for(cfg):
    return grpo.Task(cfg.task, cfg.task_args, cfg.max_turns, cfg.reward_timeout)


def task_of(build_prompt=lambda problem, replies: ASK, reward=lambda p, replies: {"r": 0}, **more):
    """A real Task, around these functions."""
    task = task_for(config(**more))
    task._module.build_prompt, task._module.reward = build_prompt, reward
    return task


def stock_model(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options)


def stock_logprobs(model, tokens, temperature=1.0):
    """Each token's log-probability after the first, one sequence alone."""
    ids = torch.tensor(tokens)
    logits = model(ids[None]).logits[0, :-1].float() / temperature
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def random_groups(folder, rewards, seed=0):
    """Groups with these rewards, of uneven lengths, as if that model had sampled them."""
    rng, model, groups = random.Random(seed), stock_model(folder), []
    for row in rewards:
        prompt = [7, 8, *rng.choices(range(3, 200), k=rng.randint(1, 9))]
        groups.append(
            [episode(prompt, rng.choices([9, 10, 11], k=rng.randint(1, 12)), r) for r in row]
        )
        for e in groups[-1]:
            e.logprobs[len(prompt) :] = stock_logprobs(model, e.tokens)[len(prompt) - 1 :].tolist()
    return groups


def sgd_trainer(cfg):
    """The real trainer and engine with plain SGD, since Adam would hide a wrong scale."""
    with patch("torch.optim.AdamW", lambda weights, lr, *_, **__: torch.optim.SGD(weights, lr)):
        return grpo.Trainer(cfg, process.start())


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def gradient_of_update(trainer, groups, cfg):
    """The gradient that one update applies, by name, and the update's metrics."""
    before = weights_of(trainer.model)
    metrics = trainer.update(groups, cfg, SGD_RATE)
    after = weights_of(trainer.model)
    return {name: (before[name] - after[name]) / SGD_RATE for name in before}, metrics


def relative_gap(ours, theirs):
    assert ours.keys() == theirs.keys()
    difference = torch.cat([(ours[name] - theirs[name]).flatten() for name in theirs])
    return (difference.norm() / torch.cat([g.flatten() for g in theirs.values()]).norm()).item()


@torch.no_grad()
def disturb(model, size=0.01, seed=1):
    """Move every trained weight, as some steps of training would have."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight += size * torch.randn(weight.shape, generator=generator)


@cache  # for good: collecting an engine would end the process group
def _sampler(folder, max_model_len, settings, async_scheduler):
    from vllm.platforms.cpu import CpuPlatform

    cfg = config(folder, max_model_len=max_model_len, **dict(settings))
    check = CpuPlatform.check_and_update_config

    def check_then_choose(vllm_config):  # a CPU's own check turns it off
        check(vllm_config)
        vllm_config.scheduler_config.async_scheduling = async_scheduler

    with patch.object(CpuPlatform, "check_and_update_config", staticmethod(check_then_choose)):
        device = process.start()
        limits = memory.vllm_limits(cfg, device)
        return grpo.Sampler(None, None, grpo.vllm_settings(cfg, device) | limits)


def sampler_for(cfg, task=None, **settings):
    """A real vLLM engine, shared between tests, holding the start weights of `cfg.model`."""
    sampler = _sampler(cfg.model, cfg.max_model_len, tuple(settings.items()), ASYNC_SCHEDULER)
    sampler.task, sampler.chat = task or task_for(cfg), grpo.Chat(models.tokenizer(cfg.model))
    resync(grpo.load_model(cfg, process.start()), sampler)
    return sampler


def resync(model, sampler):
    sampler.engine.sleep()
    grpo.sync(model, sampler)
    sampler.engine.wake()


def topics(count):
    return [{"topic": f"no. {n}"} for n in range(count)]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed_metrics(run):
    rows = read_log(run)
    return [{k: v for k, v in row.items() if not k.startswith("seconds/")} for row in rows]


def saved_weights(folder):
    return load_file(folder / "model.safetensors")


def same_weights(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[n], theirs[n]) for n in ours)


def watch(monkeypatch, sampler, **changes):
    """Record each request that reaches the engine, and change its sampling parameters."""
    engine, requests = sampler.llm.llm_engine, []
    add_request = engine.add_request

    def add(name, prompt, params):
        for key, value in changes.items():
            setattr(params, key, value)
        requests.append((name, prompt["prompt_token_ids"], params))
        return add_request(name, prompt, params)

    monkeypatch.setattr(engine, "add_request", add)
    return requests


def started(cfg, script=grpo.__file__):
    """A run as it stands before the models load: its Start, task, chat and data."""
    start, task = grpo.Start(cfg, Path(script)), task_for(cfg)
    chat = grpo.Chat(models.tokenizer(cfg.model))
    return SimpleNamespace(start=start, task=task, chat=chat, data=start.read_data(task, chat))


@contextmanager
def weightless_run(cfg, script=grpo.__file__):
    """A run in which nothing trains. A checkpoint is the start model, and a file with its step."""
    run, state = started(cfg, script), grpo.TrainState(grpo.Queue())
    trainer = SimpleNamespace(updates=0, engine=SimpleNamespace(global_steps=0))
    with patch.object(checkpoint, "load", return_value={"fields": vars(state)}):
        run.folder = run.start.restore(trainer, state)

    def write(trainer, fields, export, draft):
        shutil.copytree(models.model_folder(export.base), draft, dirs_exist_ok=True)
        (draft / "resume").mkdir()
        for name in ("model_states.pt", "optim_states.pt"):
            torch.save({}, draft / "resume" / name)
        (draft / "step.safetensors").write_text(str(run.folder.step))
        return {}

    def save(step):
        run.folder.end_step(step, state)
        run.folder.save()
        exits.state.has_work = False

    run.save = save
    run.publish = lambda: card.publish(cfg, run.task, run.chat, run.data.eval_sets, run.folder.step)
    with patch.object(checkpoint, "begin", write), run.start, run.folder:
        yield run


def assert_resumes_exactly(flags, folder):
    """The module `fork`, stopped after step 2, and with a reward that fails then. -> its log."""
    whole, stopped, failed = (folder / name for name in ("whole", "stopped", "failed"))
    job = launch("fork", *flags, "--out", stopped, "--steps", 2)
    assert job.status == 0, job.output
    env = {"LETTER_TASK_FAILS": f"2 {failed / 'metrics.jsonl'}"}
    job = launch("fork", *flags, "--out", failed, env=env)
    assert "This failure was asked for" in job.output and list(checkpoints(failed)) == [2]
    for out in (whole, stopped, failed):
        job = launch("fork", *flags, "--out", out, "--resume")
        assert job.status == 0, job.output
        assert untimed_metrics(out) == untimed_metrics(whole)
        assert same_weights(saved_weights(out / "model"), saved_weights(whole / "model"))
    return untimed_metrics(whole)
