"""Episodes through the real vLLM. To make a random model say something, we limit its tokens."""

import asyncio
import os
import random
import sys
import threading
from dataclasses import replace

import helpers
import numpy as np
import pytest
import torch
from helpers import (
    ASK,
    FORGETFUL,
    config,
    sampler_for,
    stock_logprobs,
    stock_model,
    task_for,
    task_of,
    topics,
    watch,
)

import nano_grpo as grpo
from checks.tiny import TEMPLATE, tiny_model, tiny_tokenizer
from plumbing.data import order
from plumbing.preflight import memory
from plumbing.training import models

END_OF_TEXT, END_OF_TURN = 0, 2


@pytest.fixture(autouse=True, params=["one pass at a time", "CUDA's async scheduler"])
def scheduler(request, monkeypatch):
    """A GPU plans the next pass while one runs, so a call of `step` may return nothing."""
    monkeypatch.setattr(helpers, "ASYNC_SCHEDULER", "async" in request.param)


def test_the_engine_has_the_scheduler_that_the_test_asks_for(tiny):
    scheduling = sampler_for(config(tiny)).llm.llm_engine.vllm_config.scheduler_config
    assert scheduling.async_scheduling == helpers.ASYNC_SCHEDULER


def episodes_of(sampler, cfg, problems=({},), label="any"):
    return [e for group in sampler.sample(problems, cfg, label) for e in group]


@pytest.mark.parametrize("stop", [END_OF_TEXT, END_OF_TURN])
def test_either_end_token_finishes_a_reply_and_is_trained_though_one_is_the_pad(
    tiny, monkeypatch, stop
):
    cfg = config(tiny, max_tokens=60)
    sampler = sampler_for(cfg, task_of())
    watch(monkeypatch, sampler, allowed_token_ids=[70, stop])
    for e in episodes_of(sampler, cfg):
        assert e.tokens[-1] == stop and e.mask[-1] and not e.truncated
        assert sum(e.mask) == len(e.replies[0]) + 1 == e.lengths[0]


@pytest.mark.parametrize("stop", ["b", "ba", "a", "|"])
def test_a_stop_string_is_kept_whole_and_the_next_prompt_closes_the_turn(tiny, monkeypatch, stop):
    cfg = config(tiny, stop=(stop,), max_turns=2, max_tokens=200, group_size=8)
    sampler = sampler_for(cfg, task_of())
    tokenizer = sampler.chat.tokenizer
    free = [*tokenizer.convert_tokens_to_ids(["a", "b", "ab", "x"]), 300, END_OF_TURN]
    watch(monkeypatch, sampler, allowed_token_ids=free)
    episodes, follows = episodes_of(sampler, cfg), sampler.chat.encode(ASK, first=False)
    for e in episodes:
        start = e.mask.index(True)
        sampled, rest = e.tokens[start : start + e.lengths[0]], e.tokens[start + e.lengths[0] :]
        text, closed = tokenizer.decode(sampled), sampled[-1] == END_OF_TURN
        if closed:
            assert e.replies[0] == text.removesuffix("<|im_end|>") and stop not in e.replies[0]
        else:  # the last token may run past the string: "ab" ends at "a"
            assert e.replies[0] == text[: text.index(stop)] + stop
            assert stop not in tokenizer.decode(sampled[:-1])
        assert rest[: len(follows) - closed] == follows[closed:] and not e.truncated
    assert any(e.replies[0].endswith(stop) for e in episodes) == (stop != "|")


def test_the_reply_cap_ends_the_episode_as_truncated_and_it_is_still_graded(tiny, monkeypatch):
    cfg = config(tiny, max_turns=3, max_tokens=5)
    parts = {"a": 1.0, "b": 0.5, "_note": 9.0}
    sampler = sampler_for(cfg, task_of(reward=lambda problem, replies: parts))
    watch(monkeypatch, sampler, allowed_token_ids=[70])
    (e, *_) = episodes_of(sampler, cfg)
    assert (e.truncated, e.lengths, len(e.replies[0])) == (True, [5], 5)
    assert (e.parts, e.reward) == (parts, 1.5)


def test_the_samplers_log_probabilities_are_the_models_at_the_temperature(tiny):
    cfg = config(tiny, temperature=0.5)
    for e in episodes_of(sampler_for(cfg), cfg, topics(1)):
        expected = stock_logprobs(stock_model(tiny), e.tokens, 0.5) * torch.tensor(e.mask[1:])
        assert e.logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_models_own_top_k_and_penalty_do_not_reach_training(tmp_path, monkeypatch):
    cfg = config(tiny_model(tmp_path))
    shipped = '{"do_sample": true, "top_k": 2, "top_p": 0.1, "repetition_penalty": 1.1}'
    (tmp_path / "generation_config.json").write_text(shipped)
    sampler = sampler_for(cfg)
    requests = watch(monkeypatch, sampler)
    episodes = episodes_of(sampler, cfg, topics(1))
    assert {(p.top_k, p.top_p, p.repetition_penalty) for *_, p in requests} == {(0, 1, 1)}
    assert max(lp for e in episodes for lp, chosen in zip(e.logprobs, e.mask) if chosen) < -2


