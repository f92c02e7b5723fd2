"""A faster way to the numbers of the script's `padded_logprobs`.

That computes the padding, and a group's prompt G times. But a token's activations depend only on
the tokens before it, so episodes that begin alike can share that work. We merge them into a tree:

    2 + 2 = 4 .                             2 + 2 = 4 .         nodes  0 1 2 3 4 5
    2 + 2 = 5 ? ?     (3 x 7 slots)   ->            5 ? ?                      6 7 8
    2 + 2 = 5 !                                       !                          9

Each episode is a *path* from the root, and the nodes that it is first to reach are its *branch*.
The shapes' letters are the script's.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cache, partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plumbing.messages import UserError, say
from plumbing.training import models, process, ranks
from plumbing.training.protocols import Episode

E = TypeVar("E", bound=Episode)
Sizes = list[int]
ReadLogits = Callable[[Tensor, Tensor, float, bool], Tensor]  # the script's `read_logits`

# The model types whose prefix tree the tests compare with the stock forward pass. Each has plain
# causal attention, takes its positions from position_ids, and does nothing to its logits.
TREE_MODELS = ("llama", "qwen2", "qwen3")


def shared_length(a: list[int], b: list[int]) -> int:
    """For how many tokens two sequences begin alike."""
    return next((t for t, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def prefix_tree(sequences: Sequence[list[int]]) -> tuple[Tensor, list[np.ndarray], list[int]]:
    """The nodes' tokens, positions and parents, (3, nodes); each path; each branch's size."""
    nodes, paths, branches = [], [], list[int]()
    path = np.arange(0)
    # Each shares only with the one before it. Any order is right, and a sorted one shares the most.
    for previous, sequence in pairwise([[], *sequences]):
        shared = shared_length(previous, sequence)
        positions = np.arange(shared, len(sequence))  # the parent of position 0 is never read
        path = np.append(path[:shared], sum(branches) + np.arange(len(positions)))
        nodes.append(np.array([sequence[shared:], positions, path[positions - 1]], dtype=int))
        paths.append(path)
        branches.append(len(positions))
    return torch.from_numpy(np.hstack(nodes)), paths, branches


def head_chunk(on_gpu: bool) -> int:
    """The tokens whose logits exist at once."""
    return 1024 if on_gpu else 256


def micro_batches(episodes: Sequence[E], budget: int, tree: bool) -> list[list[E]]:
    """Cut episodes into batches that each send at most `budget` tokens through the model."""
    # A padded (E, T) slot costs a whole token without the tree. With it, we count an eighth.
    most_slots = 8 * budget if tree else budget
    batches: list[list[E]] = []
    nodes = width = 0  # of the last batch
    for episode in sorted(episodes, key=lambda e: e.tokens):  # neighbours share the most
        length = len(episode.tokens)
        if batches:
            nodes += length - shared_length(batches[-1][-1].tokens, episode.tokens)
            width = max(width, length)
        if not batches or nodes > budget or width * (len(batches[-1]) + 1) > most_slots:
            batches.append([])
            nodes = width = length
        batches[-1].append(episode)
    return batches


def tree_serves(config: Any) -> bool:
    return config.model_type in TREE_MODELS and not getattr(config, "sliding_window", None)


def is_used(model: Any, wanted: bool) -> bool:
    return wanted and model.config._attn_implementation == "tree"


def share_out(groups: Sequence[Sequence[E]], budget: int, tree: bool) -> list[list[E]]:
    """This rank's micro-batches of the episodes that have a weight in the loss."""
    counted = [group for group in groups if any(episode.weight for episode in group)]
    episodes = [episode for group in ranks.share(counted) for episode in group if episode.weight]
    batches = micro_batches(episodes, budget, tree)
    # Ranks exchange gradients in every backward pass, so one with less to do adds blank passes.
    for _ in range(max(ranks.gather(len(batches))) - len(batches)):
        blank = copy(min(counted[0], key=lambda episode: len(episode.tokens)))
        blank.weight = 0.0
        batches.append([blank])
    return batches


