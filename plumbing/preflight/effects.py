"""What each setting can affect: for resuming, the queue, the model card and --compare alike."""

from enum import IntEnum


class Effect(IntEnum):
    """Each includes those before it."""

    NONE = 0  # where a run is kept, and how it is watched
    LOG = 1  # what is logged, and not what is learned
    RESULTS = 2  # what is learned or scored, and not how an episode is sampled or judged
    EPISODES = 3  # that too, so a resume that changes it drops the groups that were sampled ahead
    CHECKPOINT = 4  # the checkpoint, or the problems and their order: a resume cannot change it


_TABLE = {
    Effect.NONE: "out resume dry_run wandb log_groups save_every reward_timeout gpu_gib sleep",
    Effect.LOG: "recipe eval_every eval_by",
    Effect.RESULTS: (
        "steps micro_batch_tokens prefix_tree gradient_checkpointing "
        "eval_data eval_limit eval_temperature eval_samples"
    ),
    Effect.EPISODES: (
        "task_args max_turns max_tokens max_prompt_tokens max_model_len group_size temperature "
        "thinking stop steps_per_sample scale_advantages average tied mask_truncated "
        "overlong_tokens loss updates_per_step clip_low clip_high cispo_cap sampler_cap kl_coef lr "
        "warmup_steps decay_steps max_grad_norm fp32_head"
    ),
    Effect.CHECKPOINT: (
        "task model data decontaminate curriculum seed prompts_per_step holdout "
        "betas adam_eps weight_decay lora_rank lora_alpha dtype"
    ),
}
STOCK = {name: effect for effect, names in _TABLE.items() for name in names.split()}


def effect_of(setting: str) -> Effect:
    """A fork's own setting may affect its episodes."""
    return STOCK.get(setting, Effect.EPISODES)
