from math import log
from unittest.mock import Mock, patch

import pytest
import torch
from helpers import config, disturb, episode, relative_gap, stock_logprobs, stock_model
from hypothesis import given, settings
from hypothesis import strategies as st
from textbook import textbook_varlen
from torch.nn.attention import varlen

import nano_grpo as grpo
from checks.tiny import tiny_model
from plumbing.messages import UserError
from plumbing.training import process, tree
from plumbing.training.weights import fuse_norms

CPU = torch.device("cpu")
# Few distinct tokens, so that episodes share beginnings, repeat and contain each other.
stretches = st.lists(st.sampled_from([1, 2, 7, 319]), min_size=1, max_size=5)
turns = st.lists(st.tuples(stretches, stretches), min_size=1, max_size=3)


def from_turns(pairs):
    made = grpo.Episode({})
    for prompt, reply in pairs:
        made.extend(prompt)
        made.extend(reply, [0.0] * len(reply))
    return made


def assert_equals_stock(ours, stock, episodes, temperature=1.0):
    ours.zero_grad()
    stock.zero_grad()
    logp, _ = grpo.token_logprobs(ours, episodes, config(temperature=temperature))
    factors = torch.rand(logp.shape, generator=torch.Generator().manual_seed(0))
    (logp * factors).sum().backward()
    for row, factor, e in zip(logp, factors, episodes):
        expected = stock_logprobs(stock, e.tokens, temperature) * torch.tensor(e.mask[1:])
        torch.testing.assert_close(row[1 : len(e.tokens)], expected, atol=1e-5, rtol=1e-6)
        assert not row[len(e.tokens) :].any()
        (expected * factor[1 : len(e.tokens)]).sum().backward()
    gradients = [{n: w.grad for n, w in model.named_parameters()} for model in (ours, stock)]
    assert relative_gap(*gradients) < 1e-5


@pytest.fixture(scope="module", params=tree.TREE_MODELS)
def pair(request, tmp_path_factory):
    settings = {"tie_word_embeddings": request.param != "llama", "initializer_range": 0.06}
    folder = tiny_model(tmp_path_factory.mktemp("model"), request.param, **settings)
    return grpo.load_model(config(folder), CPU), stock_model(folder)


@settings(max_examples=25)
@given(batch=st.lists(turns, min_size=1, max_size=6), temperature=st.sampled_from([1.0, 0.7]))
def test_the_tree_equals_the_stock_forward_of_each_episode_alone(pair, batch, temperature):
    assert pair[0].config._attn_implementation == "tree"
    assert_equals_stock(*pair, [from_turns(pairs) for pairs in batch], temperature)


@settings(max_examples=10)
@given(batch=st.lists(turns, min_size=1, max_size=6))
def test_one_varlen_call_a_layer_equals_the_stock_forward(pair, batch):
    with (
        patch.object(tree, "best_attention", lambda *_: tree.varlen_attention),
        patch.object(varlen, "varlen_attn", wraps=textbook_varlen) as calls,
    ):
        assert_equals_stock(*pair, [from_turns(pairs) for pairs in batch])
    assert calls.call_count == 2


def test_torchs_own_varlen_attn_takes_our_arguments():
    qkv = [torch.empty(n, heads, 32, device="meta") for n, heads in ((5, 4), (8, 2), (8, 2))]
    assert tree.varlen_attention(qkv, [3, 2], [3, 5], 0.1).shape == (5, 4, 32)


