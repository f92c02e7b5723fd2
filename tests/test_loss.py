from math import e, log

import pytest
import torch
from helpers import config

import nano_grpo as grpo


def loss_of(logp, advantage=1.0, old=None, sampled=None, ref=None, weights=None, **settings):
    """The loss of one episode, its gradient for each token's logp, and each diagnostic's sum."""
    old = old or logp
    rows = [logp, old, sampled or old, ref or logp, [advantage], weights or [1.0] * len(logp)]
    logp, *others = (torch.tensor([row], dtype=torch.float32) for row in rows)
    cfg = config(**{"kl_coef": 0.0} | settings)
    loss, sums = grpo.grpo_loss(logp.requires_grad_(), torch.zeros_like(logp), *others, cfg)
    loss.backward()
    return loss.item(), logp.grad[0].tolist(), {name: s.sum().item() for name, s in sums.items()}


@pytest.mark.parametrize("loss", ["clip", "cispo"])
def test_in_the_first_update_both_losses_give_the_policy_gradient(loss):
    _, gradient, sums = loss_of([-1, -2], advantage=2, weights=[0.25, 0.5], loss=loss)
    assert gradient == [-0.5, -1.0]
    assert sums == {"kl": 0, "clip_frac": 0}


@pytest.mark.parametrize(
    ("advantage", "value", "gradient"),
    [(1, -(0.5 + 1.25 + 1.28), [-0.5, -1.25, 0]), (-1, 0.8 + 1.25 + 2, [0, 1.25, 2])],
)
def test_clipping_stops_only_tokens_that_moved_far_in_the_wanted_direction(
    advantage, value, gradient
):
    found = loss_of([log(0.5), log(1.25), log(2)], advantage, old=[0, 0, 0], clip_high=0.28)
    assert found[0] == pytest.approx(value)
    assert found[1] == pytest.approx(gradient)
    assert found[2]["clip_frac"] == 1


def test_cispo_caps_the_weight_and_keeps_the_gradient():
    _, gradient, sums = loss_of([log(0.5), log(2), log(8)], old=[0, 0, 0], loss="cispo")
    assert gradient == pytest.approx([-0.5, -2, -5])
    assert sums["clip_frac"] == 1


def test_the_samplers_mismatch_is_a_capped_weight():
    _, gradient, _ = loss_of([0, 0, 0], sampled=[0, -log(5), log(2)], sampler_cap=2.0)
    assert gradient == pytest.approx([-1, -2, -0.5])


def test_the_kl_term_is_k3_and_pulls_towards_the_reference():
    value, gradient, sums = loss_of([-2, -1], advantage=0, ref=[-1, -2], kl_coef=0.5)
    assert sums["kl"] == pytest.approx((e - 2) + 1 / e)
    assert value == pytest.approx(0.5 * sums["kl"])
    assert gradient == pytest.approx([0.5 * (1 - e), 0.5 * (1 - 1 / e)])


def test_a_huge_kl_stays_finite():
    value, gradient, _ = loss_of([-200], ref=[0], kl_coef=1.0)
    assert value == pytest.approx(e**10 - 11 - 1)
    assert gradient == [-1]


@pytest.mark.parametrize("loss", ["clip", "cispo"])
@pytest.mark.parametrize("name", ["old", "sampled", "ref"])
@pytest.mark.parametrize("extreme", [200, -200])
def test_an_overflow_at_a_masked_token_reaches_neither_loss_nor_gradient(loss, name, extreme):
    settings = {"weights": [1, 0], "loss": loss, "kl_coef": 0.1}
    assert loss_of([-1, 0], **{name: [-1.1, extreme]}, **settings) == loss_of(
        [-1, 0], **{name: [-1.1, 0]}, **settings
    )
