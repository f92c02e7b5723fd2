"""GRPO as a textbook would write it, sharing no code with the trainer: one padded batch."""

import statistics

import torch


def textbook_loss(policy, reference, groups, kl_coef, temperature=1.0, old_policy=None):
    episodes = [episode for group in groups for episode in group]
    advantages = []
    for group in groups:
        rewards = [episode.reward for episode in group]
        mean, std = statistics.fmean(rewards), statistics.pstdev(rewards)
        advantages += [(reward - mean) / std if std else 0.0 for reward in rewards]

    width = max(len(episode.tokens) for episode in episodes)

    def pad(rows):
        return torch.tensor([list(row) + [0] * (width - len(row)) for row in rows])

    ids = pad(e.tokens for e in episodes)
    attention = pad([1] * len(e.tokens) for e in episodes)
    trained = pad([int(chosen) for chosen in e.mask] for e in episodes)[:, 1:]

    def logprobs(model):
        logits = model(input_ids=ids, attention_mask=attention).logits[:, :-1] / temperature
        return logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

    new = logprobs(policy)
    with torch.no_grad():
        old, ref = logprobs(old_policy or policy), logprobs(reference)
    ratio, advantage = torch.exp(new - old), torch.tensor(advantages)[:, None]
    surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    kl = torch.exp(ref - new) - (ref - new) - 1
    return ((kl_coef * kl - surrogate) * trained).sum() / trained.sum()


def textbook_gradient(policy, *args, **options):
    policy.zero_grad()
    textbook_loss(policy, *args, **options).backward()
    return {name: weight.grad for name, weight in policy.named_parameters()}