def with_no_gradient_for_keys(q, k, *args, **options):
    return textbook_varlen(q, k.detach() + 0 * k, *args, **options)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (textbook_varlen, ""),
        (lambda *args, **options: textbook_varlen(*args, **options, at_end=False), "differ"),
        (with_no_gradient_for_keys, "differ"),
        (Mock(side_effect=RuntimeError("needs Ampere")), "needs Ampere"),
        (varlen.varlen_attn, "CPU"),
    ],
    ids=["right", "aligned with the start", "wrong backward", "raises", "torch's, on a CPU"],
)
def test_varlen_is_used_only_if_it_agrees_with_the_loop(monkeypatch, capsys, kernel, reason):
    monkeypatch.setattr(process, "has_gpu", lambda: True)
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    best = tree.best_attention.__wrapped__  # past the cache
    assert best("cpu", torch.float32) is tree.loop_attention
    assert best("cpu", torch.bfloat16) is (tree.loop_attention if reason else tree.varlen_attention)
    said = capsys.readouterr().out
    assert reason in said and ("slower loop" in said) == bool(reason)


def test_the_head_makes_only_a_chunk_of_logits_at_a_time(pair, monkeypatch):
    sizes, read = [], grpo.read_logits
    monkeypatch.setattr(tree, "head_chunk", lambda on_gpu: 4)
    monkeypatch.setattr(
        grpo, "read_logits", lambda x, *rest: sizes.append(len(x)) or read(x, *rest)
    )
    assert_equals_stock(*pair, [episode([5] * 20, range(10))])
    assert sizes[:3] == [4, 4, 2]
    assert len(sizes) == 6  # made again for the backward pass, so none were kept


@pytest.mark.parametrize("used", [[1, 0], [0, 1], [1, 1]], ids=["logp", "entropy", "both"])
@pytest.mark.parametrize("frozen", [False, True], ids=["trained head", "frozen head"])
def test_the_chunked_head_has_the_gradient_of_the_whole_logits(monkeypatch, used, frozen):
    monkeypatch.setattr(tree, "head_chunk", lambda on_gpu: 4)
    torch.manual_seed(0)
    hidden, head = (
        torch.randn(10, 8).requires_grad_(),
        torch.randn(30, 8).requires_grad_(not frozen),
    )
    chosen, factors = torch.randint(30, (10,)), torch.randn(10, 2) * torch.tensor(used)
    factors[:4, 1] = 0  # the entropy counts even if the first chunk does not use it
    ours = tree.ChunkedHead.apply(hidden, head, chosen, 0.7, grpo.read_logits, True)
    exact = torch.distributions.Categorical(logits=hidden @ head.T / 0.7)
    expected = torch.stack([exact.log_prob(chosen), exact.entropy()], dim=1)
    torch.testing.assert_close(ours, expected)
    inputs = [hidden] if frozen else [hidden, head]
    torch.testing.assert_close(
        *(torch.autograd.grad(values, inputs, factors) for values in (ours, expected))
    )


def test_each_distinct_token_is_one_node():
    nodes, paths, branches = tree.prefix_tree([[5, 6, 7], [5, 6, 8, 9], [5, 6], [6, 6]])
    assert [path.tolist() for path in paths] == [[0, 1, 2], [0, 1, 3, 4], [0, 1], [5, 6]]
    assert branches == [3, 2, 0, 2]
    tokens, positions, parents = nodes
    assert (tokens.tolist(), positions.tolist()) == ([5, 6, 7, 8, 9, 6, 6], [0, 1, 2, 2, 3, 0, 1])
    assert parents[positions > 0].tolist() == [0, 1, 1, 3, 5]


UNSERVED = {
    "a sliding window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0},
    ),
    "a hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "soft-capping": ("gemma2", {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.05}),
    "divided logits": ("granite", {"logits_scaling": 4.0}),
    "scaled logits": ("cohere", {"logit_scale": 3.0}),
}


@pytest.mark.parametrize(("kind", "settings"), UNSERVED.values(), ids=UNSERVED)
def test_a_model_that_the_tree_does_not_serve_equals_its_stock_forward(tmp_path, kind, settings):
    folder = tiny_model(tmp_path, kind, **settings)
    ours = grpo.load_model(config(folder), CPU)
    assert not tree.tree_serves(ours.config)
    episodes = [episode(range(3, 9), range(20, 26)), episode(range(3, 9), [20, 9])]
    assert_equals_stock(ours, stock_model(folder), episodes)


