"""What --dry-run prints."""

from dataclasses import asdict
from typing import Any

from plumbing.data import Data, packing
from plumbing.messages import say, shorten
from plumbing.preflight import disk, memory
from plumbing.preflight.memory import GIB
from plumbing.training import process, ranks
from plumbing.training.chat import Chat


def verdict(cfg: Any, needs: memory.Estimate) -> str:
    card = f"a card of {needs.card / GIB:.0f} GiB"
    if not needs.fits:
        return f"That does NOT fit {card}. {memory.ADVICE}"
    held = int(needs.cache / needs.cached_token / cfg.max_model_len)
    return (
        f"That fits {card}, and vLLM {'stays awake' if needs.awake else 'sleeps'} while we train. "
        f"The cache holds {held} episodes at their longest, and we sample "
        f"{memory.sampled_per_rank(cfg)} at once. Any that find no room wait their turn."
    )


def describe(cfg: Any, chat: Chat, data: Data) -> None:
    prompt, problem = chat.tokenizer.decode(data.example), data.train[0]
    say("\nSettings:")
    for name, value in asdict(cfg).items():
        say(f"  {name:24}{value!r}")
    say(f"\nThe first problem:\n  {shorten(repr(problem), 600)}")
    say("\nThe first prompt:\n  | " + prompt.replace("\n", "\n  | "))

    needs = memory.estimate(cfg, on_gpu=True)
    if not process.has_gpu():
        say("\nThere is no GPU here. This is what a GPU would need, not what the CPU will.")
    say(f"\nEstimated GPU memory on each of {ranks.count()} rank(s), in GiB:")
    sizes = {
        "trainer at rest": needs.trainer,
        "sampler's weights": needs.weights,
        "sampler's cache": needs.cache,
        "peak while sampling": needs.sampling,
        "peak while training": needs.training,
    }
    for label, size in sizes.items():
        say(f"  {label:24}{size / GIB:6.1f}")
    say(verdict(cfg, needs))

    on_gpu = process.has_gpu() or not cfg.recipe.endswith("-cpu")
    every = len(data.train) // 1000 + 1  # a thousand problems tell what all will take
    problems = every * len(packing.pack(data.train[::every], {}, {}))
    space = disk.checkpoint_bytes(cfg, 0, on_gpu) + problems
    count = disk.checkpoints_left(cfg, 0)
    say(f"Estimated disk: {space / GIB:.1f} GiB in {cfg.out}, for {count} checkpoint(s).")