def test_every_episode_step_and_seed_samples_differently_and_the_same_again(tiny):
    cfg = config(tiny)
    sampler = sampler_for(cfg, task_of())

    def texts(seed, label):
        return [
            tuple(e.tokens) for e in episodes_of(sampler, replace(cfg, seed=seed), [{}, {}], label)
        ]

    assert len({*texts(0, "step 1"), *texts(0, "step 2"), *texts(1, "step 1")}) == 24
    assert texts(0, "step 1") == texts(0, "step 1")


def test_reseeding_the_global_generators_does_not_change_the_order_of_problems():
    def drawn(global_seed):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(global_seed)
        order._epoch.cache_clear()
        return order.shuffled(50, 8, seed=3, batch=2)

    assert drawn(0) == drawn(1) != order.shuffled(50, 8, seed=4, batch=2)


def test_sampled_tokens_are_kept_even_where_their_text_encodes_otherwise(tiny, monkeypatch):
    cfg = config(tiny, max_turns=2, max_tokens=200, group_size=16)
    sampler = sampler_for(cfg, task_of())
    a, b, ab = sampler.chat.tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    requests = watch(monkeypatch, sampler, allowed_token_ids=[a, b, END_OF_TURN])
    episodes = episodes_of(sampler, cfg)
    assert any("ab" in e.replies[0] for e in episodes)
    assert sampler.chat.tokenizer.encode("ab") == [ab]
    assert not any(
        ab in tokens for tokens in [e.tokens for e in episodes] + [r[1] for r in requests]
    )


def test_a_token_beyond_the_tokenizer_has_no_text_and_breaks_nothing(tiny, monkeypatch, device):
    cfg = config(tiny, max_turns=2, max_tokens=200)
    sampler = sampler_for(cfg, task_of())
    watch(monkeypatch, sampler, logit_bias={300: 30.0, END_OF_TURN: 29.0})
    episodes = episodes_of(sampler, cfg)
    assert len(sampler.chat.tokenizer) < 300
    assert any(300 in e.tokens for e in episodes)
    assert all(e.replies == ["", ""] for e in episodes)
    assert grpo.token_logprobs(grpo.load_model(cfg, device), episodes, cfg)[0].isfinite().all()


def test_an_episode_that_would_outgrow_the_context_ends_and_is_scored(tiny, monkeypatch):
    cfg = config(tiny, max_model_len=64, max_turns=5, group_size=1)
    task = task_of(lambda p, replies: [{"role": "user", "content": "x" * (10 if replies else 40)}])
    sampler = sampler_for(cfg, task)
    requests = watch(monkeypatch, sampler, allowed_token_ids=[END_OF_TURN])
    (e,) = episodes_of(sampler, cfg)
    assert (len(e.tokens), e.truncated, e.parts, len(requests)) == (60, True, {"r": 0}, 1)


def test_a_reply_stops_at_the_end_of_the_context(tiny, monkeypatch):
    cfg = config(tiny, max_model_len=64, max_tokens=64)
    sampler = sampler_for(cfg, task_of())
    watch(monkeypatch, sampler, allowed_token_ids=[70])
    assert {(len(e.tokens), e.truncated) for e in episodes_of(sampler, cfg)} == {(64, True)}


def test_more_prompt_tokens_than_one_engine_step_takes_are_sampled(tiny):
    cfg = config(tiny, group_size=1, max_tokens=2)
    problems = [{"topic": f"{n} " + "x" * 700} for n in range(24)]
    assert [len(e.replies) for e in episodes_of(sampler_for(cfg), cfg, problems)] == [1] * 24


def test_a_cache_too_small_for_every_episode_changes_no_reply(tiny, monkeypatch):
    cfg = config(tiny, max_tokens=60, max_model_len=128)
    roomy = episodes_of(sampler_for(config(tiny)), cfg, topics(2))
    limits = {"max_num_seqs": 64, "kv_cache_memory_bytes": 8 * 32 * 1024}  # 8 blocks of 32 tokens
    monkeypatch.setattr(memory, "vllm_limits", lambda *_: limits)
    cramped = episodes_of(sampler_for(cfg), cfg, topics(2))
    assert [e.tokens for e in cramped] == [e.tokens for e in roomy]


def test_starting_vllm_leaves_no_library_preloaded_for_graders(tiny):
    sampler_for(config(tiny))
    assert "libgomp" not in os.environ["LD_PRELOAD"]


