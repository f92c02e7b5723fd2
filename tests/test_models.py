"""Models that come in (folders, downloads, adapters) and the folders that go out."""

import json
import os
import shutil
import threading
from functools import partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import pytest
import torch
from helpers import config, disturb, same_weights, saved_weights, stock_model, untimed_metrics
from huggingface_hub import HfApi, constants
from launch import train
from transformers import AutoConfig, AutoTokenizer

import nano_grpo as grpo
from checks.model_types import flags_and_limit
from checks.tiny import TYPES, tiny_model, tiny_tokenizer
from plumbing.messages import UserError
from plumbing.preflight import model_types
from plumbing.training import exits, models, weights

TOKENS = torch.arange(40, 70)[None]


def adapter_of(base, folder, **lora):
    torch.manual_seed(0)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | lora
    policy = peft.get_peft_model(stock_model(base), peft.LoraConfig(**settings))
    policy.save_pretrained(folder)
    return policy.eval()


@pytest.mark.parametrize(
    "lora", [{}, {"use_rslora": True}, {"use_dora": True}, {"modules_to_save": ["norm"]}], ids=str
)
def test_an_adapters_folder_computes_what_peft_does(tiny, tmp_path, lora):
    expected = adapter_of(tiny, tmp_path, **lora)(TOKENS).logits
    merged = stock_model(models.model_folder(str(tmp_path)))
    torch.testing.assert_close(merged(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert (stock_model(tiny)(TOKENS).logits - expected).abs().max() > 0.1
    assert models.model_config(str(tmp_path)).model_type == "qwen2"


def test_an_adapter_uses_its_own_tokenizer_if_it_has_one(tiny, tmp_path):
    adapter_of(tiny, tmp_path)
    assert models.tokenizer(str(tmp_path)).chat_template == models.tokenizer(tiny).chat_template
    tiny_tokenizer("its own").save_pretrained(tmp_path)
    assert models.tokenizer(str(tmp_path)).chat_template == "its own"


def test_merging_into_bfloat16_keeps_a_young_adapter(tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    stock_model(tiny, dtype="bfloat16").save_pretrained(base)
    policy = adapter_of(base, tmp_path / "adapter", lora_alpha=4e-4)
    change = policy.model.model.layers[0].mlp.up_proj.get_delta_weight("default").float()
    merged = Path(models.model_folder(str(tmp_path / "adapter"), "bfloat16"))
    after, before = (saved_weights(f)["model.layers.0.mlp.up_proj.weight"] for f in (merged, base))
    assert change.abs().mean() < 1e-5 and after.dtype == torch.bfloat16
    kept = ((after.float() - before.float()) * change).sum() / change.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.1)


def on_a_tied_head(base, folder):
    adapter_of(base, folder, target_modules=["lm_head"])


def activated_by_tokens(base, folder):
    adapter_of(base, folder, alora_invocation_tokens=[5], task_type="CAUSAL_LM")


def a_soft_prompt(base, folder):
    soft = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(stock_model(base), soft).save_pretrained(folder)


def edited(**values):
    def make(base, folder):
        adapter_of(tiny_model(folder / "deeper", num_hidden_layers=3), folder)
        path = folder / "adapter_config.json"
        changes = {"base_model_name_or_path": base} | values
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return make


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (on_a_tied_head, "cannot be merged"),
        (activated_by_tokens, "does not support merging"),
        (a_soft_prompt, "must be LoRA"),
        (edited(), "does not fit .*layers.2"),
        (edited(base_model_name_or_path="./gone"), "./gone does not exist"),
        (edited(base_model_name_or_path=None), "base_model_name_or_path"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tiny, tmp_path, make, words):
    make(tiny, tmp_path)
    with pytest.raises(UserError, match=words):
        models.model_folder(str(tmp_path))


def test_a_run_starts_from_an_adapter_and_its_own_adapter_works_from_any_folder(
    letters, tiny, tmp_path
):
    start = adapter_of(tiny, tmp_path / "start")
    flags = "--model start --lora-rank 4 --lr 3e-4 --steps 1 --eval-every 0 --out run"
    train(*letters, *flags.split(), cwd=tmp_path)
    assert untimed_metrics(tmp_path / "run")[0]["logprob_gap"] < 1e-4
    assert models.base_of(str(tmp_path / "run/adapter")) == str(tmp_path / "start")
    trained = stock_model(tmp_path / "run/model")
    again = stock_model(models.model_folder(str(tmp_path / "run/adapter")))
    torch.testing.assert_close(again(TOKENS).logits, trained(TOKENS).logits, atol=1e-4, rtol=0)
    before = start.merge_and_unload()(TOKENS).logits
    gaps = [(m(TOKENS).logits - before).abs().mean() for m in (trained, stock_model(tiny))]
    assert gaps[0] < gaps[1] / 2


# ---- Types ----


@pytest.mark.parametrize("kind", ["smollm3", "qwen3_5"])
def test_a_type_that_needs_our_help_trains_with_a_sampler_that_agrees(tmp_path, kind):
    flags, limit = flags_and_limit(kind, tmp_path)
    train(*flags)
    rows = untimed_metrics(tmp_path / "run")
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < limit for row in rows)
    before, after = (stock_model(tmp_path / name)(TOKENS).logits for name in (kind, "run/model"))
    assert 10 * limit < (after - before).abs().mean() < 1


@pytest.mark.parametrize(
    ("kind", "more", "words"),
    [
        ("qwen3_moe", {}, "a mixture of experts"),
        ("mixtral", {}, "a mixture of experts"),
        ("deepseek_v3", {}, "a mixture of experts"),
        ("qwen3_5_moe_text", {}, "a mixture of experts"),
        ("lfm2", {}, "an LFM2 hybrid"),
        ("gemma3", {}, "a vision model"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
    ],
)
def test_a_type_that_cannot_train_is_refused_by_its_config_alone(tmp_path, kind, more, words):
    AutoConfig.for_model(kind, **more).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=words):
        grpo.run(config(str(tmp_path), out=str(tmp_path / "run")))


# ---- Downloads ----


class PushedHub(BaseHTTPRequestHandler):
    """One repository. Its main branch moves to the second commit once it has been asked for."""

    def do_HEAD(self):
        hub, (revision, _, name) = self.server, self.path.partition("/resolve/")[2].partition("/")
        commit = revision if revision in hub.commits else hub.main
        hub.main, file = "b" * 40, hub.commits[commit] / name
        if "/tree/" in self.path:
            body = b"[]"
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "a/b", "sha": commit}).encode()
        else:
            body = file.read_bytes() if file.exists() else b""
        self.send_response(200 if body else 404)
        self.send_header("X-Other" if body else "X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def pushed_hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), PushedHub)
    server.main, server.commits = "a" * 40, {c * 40: tmp_path / c for c in "ab"}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    path = "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + path)
    monkeypatch.setattr("transformers.utils.hub.hf_api", HfApi)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
    yield server.commits.values()
    server.shutdown()
    server.server_close()


def test_a_push_during_a_download_does_not_mix_two_commits(pushed_hub, tiny):
    first, second = pushed_hub
    shutil.copytree(tiny, first)
    shutil.copytree(tiny, second)
    disturb(model := stock_model(tiny))
    model.save_pretrained(second)
    models.tokenizer("someone/pushed")
    folder = Path(models.model_folder("someone/pushed"))
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        assert (folder / name).read_bytes() == (first / name).read_bytes()


def test_a_recorded_commit_is_used_after_the_hubs_main_has_moved(pushed_hub, tiny):
    first, second = pushed_hub
    shutil.copytree(tiny, first)
    tiny_model(second, seed=1)
    recorded = models.describe("someone/moved")
    assert recorded == {"commit": "a" * 40}
    for version, expected in (({}, second), (recorded, first)):
        models.pin("someone/moved", version)  # as a new process does
        folder = Path(models.model_folder("someone/moved"))
        assert same_weights(saved_weights(folder), saved_weights(expected))


def test_a_recorded_folder_is_found_from_anywhere_and_refused_once_it_changes(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    recorded = models.describe(tiny_model(Path("my-start")))
    monkeypatch.chdir(tmp_path / "my-start")
    models.pin("my-start", recorded)
    assert Path(models.model_folder("my-start")) == tmp_path / "my-start"
    tiny_model(tmp_path / "my-start", seed=1)
    models.pin("my-start", recorded)
    with pytest.raises(UserError, match="has other weights"):
        models.model_folder("my-start")


def test_a_tokenizer_through_which_text_does_not_survive_is_refused(tmp_path):
    path = Path(tiny_model(tmp_path, "llama"), "tokenizer_config.json")
    values = json.loads(path.read_text())
    path.write_text(json.dumps(values | {"tokenizer_class": "LlamaTokenizerFast"}))
    with pytest.raises(UserError, match="text does not survive encoding"):
        models.tokenizer(str(tmp_path))
    path.write_text(json.dumps(values | {"tokenizer_class": "TokenizersBackend"}))  # its advice
    assert models.tokenizer(str(tmp_path)).encode("a b")


def test_a_push_during_a_download_does_not_mix_two_adapters(pushed_hub, tiny):
    first, second = pushed_hub
    adapter_of(tiny, first, lora_alpha=8)
    adapter_of(tiny, second, lora_alpha=32)
    merged, expected = (models.model_folder(name) for name in ("someone/lora", str(first)))
    assert same_weights(saved_weights(Path(merged)), saved_weights(Path(expected)))


@pytest.mark.parametrize("error", [OSError(28, "No space left"), Exception("peer closed")], ids=str)
def test_a_failed_download_is_named_as_one(monkeypatch, error):
    def download(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", download)
    with pytest.raises(UserError, match=f"its download failed.*{error.args[-1]}"):
        models._downloaded("nobody/none")


def test_weights_that_are_not_cached_offline_are_not_called_missing(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"its download failed.*couldn't connect"):
        models._downloaded("nobody/none")


# ---- Saving ----


def save(start, folder, change=lambda model: None):
    model = grpo.load_model(config(start), torch.device("cpu"))
    change(model)
    weights.save_model(model, weights.Export(grpo.Chat(tiny_tokenizer()), "base"), folder)


@pytest.mark.parametrize("kind", ["qwen2", "mistral"])
def test_a_dead_policy_with_finite_weights_is_not_saved(tmp_path, kind):
    def kill(model):
        model.model.layers[0].self_attn.q_proj.weight.data.fill_(1e30)
        model.model.layers[0].self_attn.k_proj.weight.data.fill_(1e30)

    with pytest.raises(exits.DeadPolicy):
        save(tiny_model(tmp_path / "start", kind), tmp_path / "saved", kill)
    assert not (tmp_path / "saved").exists()


@pytest.fixture(params=[0o022, 0o007, 0o077], ids=oct)
def umask(request):
    before = os.umask(request.param)
    yield request.param
    os.umask(before)


def modes(folder):
    """Who may read and write its files."""
    return {path.stat().st_mode & 0o666 for path in folder.rglob("*") if path.is_file()}


def test_a_saved_models_weights_follow_the_umask(tiny, tmp_path, umask):
    save(tiny, tmp_path)
    assert modes(tmp_path) == {0o666 & ~umask}


def test_a_runs_weights_and_adapters_follow_the_umask(letters, tmp_path):
    flags = ["--lora-rank", 4, "--steps", 1, "--eval-every", 0, "--out", tmp_path]
    train(*letters, *flags, before=partial(os.umask, 0o027))
    assert len(list(tmp_path.rglob("*.safetensors"))) == 4
    for name in ("model", "adapter", "checkpoints"):
        assert modes(tmp_path / name) == {0o640}


YARN = {"factor": 4.0, "original_max_position_embeddings": 2048}
TWO_BASES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 3e3},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e6},
}
ROTARY = [
    ("qwen2", {"rope_theta": 1e6}, {"rope_theta": 1e6, "rope_scaling": None}),
    (
        "qwen3",
        {"rope_type": "yarn", "rope_theta": 5e6, **YARN},
        {"rope_theta": 5e6, "rope_scaling": {"rope_type": "yarn", **YARN}},
    ),
    (
        "gemma3_text",
        TWO_BASES,
        {
            "rope_theta": 2e6,
            "rope_local_base_freq": 3e3,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
]


@pytest.mark.parametrize(("kind", "rope", "old_names"), ROTARY)
def test_a_saved_folder_also_has_the_names_that_transformers_4_reads(
    tmp_path, kind, rope, old_names
):
    start = tiny_model(tmp_path / "start", kind, **TYPES[kind], rope_parameters=rope)
    save(start, saved := tmp_path / "saved")
    written = json.loads((saved / "config.json").read_text())
    assert {key: written.get(key) for key in old_names} == old_names
    assert torch.equal(*(stock_model(folder)(TOKENS).logits for folder in (start, saved)))
    words = json.loads((saved / "tokenizer_config.json").read_text())
    assert not isinstance(words.get("extra_special_tokens"), list)
    ours = AutoTokenizer.from_pretrained(saved)
    assert set(ours.all_special_tokens) == set(tiny_tokenizer().all_special_tokens)


def test_an_adapter_with_added_tokens_or_a_quantized_base_is_told_the_way_out(tmp_path):
    base, adapter = tiny_model(tmp_path / "base", tie_word_embeddings=False), tmp_path / "adapter"
    model = stock_model(base)
    model.resize_token_embeddings(330, mean_resizing=False)
    lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    peft.get_peft_model(model, lora).save_pretrained(adapter)
    with pytest.raises(UserError, match=r"added tokens to the vocabulary\. Merge it with peft"):
        models.model_folder(str(adapter), "float32")

    models.model_config(base).quantization_config = {"quant_method": "bitsandbytes"}
    with pytest.raises(UserError, match=f"{base} is quantized.*16-bit original"):
        model_types.check_type(str(adapter))
