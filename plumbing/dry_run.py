"""What --dry-run prints."""

from dataclasses import asdict

from plumbing import process, ranks
from plumbing.memory import GIB, estimate
from plumbing.messages import say, shorten
from plumbing.protocols import Settings
from plumbing.run.disk import checkpoints_left


def describe(cfg: Settings, prompt: str, problem: object, problem_bytes: int) -> None:
    say("\nSettings:" + "".join(f"\n  {name:24}{value!r}" for name, value in asdict(cfg).items()))
    if problem:
        say(f"\nThe first problem:\n  {shorten(repr(problem), 600)}")
    say("\nThe first prompt:\n  | " + prompt.replace("\n", "\n  | "))

    needs = estimate(cfg, on_gpu=True)
    if not process.has_gpu():
        say("\nThere is no GPU here. This is what a GPU would need, not what the CPU will.")
    say(f"\nEstimated GPU memory on each of {ranks.count()} rank(s), in GiB:")
    for label, size in {
        "trainer at rest": needs.trainer,
        "sampler's weights": needs.weights,
        "sampler's cache": needs.cache,
        "peak while sampling": needs.sampling,
        "peak while training": needs.training,
    }.items():
        say(f"  {label:24}{size / GIB:6.1f}")
    card = f"a card of {needs.card / GIB:.0f} GiB"
    remedy = "Try --lora-rank 32 --lr 1e-5, a lower --micro-batch-tokens, or more GPUs."
    fits = max(needs.sampling, needs.training) <= needs.card
    say(f"That fits {card}." if fits else f"That does NOT fit {card}. {remedy}")

    count = checkpoints_left(cfg, step=0)
    on_gpu = process.has_gpu() or not cfg.recipe.endswith("-cpu")
    disk = estimate(cfg, on_gpu).disk(count) + problem_bytes
    say(f"Estimated disk: {disk / GIB:.1f} GiB in {cfg.out}, for {count} checkpoint(s).")
