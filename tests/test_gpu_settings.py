"""What a GPU would be given, checked against vLLM's and DeepSpeed's own classes. No GPU runs it."""

import inspect
import os
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from helpers import config

import nano_grpo as grpo
from plumbing.messages import UserError
from plumbing.preflight import memory
from plumbing.training import engine, process

CUDA = torch.device("cuda", 0)


def test_vllm_accepts_the_gpu_settings(tiny, device, monkeypatch):
    from vllm import LLM, EngineArgs
    from vllm.platforms import current_platform

    cfg = config(tiny, fp32_head=True)
    settings = grpo.vllm_settings(cfg, CUDA) | memory.vllm_limits(cfg, CUDA)
    assert settings.keys() <= {*inspect.signature(LLM).parameters, *EngineArgs.__annotations__}
    monkeypatch.setattr(type(current_platform), "is_sleep_mode_available", lambda _: True)
    monkeypatch.setattr(
        "vllm.config.model.is_cumem_allocator_available", lambda: True, raising=False
    )
    with engine.starting_vllm():
        built = EngineArgs(**settings).create_engine_config()

    model, cache = built.model_config, built.cache_config
    assert (model.dtype, model.head_dtype) == (torch.bfloat16, torch.float32)
    assert model.enable_sleep_mode and not model.enforce_eager
    assert cache.enable_prefix_caching and cache.gpu_memory_utilization == 0.2
    assert cache.kv_cache_memory_bytes == 100 * (2048 + 64) * (2 * 2 * 2 * 32) * 2
    assert built.scheduler_config.max_num_seqs == 100  # the held-out set, which is over 16 × 4
    assert built.parallel_config.distributed_executor_backend == "external_launcher"


def test_deepspeed_accepts_the_gpu_settings(device):
    from deepspeed.runtime.config import DeepSpeedConfig

    built = DeepSpeedConfig(grpo.deepspeed_settings(grpo.Config(), CUDA))
    assert (built.zero_config.stage, built.zero_config.reduce_bucket_size) == (2, 2e8)
    assert built.bfloat16_config.enabled and built.bfloat16_config.check_grad_overflow
    assert (built.grad_accum_dtype, built.gradient_clipping) == ("fp32", 1.0)
    assert not built.managed_gradient_accumulation


@pytest.fixture
def pretend_gpu(monkeypatch, device):
    monkeypatch.setattr(process, "has_gpu", lambda: True)
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "3"})


def test_the_device_is_chosen_before_the_ranks_meet(pretend_gpu, monkeypatch):
    calls = Mock()
    monkeypatch.setattr("torch.cuda.set_device", calls.set_device)
    monkeypatch.setattr("deepspeed.init_distributed", calls.init_distributed)
    assert process.start() == torch.device("cuda", 3)
    assert [(name, args[0]) for name, args, _ in calls.mock_calls] == [
        ("set_device", torch.device("cuda", 3)),
        ("init_distributed", "nccl"),
    ]
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert os.environ["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
    assert os.environ["VLLM_FLOAT32_MATMUL_PRECISION"] == "high"


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", None])
def test_vllm_sees_expandable_segments_under_either_name_and_so_turns_them_off(pretend_gpu, name):
    from vllm.device_allocator.alloc_conf import expandable_segments_enabled_from_env

    os.environ |= {name: "expandable_segments:True"} if name else {}
    process.prepare_libraries()
    assert expandable_segments_enabled_from_env()
    assert sum("ALLOC_CONF" in variable for variable in os.environ) == 1


def test_a_sync_wakes_the_weights_then_loads_them_then_wakes_the_cache():
    llm = Mock(**{"apply_model.return_value": [[True]]})
    grpo.send_weights(Mock(), llm)
    assert [(name, options.get("tags")) for name, _, options in llm.mock_calls] == [
        ("wake_up", ["weights"]),
        ("collective_rpc", None),
        ("apply_model", None),
        ("wake_up", ["kv_cache"]),
        ("reset_prefix_cache", None),
    ]


def test_the_cache_takes_what_is_left_and_a_model_that_cannot_fit_is_refused(tiny):
    cfg = config(tiny, gpu_gib=2.8, group_size=1024)
    needs = memory.estimate(cfg, on_gpu=True)
    assert needs.sampling == pytest.approx(0.9 * 2.8 * memory.GIB)
    with pytest.raises(UserError, match="smaller --model"):
        memory.vllm_limits(replace(cfg, gpu_gib=1.0), CUDA)


@pytest.mark.parametrize(
    ("values", "episodes"),
    [
        ({"eval_every": 0}, 64),
        ({"eval_every": 0, "steps_per_sample": 4}, 256),
        ({"holdout": 300}, 300),
        ({"eval_samples": 3}, 300),
        ({"eval_data": ("math500",), "eval_limit": 200}, 300),
        ({"eval_data": ("math500",)}, 512),
        ({"eval_every": 0, "curriculum": "measure"}, 512),
    ],
)
def test_the_batch_and_the_cache_fit_the_largest_round(tiny, values, episodes):
    assert memory.vllm_limits(config(tiny, **values), CUDA) == {
        "max_num_seqs": episodes,
        "kv_cache_memory_bytes": episodes * (2048 + 64) * (2 * 2 * 2 * 32) * 2,
    }


def test_ranks_wait_two_hours_for_each_other(device):
    from deepspeed.constants import default_pg_timeout

    assert default_pg_timeout.total_seconds() == 7200