def test_the_temperature_applies_to_log_probabilities_and_entropy():
    logp, entropy = grpo.read_logits(torch.tensor([[0, log(2)]] * 2), torch.tensor([0, 1]), 0.5).T
    assert logp.exp().tolist() == pytest.approx([0.2, 0.8])
    assert entropy[0].item() == pytest.approx(-0.2 * log(0.2) - 0.8 * log(0.8))


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_the_fp32_head_does_not_round_logits_to_bfloat16(tiny, prefix_tree):
    model = grpo.load_model(config(tiny, dtype="bfloat16", prefix_tree=prefix_tree), CPU)
    e, hidden = episode([5, 6], [7, 8, 9]), []
    model.model.norm.register_forward_hook(lambda *call: hidden.append(call[2][0, 1:4]))
    exact, rounded = (
        grpo.token_logprobs(model, [e], config(fp32_head=on))[0][0, 2:] for on in (True, False)
    )
    logits = hidden[0].double() @ model.lm_head.weight.double().T
    expected = logits.log_softmax(-1)[range(3), [7, 8, 9]]
    assert (exact - expected).abs().max() < 2e-6 < (rounded - expected).abs().max()


@given(batch=st.lists(turns, max_size=12), budget=st.integers(1, 60), shared=st.booleans())
def test_micro_batches_hold_each_episode_once_and_keep_to_the_budget(batch, budget, shared):
    episodes = [from_turns(pairs) for pairs in batch]
    batches = tree.micro_batches(episodes, budget, shared)
    assert sorted(id(e) for some in batches for e in some) == sorted(map(id, episodes))
    for some in batches:
        nodes = sum(tree.prefix_tree([e.tokens for e in some])[2])
        slots = len(some) * max(len(e.tokens) for e in some)
        assert len(some) == 1 or (nodes if shared else slots) <= budget


def test_a_shared_prompt_counts_once_against_the_budget():
    group = [episode(range(3, 23), [n, n]) for n in range(4)]
    assert [len(batch) for batch in tree.micro_batches(group, 28, tree=True)] == [4]
    assert [len(batch) for batch in tree.micro_batches(group, 27, tree=True)] == [3, 1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_start_compares_the_tree_with_the_padded_pass(tiny, monkeypatch, dtype):
    cfg = config(tiny, dtype=dtype, temperature=0.7)
    model, padded = grpo.load_model(cfg, CPU), grpo.padded_logprobs
    arguments = model, [5, 9, 200, 7, 31]
    grpo.check_tree(*arguments, cfg)
    monkeypatch.setattr(grpo, "padded_logprobs", lambda *args: (1.1 * padded(*args)[0], None))
    with pytest.raises(UserError, match="--no-prefix-tree"):
        grpo.check_tree(*arguments, cfg)
    grpo.check_tree(*arguments, config(tiny, prefix_tree=False))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_a_gpus_fused_norms_give_the_stock_gradient(kind, tmp_path):
    folder, gradients = tiny_model(tmp_path, kind), []
    fused = stock_model(folder)
    fuse_norms(fused)
    assert "forward" in vars(fused.model.norm)
    for model in (fused, stock_model(folder)):
        disturb(model)
        stock_logprobs(model, [5, 6, 7, 8]).sum().backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters()})
    assert relative_gap(*gradients) < 1e-5


def test_a_gradient_is_the_same_every_time_on_several_threads(tiny):
    cfg, threads, gradients = config(tiny), torch.get_num_threads(), set()
    model = grpo.load_model(cfg, CPU)
    episodes = [episode(range(3, 9), [10 + n, 5]) for n in range(300)]  # one parent, many children
    torch.set_num_threads(4)
    try:
        for _ in range(8):
            logp, _ = grpo.token_logprobs(model, episodes, cfg)
            (gradient,) = torch.autograd.grad(logp.sum(), model.model.norm.weight)
            gradients.add(gradient.numpy().tobytes())
    finally:
        torch.set_num_threads(threads)
    assert len(gradients) == 1
