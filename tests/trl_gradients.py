"""Record the gradients that TRL's GRPOTrainer gives on one batch, for test_variants.py.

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


def gradients(model, folder, settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        report_to="none",
        per_device_train_batch_size=len(LENGTHS),
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_TOKENS,
        use_bias_correction_kl=False,
        vllm_importance_sampling_mode="token_truncate",
        **settings,
    )
    rows = [{"prompt": "?"} for _ in LENGTHS]
    rewards = [reward_function(values) for values in PARTS.values()]
    trainer = GRPOTrainer(model, rewards, config, train_dataset=Dataset.from_list(rows))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    trainer._generate_single_turn = lambda *_, **__: ([[9] * n for n in LENGTHS], None, None)
    inputs = trainer._generate_and_score_completions(rows)

    given = batch()
    logp, entropy = given["logp"].requires_grad_(), given["entropy"].requires_grad_()
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logp, entropy, None)
    trainer.use_vllm = True  # so that the loss corrects for the sampler
    inputs["old_per_token_logps"] = given["old"]
    inputs["sampling_per_token_logps"] = given["sampled"]
    inputs["ref_per_token_logps"] = given["ref"]
    loss = trainer._compute_loss(trainer.model, inputs)
    found = torch.autograd.grad(loss, [logp, entropy], materialize_grads=True)
    return [round(value, 8) for value in torch.stack(found).flatten().tolist()]


if __name__ == "__main__":
    from checks.tiny import tiny_model

    with tempfile.TemporaryDirectory() as scratch:
        tiny = tiny_model(Path(scratch, "tiny"))
        record = {name: gradients(tiny, scratch, each) for name, each in SETTINGS.items()}
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in record.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
