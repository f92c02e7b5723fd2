"""Record the gradients that TRL's trainers give on one batch, for test_variants.py.

    pip install trl==1.20.0 && PYTHONPATH=. python tests/trl_gradients.py

TRL computes the advantages and the loss. Only its generation and its model's outputs are replaced.
"""

import json
import tempfile
from pathlib import Path

import torch

RECORD = Path(__file__).with_suffix(".json")
GROUP_SIZE, MAX_TOKENS = 4, 6
LENGTHS = [4, 1, 3, 2, 2, 4, 4, 3, 1, 2, 4, 3]
PARTS = {  # the last group ties on both parts
    "correct": [1.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0],
    "style": [0.0, 0.1, 0.3, 0.2, 5.0, 0.0, 2.0, 1.0, 0.5, 0.5, 0.5, 0.5],
}
UNSCALED = {"scale_rewards": "none"}
SETTINGS = {
    "default": {"loss_type": "dapo"},
    "grpo": {"loss_type": "grpo", "beta": 0.04, **UNSCALED},
    "dr-grpo": {"loss_type": "dr_grpo", **UNSCALED},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28, **UNSCALED},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.3, **UNSCALED},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", **UNSCALED},
    "sapo": {"loss_type": "sapo", **UNSCALED},
    "gdpo": {"loss_type": "dapo", "multi_objective_aggregation": "normalize_then_sum"},
    "entropy": {"loss_type": "dapo", "entropy_coef": 0.1, **UNSCALED},
}


def batch():
    """(E, T) tensors, far enough apart that every clip and cap acts on some tokens."""
    generator, shape = torch.Generator().manual_seed(0), (len(LENGTHS), max(LENGTHS))
    logp = -0.1 - 2 * torch.rand(shape, generator=generator)
    made = {"logp": logp, "entropy": torch.rand(shape, generator=generator)}
    for name, spread in {"old": 0.4, "sampled": 0.8, "ref": 0.5}.items():
        made[name] = (logp + spread * torch.randn(shape, generator=generator)).clamp(max=0)
    return made


def reward_function(values):
    return lambda **_: values


def prepared(kind, model, **settings):
    """TRL's GRPO or RLOO trainer, its inputs, and the batch that stands in for its model."""
    import trl
    from datasets import Dataset

    config = getattr(trl, f"{kind}Config")(
        output_dir=f"{model}-out",
        use_cpu=True,
        bf16=False,
        report_to="none",
        per_device_train_batch_size=len(LENGTHS),
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_TOKENS,
        **settings,
    )
    rows = [{"prompt": "?"} for _ in LENGTHS]
    rewards = [reward_function(values) for values in PARTS.values()]
    trainer_class = getattr(trl, f"{kind}Trainer")
    trainer = trainer_class(model, rewards, config, train_dataset=Dataset.from_list(rows))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    replies = [[9] * length for length in LENGTHS]
    generated = (replies, None, None) if kind == "GRPO" else replies
    trainer._generate_single_turn = lambda *_, **__: generated
    inputs = trainer._generate_and_score_completions(rows)

    given = batch()
    outputs = given["logp"].requires_grad_(), given["entropy"].requires_grad_(), None
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: outputs
    return trainer, inputs, given


def gradients(trainer, inputs, given):
    loss = trainer._compute_loss(trainer.model, inputs)
    found = torch.autograd.grad(loss, [given["logp"], given["entropy"]], materialize_grads=True)
    return [round(value, 8) for value in torch.stack(found).flatten().tolist()]


def grpo_gradients(model, settings):
    ours = {"use_bias_correction_kl": False, "vllm_importance_sampling_mode": "token_truncate"}
    trainer, inputs, given = prepared("GRPO", model, **ours, **settings)
    trainer.use_vllm = True  # so that the loss corrects for the sampler
    inputs["old_per_token_logps"] = given["old"]
    inputs["sampling_per_token_logps"] = given["sampled"]
    inputs["ref_per_token_logps"] = given["ref"]
    return gradients(trainer, inputs, given)


def rloo_gradients(model):
    """On-policy only: off-policy, TRL's RLOO has one ratio for a whole episode."""
    trainer, inputs, given = prepared("RLOO", model, beta=0.0)
    inputs["old_logps"] = (given["logp"].detach() * inputs["completion_mask"]).sum(dim=1)
    return gradients(trainer, inputs, given)


if __name__ == "__main__":
    from checks.tiny import tiny_model

    with tempfile.TemporaryDirectory() as scratch:
        tiny = tiny_model(Path(scratch, "tiny"))
        record = {name: grpo_gradients(tiny, each) for name, each in SETTINGS.items()}
        record["rloo"] = rloo_gradients(tiny)
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in record.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