def loop_attention(qkv: list[Tensor], branches: Sizes, paths: Sizes, scale: float) -> Tensor:
    """q is the branches end to end, and k and v the paths. Each is (tokens, heads, head size)."""
    from torch.nn.attention.bias import causal_lower_right

    attend = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    sizes = branches, paths, paths
    pieces = [x[None].transpose(1, 2).split(n, dim=2) for x, n in zip(qkv, sizes)]
    masks = map(causal_lower_right, branches, paths)  # a branch is its path's end
    return torch.cat([out.squeeze(0).transpose(0, 1) for out in map(attend, *pieces, masks)])


def varlen_attention(qkv: list[Tensor], branches: Sizes, paths: Sizes, scale: float) -> Any:
    """`loop_attention` in one call, which only a GPU has."""
    from torch.nn.attention import varlen  # it takes a second to import

    starts = torch.tensor([[0, *branches], [0, *paths]]).cumsum(dim=1, dtype=torch.int32)
    args: Any = *qkv, *starts.to(qkv[0].device, non_blocking=True), max(branches), max(paths)
    return varlen.varlen_attn(*args, scale=scale, window_size=(-1, 0), enable_gqa=True)


@cache
@torch.enable_grad()
def best_attention(device: str, dtype: torch.dtype) -> Any:
    """The one call, if it gives the loop's outputs and gradients on a few random rows."""
    if dtype != torch.bfloat16 or not process.has_gpu():
        return loop_attention
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    qkv = [noise(n, heads, 128).to(device, dtype) for n, heads in ((204, 8), (490, 2), (490, 2))]
    try:
        results = []
        for attend in (varlen_attention, loop_attention):
            out = attend([x.requires_grad_() for x in qkv], [170, 1, 33], [170, 20, 300], 0.2)
            results.append([out, *torch.autograd.grad(out.square().sum(), qkv)])
        if all((ours - loops).norm() < 0.05 * loops.norm() for ours, loops in zip(*results)):
            return varlen_attention
        raise RuntimeError("its numbers differ")
    except (RuntimeError, TypeError) as error:
        say(f"Attention will use a slower loop, since varlen_attn failed its check: {error}")
        return loop_attention


def tree_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, *, scaling: float, **rest: Any
) -> tuple[Tensor, None]:
    """Only attention mixes tokens, so only it needs the tree: each branch attends to its path."""
    tree = rest.get("tree")
    if tree is None:  # an ordinary call of the model: each row is one sequence, padded on the right
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, q, k, v, None, scaling=scaling)
    path_nodes, lengths, branches = tree  # the paths end to end, each one's length and its branch's
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))  # now (nodes, heads, head size)
    # F.embedding is x[path_nodes], with a quicker backward.
    k, v = (F.embedding(path_nodes, x.flatten(1)).view(-1, *x.shape[1:]) for x in (k, v))
    return best_attention(q.device.type, q.dtype)([q, k, v], branches, lengths, scaling)[None], None


def attention(model: str, wanted: bool) -> str | None:
    """The attention to load a model with: the tree's, if that is wanted and supports the model."""
    from transformers import AttentionInterface

    stock = models.stock_attention(model)
    if not wanted or not tree_serves(models.model_config(model)):
        return stock
    AttentionInterface.register("tree", tree_attention)
    best_attention("cuda", torch.bfloat16)  # now, and not inside a checkpointed layer
    return "tree"