def test_a_prefill_is_prompt_for_the_loss_and_reply_for_the_reward(tiny):
    cfg, calls = config(tiny), []
    task = task_of(
        lambda p, replies: calls.append(1) or [*ASK, {"role": "assistant", "content": "So"}]
    )
    sampler = sampler_for(cfg, task)
    for e in episodes_of(sampler, cfg):
        prompt = sampler.chat.tokenizer.decode(e.tokens[: e.mask.index(True)])
        assert prompt == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nSo"
        assert e.replies[0].startswith("So")
    assert calls == [1]


def test_no_turn_waits_for_another_episodes_grading(tiny, monkeypatch):
    cfg, third_turn = config(tiny, max_turns=3, group_size=1), threading.Event()

    def build_prompt(problem, replies):
        return [] if replies and problem["slow"] else ASK

    def reward(problem, replies):
        return {"r": float(third_turn.wait(60) if problem["slow"] else not third_turn.set())}

    sampler = sampler_for(cfg, task_of(build_prompt, reward))
    watch(monkeypatch, sampler, allowed_token_ids=[END_OF_TURN])
    episodes = episodes_of(sampler, cfg, [{"slow": True}, {"slow": False}])
    assert [(len(e.replies), e.reward) for e in episodes] == [(1, 1), (3, 1)]


@pytest.mark.parametrize("template", ["SmolLM2's", "one that drops reasoning"])
def test_each_wordle_turn_extends_the_last_ones_ids_and_only_replies_carry_loss(
    tiny, tmp_path, monkeypatch, template
):
    if template == "SmolLM2's":
        tokenizer = models.tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
        tiny = tiny_model(tmp_path, "llama", vocab_size=len(tokenizer))
        tokenizer.save_pretrained(tiny)
    else:
        tokenizer = tiny_tokenizer(FORGETFUL)
    cfg = config(tiny, task="wordle", max_turns=6, max_tokens=100, group_size=2)
    wordle, thought = task_for(cfg), "<think>hm</think><guess>[SLATE]</guess>"

    def build_prompt(problem, replies):
        messages = wordle.build_prompt(problem, replies)
        return messages and [*messages, {"role": "assistant", "content": thought}]

    sampler = sampler_for(
        cfg, task_of(build_prompt, lambda problem, replies: wordle.reward(problem, replies))
    )
    sampler.chat = grpo.Chat(tokenizer, thinking=True)
    free = [*tokenizer.encode("x y", add_special_tokens=False), END_OF_TURN]
    requests = watch(monkeypatch, sampler, allowed_token_ids=free)
    for g, e in enumerate(episodes_of(sampler, cfg, [{"word": "heart"}])):
        seeds = [random.Random(f"0 any 0.{g} {turn}").getrandbits(63) for turn in range(6)]
        prompts = [tokens for _, tokens, params in requests if params.seed in seeds]
        assert len(prompts) == len(e.replies) == 6
        assert all(prompt == e.tokens[: len(prompt)] for prompt in prompts)
        spans = [range(len(prompt), len(prompt) + n) for prompt, n in zip(prompts, e.lengths)]
        assert [t for t, chosen in enumerate(e.mask) if chosen] == [t for s in spans for t in s]

        history = []  # what a template that forgets nothing makes of the whole game
        for turn, reply in enumerate(e.replies):
            history += wordle.build_prompt(e.problem, e.replies[:turn])
            history.append({"role": "assistant", "content": reply})
        plain = tokenizer.chat_template if template == "SmolLM2's" else TEMPLATE
        whole = tokenizer.apply_chat_template(history, chat_template=plain, tokenize=False)
        assert tokenizer.decode(e.tokens) + "\n" == whole
        assert "XXGYY" in whole.replace(" ", "")


def test_first_requests_go_in_order_before_any_pass(tiny, monkeypatch):
    cfg = config(tiny, max_tokens=1)
    sampler = sampler_for(cfg)
    requests, before = watch(monkeypatch, sampler), sampler.engine.passes
    episodes_of(sampler, cfg, topics(3), label="step 1")
    labels = [f"0 step 1 {p}.{g} 0" for p in range(3) for g in range(4)]
    seeds = [random.Random(label).getrandbits(63) for label in labels]
    assert [params.seed for *_, params in requests] == seeds
    assert sampler.engine.passes - before <= 1 + helpers.ASYNC_SCHEDULER


def test_sampling_works_inside_a_notebooks_event_loop(tiny):
    async def cell():
        episodes = episodes_of(sampler_for(config(tiny)), config(tiny), topics(1))
        await asyncio.sleep(0)
        return episodes

    assert len(asyncio.run(cell())) == 4


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: next(iter([])), sys.exit])
def test_a_rewards_fault_reaches_the_caller_and_leaves_the_engine_empty(tiny, monkeypatch, fault):
    cfg = config(tiny, max_tokens=200)
    sampler = sampler_for(cfg, task_of(reward=lambda problem, replies: fault()))
    watch(monkeypatch, sampler, logit_bias={END_OF_TURN: 3.0})
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        episodes_of(sampler, cfg, [{}] * 4)
    sampler.task = task_of()
    assert len(episodes_of(sampler, cfg)) == 4
