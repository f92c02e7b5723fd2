"""Names of sources, folders, and the hub's real client against a small hub on loopback."""

import bz2
import gzip
import hashlib
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants, snapshot_download

from plumbing.data import load_problems, local_files
from plumbing.data.sources import find_source
from plumbing.messages import UserError

COMMIT = "a" * 40


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


class Hub(BaseHTTPRequestHandler):
    """Every dataset has the server's `files`."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        if "/tree/" in self.path:
            entry = {"type": "file", "oid": COMMIT}
            files = self.server.files.items()
            body = json.dumps([entry | {"path": n, "size": len(c)} for n, c in files]).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.server.files]
            body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = self.server.files[unquote(self.path).partition(f"{COMMIT}/")[2]]
        refused = self.server.gated and "/resolve/" in self.path
        self.send_response(401 if refused else 200)
        self.send_header("X-Error-Code" if refused else "X-Other", "GatedRepo")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(monkeypatch, offline):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.asked, server.gated = {}, [], False
    server.stop = lambda: (server.shutdown(), server.server_close())
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    path = "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + path)
    yield server
    server.stop()


def content(name):
    """A file whose one question is its own name."""
    row = {"question": name, "answer": "007"}
    if name.endswith(".parquet"):
        buffer = pyarrow.BufferOutputStream()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), buffer)
        return buffer.getvalue().to_pybytes()
    text = f"question,answer\n{name},007\n" if name.endswith(".csv") else json.dumps(row)
    return gzip.compress(text.encode()) if name.endswith(".gz") else text.encode()


@pytest.fixture(params=["folder", "hub"])
def dataset(request, tmp_path):
    def dataset(*names, card=None):
        files = {name: content(name) for name in names}
        if card:
            files["README.md"] = f"---\n{json.dumps({'configs': card})}\n---\n".encode()
        if request.param == "hub":
            request.getfixturevalue("hub").files = files
            return "someone/sums"
        for name, data in files.items():
            (tmp_path / "sums" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "sums" / name).write_bytes(data)
        return str(tmp_path / "sums")

    return dataset


def questions(source, for_eval=False):
    problems = load_problems(source, "mine.py", for_eval=for_eval).problems
    assert {problem["answer"] for problem in problems} == {"007"}
    return [problem["question"] for problem in problems]


def test_builtin_is_the_tasks_own_source():
    countdown, wordle = load_problems("builtin", "countdown"), load_problems("builtin", "wordle")
    assert (countdown.name, len(countdown.problems)) == ("countdown-builtin", 19_700)
    assert {"word": "heart"} in wordle.problems


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("openai/gsm8k", ("gsm8k", "main", None)),
        ("openai/gsm8k::train", ("gsm8k", "main", "train")),
        ("HuggingFaceH4/MATH-500", ("math500", None, None)),
        ("someone/sums:en:dev", ("sums", "en", "dev")),
    ],
)
def test_hub_id_gives_a_name_config_and_split(spec, expected):
    source = find_source(spec, "math")
    assert (source.name, source.config, source.split) == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("math50", "Did you mean math500"),
        ("", "Unknown data source"),
        ("data/missing.csv", "There is no file"),
        ("math500=missing.jsonl", "missing.jsonl: No such file"),
        ("builtin", "no built-in problems"),
        ("mbpp", "holds code problems"),
    ],
)
def test_wrong_source_is_refused(spec, message):
    with pytest.raises(UserError, match=message):
        load_problems(spec, "math")


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        (["train.csv"], ["test.csv"], ["val.csv", "notes.md", "dataset_info.json"]),
        (["train_a.csv", "train_b.jsonl.gz"], ["dev.json"], [".old/train.csv"]),
        (["math_a.parquet", "math_b.parquet"], ["math_test.parquet"], []),
        (["train/contest.jsonl"], ["test/0.jsonl"], []),
        (["data/train-00000-of-00001.parquet"], ["data/test-00000-of-00001.parquet"], []),
        (["train/test_cases.csv"], ["test/test_cases.csv"], []),
        (["eval/train.csv"], ["eval/test.csv"], []),
        (["eval_v2/sums.train.csv"], ["eval_v2/sums.test.csv"], []),
        (["data/all.parquet"], ["data/all.parquet"], []),
    ],
)
def test_training_and_evaluation_read_their_own_files(dataset, train, test, others):
    source = dataset(*train, *test, *others)
    assert (questions(source), questions(source, for_eval=True)) == (train, test)
    assert load_problems(source, "math").name == "sums"


CARD = [
    {"config_name": "en", "data_files": [{"split": "dev", "path": "en/**/*.csv"}]},
    {"config_name": "fr", "data_dir": "fr"},
]


def test_card_says_which_files_a_config_has(dataset):
    source = dataset("en/a.csv", "fr/train.csv", "fr/test.csv", card=CARD)
    assert questions(f"{source}:en") == ["en/a.csv"]
    assert questions(f"{source}:fr") == ["fr/train.csv"]
    assert questions(f"{source}:fr:test") == ["fr/test.csv"]
    with pytest.raises(UserError, match=r"several configs.*sums:CONFIG\. Choose from: en, fr"):
        questions(source)
    with pytest.raises(UserError, match=r"no split 'train'.*:en:SPLIT\. Choose from: dev"):
        questions(f"{source}:en:train")


def test_a_cards_folder_names_no_split(dataset):
    card = [{"config_name": "default", "data_dir": "eval"}]
    assert questions(dataset("eval/a_train.csv", "eval/a_test.csv", card=card)) == [
        "eval/a_train.csv"
    ]


def test_cards_star_does_not_reach_into_another_configs_folder(dataset):
    card = [{"config_name": "default", "data_files": "*.csv"}, CARD[1]]
    assert questions(dataset("a.csv", "fr/train.csv", card=card)) == ["a.csv"]


def test_humaneval_is_its_lone_test_split(hub):
    test = "def check(candidate):\n    assert candidate(1) == 2\n"
    row = {"prompt": 'def f(x):\n    """Add 1."""\n', "test": test, "entry_point": "f"}
    hub.files = {"openai_humaneval/test-00000-of-00001.jsonl": json.dumps(row).encode()}
    [problem] = load_problems("humaneval", "code", for_eval=True).problems
    assert problem["tests"]["fn_name"] == "f"
    with pytest.raises(UserError, match=r"pass openai/openai_humaneval::test\.$"):
        load_problems("humaneval", "code")
    asked = load_problems("openai/openai_humaneval::test", "code")
    assert (asked.name, asked.problems) == ("humaneval", [problem])


@pytest.mark.parametrize(
    ("name", "card", "split"),
    [
        ("test.csv", None, "test"),
        ("eval/a.jsonl", None, "test"),
        ("data/test_hard-00000-of-00001.parquet", None, "test_hard"),
        ("a.csv", [{"config_name": "en", "data_files": {"Test": "a.csv"}}], "Test"),
    ],
)
def test_a_lone_test_split_is_trained_on_only_by_name(dataset, name, card, split):
    source = dataset(name, card=card)
    with pytest.raises(UserError, match=f"only split of sums is '{split}'.*sums::{split}"):
        questions(source)
    assert questions(source, for_eval=True) == questions(f"{source}::{split}") == [name]


def test_compressed_shard_leaves_the_values_of_its_split_as_they_are(tmp_path):
    (tmp_path / "packed").mkdir()
    (tmp_path / "packed/train_a.csv").write_bytes(content("a.csv"))
    (tmp_path / "packed/train_b.csv.bz2").write_bytes(bz2.compress(content("b.csv")))
    assert questions(str(tmp_path / "packed")) == ["a.csv", "b.csv"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", ["{split}.zip", "{split}.{suffix}.zip"])
def test_zipped_files_in_a_folder_keep_their_values(tmp_path, name, suffix):
    for split in ("train", "test"):
        with zipfile.ZipFile(tmp_path / name.format(split=split, suffix=suffix), "w") as packed:
            packed.writestr(f"{split}.{suffix}", content(f"{split}.{suffix}"))
            packed.writestr(f"__MACOSX/._{split}.{suffix}", b"\0\5")
    assert questions(str(tmp_path)) == [f"train.{suffix}"]


def test_local_files_are_those_that_are_read_and_still_there(tmp_path):
    for name in ("train.csv", "test.csv", "dev.csv", "rows.py"):
        (tmp_path / name).write_text("never read")
    more = (str(tmp_path), "math500", "someone/sums", "gone.csv", "aime24=gone.jsonl")
    cfg = SimpleNamespace(
        data=str(tmp_path), eval_data=more, decontaminate=(f"mine={tmp_path}/rows.py",)
    )
    assert local_files(cfg) == [tmp_path / name for name in ("train.csv", "test.csv", "rows.py")]


def test_a_folder_with_no_file_that_we_read_says_what_it_may_hold(tmp_path):
    with pytest.raises(UserError, match=r"holds no file of these types: \.jsonl"):
        questions(str(tmp_path))


def test_a_folder_from_save_to_disk_is_read_by_its_splits(tmp_path):
    names = ("train", "test", "hard")
    splits = {name: datasets.Dataset.from_list([json.loads(content(name))]) for name in names}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda _: {"question": "cached", "problem": "cached"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert questions(str(tmp_path)) == questions(str(tmp_path / "train")) == ["train"]
    assert questions(str(tmp_path), for_eval=True) == ["test"]
    assert questions(f"{tmp_path}::hard") == ["hard"]


def test_short_name_downloads_only_its_own_config_and_split(hub):
    card = [{"config_name": name, "data_dir": name} for name in ("main", "socratic")]
    names = ("main/train.parquet", "main/test.parquet", "socratic/test.parquet")
    hub.files = {name: content(name) for name in names}
    hub.files["README.md"] = f"---\n{json.dumps({'configs': card})}\n---\n".encode()
    assert load_problems("gsm8k", "math", for_eval=True).problems[0]["problem"] == names[1]
    downloads = {path for path in hub.asked if path.endswith(".parquet")}
    assert downloads == {f"/datasets/openai/gsm8k/resolve/{COMMIT}/{names[1]}"}


def test_apps_is_read_from_its_jsonl_files_and_not_by_its_script(hub):
    tests = {"inputs": ["1"], "outputs": ["1"]}
    row = {"question": "Echo.", "input_output": json.dumps(tests)}
    hub.files = {"apps.py": b"raise", "train.jsonl": b"", "test.jsonl": json.dumps(row).encode()}
    assert load_problems("apps", "code", for_eval=True).problems[0]["tests"] == tests


def test_dapo_loses_its_repeats(hub, tmp_path):
    row = {"prompt": [{"role": "user", "content": "Why?"}], "reward_model": {"ground_truth": "3"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * 2_500), tmp_path / "dapo")
    hub.files = {"data/dapo-math-17k.parquet": (tmp_path / "dapo").read_bytes()}
    loaded = load_problems("BytedTsinghua-SIA/DAPO-Math-17k", "math", for_eval=True)
    assert (loaded.name, loaded.problems) == ("dapo17k", [{"problem": "Why?", "answer": "3"}])
    assert loaded.dropped == {"duplicate": 2_499}


@pytest.mark.parametrize("told", [False, True], ids=["unreachable", "HF_HUB_OFFLINE"])
def test_without_the_hub_only_what_was_downloaded_is_given(hub, monkeypatch, told):
    card = [{"config_name": "en", "data_dir": "en", "default": True}, CARD[1]]
    hub.files = {name: content(name) for name in ("en/train.csv", "fr/train.csv", "fr/test.csv")}
    hub.files["README.md"] = f"---\n{json.dumps({'configs': card})}\n---\n".encode()
    questions("someone/sums:fr", for_eval=True)
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", told)
    assert questions("someone/sums:fr", for_eval=True) == ["fr/test.csv"]
    for other in ("someone/sums", "someone/sums:fr"):
        with pytest.raises(UserError, match="Cannot load the dataset someone/sums"):
            questions(other)


@pytest.mark.parametrize("told", [False, True], ids=["unreachable", "HF_HUB_OFFLINE"])
@pytest.mark.parametrize("has_list", [True, False])
def test_a_dataset_from_hf_download_is_found_without_the_hub(
    hub, monkeypatch, tmp_path, told, has_list
):
    hub.files = {name: content(name) for name in ("train.csv", "test.csv")}
    snapshot_download("someone/sums", repo_type="dataset")
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", told)
    if not has_list:
        (tmp_path / f"hub/datasets--someone--sums/trees/{COMMIT}.json").unlink()
    assert questions("someone/sums") == ["train.csv"]
    assert questions("someone/sums", for_eval=True) == ["test.csv"]


def test_a_part_of_a_download_does_not_pass_for_the_whole(hub, monkeypatch):
    hub.files = {name: content(name) for name in ("train_a.csv", "train_b.csv", "test.csv")}
    snapshot_download("someone/sums", repo_type="dataset", ignore_patterns="train_b.csv")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert questions("someone/sums", for_eval=True) == ["test.csv"]
    with pytest.raises(UserError, match=r"Cannot load the dataset .*`hf download`"):
        questions("someone/sums")


def test_gated_dataset_says_how_to_get_in(hub):
    hub.files, hub.gated = {"train.csv": content("train.csv")}, True
    with pytest.raises(UserError, match="gated one needs `hf auth login`"):
        questions("someone/sums")


@pytest.mark.parametrize(
    ("source", "task", "remedy"),
    [
        ("countdown", "countdown", "--data countdown-builtin"),
        ("countdown", "fork.py", "--data countdown-builtin"),
        ("math500", "math", "math500=FILE"),
        ("apps", "code", "apps=FILE"),
    ],
)
def test_unreachable_dataset_names_what_to_use_instead(hub, source, task, remedy):
    hub.stop()
    with pytest.raises(UserError, match=f"Cannot load the dataset .*{remedy}"):
        load_problems(source, task)


def test_a_file_name_is_not_taken_for_a_pattern(dataset):
    assert questions(dataset("train[1].csv", "test.csv")) == ["train[1].csv"]
