"""A warm start: supervised training on demonstrations, with the trainer's own parts.

    python docs/examples/sft.py demos.jsonl --model MODEL --out warm --steps 30 --lr 1e-4

Each row has `messages`, a chat, and only the assistant's tokens carry loss. Write a thought or a
tool call as the reply's text. A repeated row counts once. The trainer's flags for the model and the
optimizer apply, with --prompts-per-step chats a step. It runs on one device, evaluates nothing, and
saves at the end: --out becomes a folder for --model.

This is GRPO with the sampling taken out. A demonstration is an episode whose advantage is 1, so
the loss  -(A * logp)  is just  -logp,  the cross-entropy of the replies.
"""

import random
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import nano_grpo as grpo
from plumbing.data import load_problems
from plumbing.messages import UserError, say, shorten
from plumbing.preflight import model_types, settings
from plumbing.training import checkpoint, exits, files, models, process, tree
from plumbing.training.folder import prune
from plumbing.training.format import checkpoint_path, checkpoints
from plumbing.training.unpickle import Trust
from plumbing.training.weights import Export, save_model

LEFT_OUT = ("tool_calls", "reasoning_content", "reasoning", "thinking")  # of a reply's tokens
LOSS_LINES = 10  # about how many times the loss is printed


def demonstration(messages, chat):
    """The tokens that sampling would have given, had the model written these replies."""
    episode = grpo.Episode({}, advantage=1.0)
    prompt = []
    for message in messages:
        if message["role"] != "assistant":
            prompt.append(message)
            continue
        if episode.tokens:
            tokens, prefill = chat.next_prompt(prompt, after=episode.tokens[-1])
        else:
            tokens, prefill = chat.prompt(prompt)
        episode.extend(tokens)
        text = message["content"].removeprefix(prefill)  # such as a template's own "<think>"
        reply = chat.tokenizer.encode(text, add_special_tokens=False)
        reply += chat.stop_tokens or [chat.tokenizer.eos_token_id]
        episode.extend(reply, [0.0] * len(reply))  # only a reply's tokens carry loss
        prompt = []
    return episode


def update(trainer, batch, cfg, lr):
    """One step down the mean of -logp over the batch's reply tokens. Returns that mean."""
    tokens = sum(sum(episode.mask) for episode in batch)
    loss = 0.0
    with_tree = tree.is_used(trainer.model, cfg.prefix_tree)
    for part in tree.micro_batches(batch, cfg.micro_batch_tokens, with_tree):
        logp, _ = grpo.token_logprobs(trainer.model, part, cfg, with_entropy=False)
        trainer.engine.backward(-logp.sum() / tokens, scale_wrt_gas=False)
        loss -= logp.sum().item() / tokens
    for parameters, scale in zip(trainer.engine.optimizer.param_groups, trainer.lr_scales):
        parameters["lr"] = scale * lr
    trainer.engine.step()
    return loss


def write_whole(folder, save):
    """`save` fills a draft, which then gets the folder's name: a kill leaves all of it or none."""
    files.remove(files.draft(folder))
    save(files.draft(folder))
    files.publish(folder)


def save_checkpoint(trainer, export, folder):
    checkpoint.finish(checkpoint.begin(trainer, {}, export, folder), folder)


def train(demos, cfg, keep_in=None):
    """With a folder to `keep_in`, save there every --save-every steps, and go on from the last."""
    if Path(cfg.out).exists():
        raise UserError(f"{cfg.out} exists. Give --out a new folder.")
    if cfg.dry_run or cfg.resume or cfg.wandb:
        raise UserError("sft.py has no --dry-run, --resume or --wandb. Leave that out.")
    model_types.check_type(cfg.model)
    chat = grpo.Chat(models.tokenizer(cfg.model), cfg.thinking)
    rows = load_problems(demos, layout=None).problems
    episodes = [demonstration(messages_of(row), chat) for row in rows]

    trainer = grpo.Trainer(cfg, process.start())
    grpo.check_tree(trainer.model, episodes[0].tokens, cfg)
    export, rng, losses = Export(chat, cfg.model), random.Random(cfg.seed), []
    done = max(checkpoints(keep_in), default=0) if keep_in else 0
    if done:
        checkpoint.load(trainer.engine, checkpoint_path(keep_in, done), Trust())
        say(f"Resuming the warm start after step {done}.")

    for step in range(1, cfg.steps + 1):
        batch = rng.sample(episodes, min(cfg.prompts_per_step, len(episodes)))
        if step <= done:  # its batch is still drawn, so that the later ones are the same
            continue
        losses.append(update(trainer, batch, cfg, grpo.learning_rate(step, cfg)))
        exits.check_alive(losses[-1])
        if step % max(1, cfg.steps // LOSS_LINES) == 0 or step == cfg.steps:
            say(f"Step {step}/{cfg.steps}: loss {fmean(losses):.3f}")
            losses.clear()
        if keep_in and step % cfg.save_every == 0:
            write_whole(checkpoint_path(keep_in, step), partial(save_checkpoint, trainer, export))
            prune(keep_in)
    write_whole(Path(cfg.out), partial(save_model, trainer.model, export))
    say(f"Done. The model is in {cfg.out}.")


def role(message):
    is_text = isinstance(message, dict) and isinstance(message.get("content"), str)
    if not is_text or any(message.get(key) for key in LEFT_OUT):
        return None
    return message.get("role")


def messages_of(row):
    """Refuse a chat that `demonstration` would read only in part."""
    messages = row["messages"] if isinstance(row.get("messages"), list) else []
    roles = "".join(f"{role(message)} " for message in messages)
    if re.fullmatch("(((system|user|tool) )+assistant )+", roles):
        return messages
    raise UserError(
        "Each row needs `messages`: prompts (system, user or tool), each followed by one reply "
        "(assistant), with any thought or tool call written in its content. "
        f"One is {shorten(repr(row), 300)}."
    )


def main(argv):
    if not argv or argv[0].startswith("-") or {"-h", "--help"} & set(argv):
        sys.exit(__doc__)
    with exits.clean_exit():  # a Config must name a task, though none is used here
        cfg = settings.parse(grpo.Config, ["--task", __file__, "--data", *argv])
        train(cfg.data, replace(cfg, kl_coef=0.0))


if __name__ == "__main__":
    main(sys.argv[1:])
