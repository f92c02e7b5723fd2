"""Train on a TRL project's dataset and reward functions. Give this file as --task and as --data.

Each reward function is called once for a group, from a thread, with `prompts`, `completions`,
`completion_ids` and your columns. There is no `trainer_state`, and a reward model is not supported.
Parts are logged after weighting. Put the name of your 0-or-1 function in ACCURACY: it is logged as
`correct`, and `correct_extra` holds the rest of its weight.

Our defaults differ: --kl-coef is 0.001 and not 0, the learning rate falls only with --decay-steps,
and some problems are held out unless you pass --holdout 0. A `prompt` that is plain text becomes a
user's message, in the model's chat template. Keep your flags in a file, with --recipe FILE.toml.

    GRPOConfig                                           Here
    num_generations                                      --group-size
    per_device_train_batch_size * GPUs                   --prompts-per-step * --group-size
        * gradient_accumulation_steps
    steps_per_generation / gradient_accumulation_steps   --steps-per-sample
    temperature, seed, max_grad_norm                     the flags of the same names
    max_completion_length, max_steps                     --max-tokens, --steps
    learning_rate, beta                                  --lr, --kl-coef
    epsilon, epsilon_high                                --clip-low, --clip-high
    num_iterations                                       --updates-per-step
    loss_type "dapo", "grpo", "dr_grpo"                  --average token, episode, constant
    loss_type "cispo"                                    --loss cispo
    scale_rewards="none"                                 --no-scale-advantages
    mask_truncated_completions                           --mask-truncated
    peft_config                                          --lora-rank, --lora-alpha
"""

import asyncio
import inspect
from threading import Lock

from trl_project import reward_funcs, reward_weights, train_dataset

ACCURACY = ("correct", "accuracy_reward")  # a function of such a name decides what is solved


def problems():
    return list(train_dataset)  # values keep their types; from a data file, `answer` becomes text


def build_prompt(problem, replies=()):
    prompt = problem["prompt"]
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def score(problem, group):
    """Call each function as TRL does, with a list for each argument. A group is the batch."""
    batch = {column: [value] * len(group) for column, value in problem.items()}
    batch["prompts"] = batch.pop("prompt")
    texts = [e.replies[-1] for e in group]
    as_messages = [[{"role": "assistant", "content": text}] for text in texts]
    batch["completions"] = texts if isinstance(problem["prompt"], str) else as_messages
    batch["completion_ids"] = [e.tokens[-e.lengths[-1] :] for e in group]
    for function, weight in zip(reward_funcs, reward_weights, strict=True):
        values = function(**batch)
        values = asyncio.run(values) if inspect.iscoroutine(values) else values
        name = getattr(function, "__name__", type(function).__name__)
        for e, value in zip(group, values, strict=True):
            parts = e.state.setdefault("parts", {})
            key = f"{name}_{len(parts)}" if name in parts else name
            if name in ACCURACY and value is not None:  # `correct` must stay 0 or 1
                parts |= {"correct": value, "correct_extra": (weight - 1) * value}
            else:
                parts[key.lstrip("_")] = None if value is None else weight * value


def reward(problem, replies, episode, group):
    with group[0].state.setdefault("lock", Lock()):  # the first call scores the whole group
        if "parts" not in episode.state:
            score(problem, group)
    return episode.state["parts"]