class ChunkedHead(torch.autograd.Function):
    """`read_logits` of the logits `hidden @ head.T`, which are (N, H) @ (H, V). -> (N, 2)."""

    # Logits are the largest tensor in training: 8,192 tokens x 151,936 x 4 bytes is 5 GB. So we
    # make them a chunk at a time and keep none, and the backward pass makes them again.
    # `checkpoint` could do that too, but it would always compute the entropy's gradient.

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, chosen: Tensor, *how: Any) -> Any:
        ctx.save_for_backward(hidden, head, chosen)
        ctx.temperature, ctx.read, with_entropy = how
        ctx.size = head_chunk(hidden.is_cuda)
        chunks = zip(hidden.split(ctx.size), chosen.split(ctx.size))
        values = [ctx.read(h @ head.T, c, ctx.temperature, with_entropy) for h, c in chunks]
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, d_values: Tensor) -> Any:  # d_x is the loss's gradient at x
        hidden, head, chosen = ctx.saved_tensors
        with_entropy = bool(d_values[:, 1].any())  # its gradient is costly, and few losses use it
        d_hidden, d_head = [], torch.zeros_like(head) if ctx.needs_input_grad[1] else None
        for h, tokens, d in zip(*(x.split(ctx.size) for x in (hidden, chosen, d_values))):
            logits = (h @ head.T).requires_grad_()
            with torch.enable_grad():
                values = ctx.read(logits, tokens, ctx.temperature, with_entropy)
            (d_logits,) = torch.autograd.grad(values, logits, d)
            d_hidden.append(d_logits @ head)  # the chain rule, through logits = h @ head.T
            if d_head is not None:  # LoRA leaves the head frozen
                d_head.addmm_(d_logits.T, h)
        return torch.cat(d_hidden), d_head, None, None, None, None


def logprobs(
    model: Any,
    episodes: Sequence[Episode],
    read: ReadLogits,
    temperature: float,
    with_entropy: bool,
    fp32_head: bool,
) -> tuple[Tensor, Tensor]:
    """`padded_logprobs`, with each node passing through the model once."""
    nodes, paths, branches = prefix_tree([e.tokens for e in episodes])
    tokens, positions, parents = nodes.to(model.device)
    chosen = _joined([path[np.array(e.mask)] for path, e in zip(paths, episodes)], model.device)
    targets, spread = chosen.unique(return_inverse=True)  # a node that episodes share is read once

    paths = [path for path, size in zip(paths, branches) if size]  # a duplicate has no branch
    tree = _joined(paths, model.device), [len(path) for path in paths], list(filter(None, branches))
    body = model.get_decoder()  # all but the head; `tree` reaches each `tree_attention`
    output = body(tokens[None], position_ids=positions[None], tree=tree, use_cache=False)
    # A token is predicted at its parent. x[indices] would sum its gradient in no fixed order.
    hidden = F.embedding(parents[targets], output.last_hidden_state[0])
    head = model.get_output_embeddings().weight  # (V, H)
    inputs = (hidden.float(), head.float()) if fp32_head else (hidden, head)
    values = ChunkedHead.apply(*inputs, tokens[targets], temperature, read, with_entropy)
    return F.embedding(spread, values), F.embedding(spread, hidden)


def _joined(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device)


def examples(text: list[int]) -> list[tuple[list[int], list[bool]]]:
    """The tokens and masks of two episodes that share a prompt, and the start of their replies."""
    text = (text * 48)[:48]
    replies = text[16:], text[16:24] + text[32:40]
    return [(text[:16] + reply, [False] * 16 + [True] * len(reply)) for reply in replies]


def compare(model: Any, with_tree: Sequence[Tensor], without: Sequence[Tensor]) -> None:
    """Stop if the script's two ways to log-probabilities and entropies differ, on `examples`."""
    chosen = sum(sum(mask) for _, mask in examples([0]))
    gap = max((ours - theirs).abs().sum().item() for ours, theirs in zip(with_tree, without))
    gap /= chosen
    rounding = 0.02 if model.device.type == "cuda" else 1e-3  # a GPU's float32 is TF32
    if not gap < (0.2 if model.dtype == torch.bfloat16 else rounding):
        raise UserError(
            f"`padded_logprobs` and the prefix tree differ by {gap:.3g} a token. If you edited "
            "`padded_logprobs`, pass --no-prefix-tree, so that training uses it."
        )
