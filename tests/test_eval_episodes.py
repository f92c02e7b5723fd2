import json
from html.parser import HTMLParser

import pytest

import eval as evaluation

MARKUP = '</pre><script>alert(1)</script><img src="x"> {{ 7 * 7 }} &amp;'


class Page(HTMLParser):
    """The page's tags, and the class and text of each block of an episode."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.blocks, self.text, self.inside = set(), [], "", False
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.inside = tag == "pre" and bool(attrs)
        self.blocks += [[dict(attrs)["class"], ""]] if self.inside else []

    def handle_endtag(self, tag):
        self.inside = False

    def handle_data(self, data):
        self.text += data
        if self.inside:
            self.blocks[-1][1] += data.removeprefix("\n")


def page_of(run, *episodes):
    (run / "config.json").write_text('{"format_version": 2}')
    base = {"step": 3, "group": 0, "problem": {MARKUP: MARKUP}, "truncated": False, "reward": 1.0}
    base |= {"parts": {"correct": 1.0}, "advantage": 0.0}
    (run / "episodes.jsonl").write_text("".join(json.dumps(base | e) + "\n" for e in episodes))
    evaluation.main(["--episodes", str(run)])
    return Page((run / "episodes.html").read_text(encoding="utf-8"))


def test_turns_parts_advantages_and_truncation_show_best_first(tmp_path):
    worse = {"turns": ["Ask", "cut"], "reward": 0.0, "advantage": -1.0, "truncated": True}
    better = {"turns": ["Ask", "one", "Again", "two"], "advantage": 1.0, "parts": {"_n": 0.25}}
    page = page_of(tmp_path, worse, better)
    kinds = ["prompt", "reply", "prompt", "reply", "reply"]
    assert page.blocks == [list(pair) for pair in zip(kinds, ["Ask", "one", "Again", "two", "cut"])]
    shown = " ".join(page.text.split())
    assert "reward 1 advantage +1.00 _n 0.25 one" in shown
    assert "reward 0 advantage -1.00 correct 1 truncated cut" in shown


def test_a_models_text_stays_text(tmp_path):
    turns = [MARKUP, f"{MARKUP}\u202e\ud800"]
    page = page_of(tmp_path, {"turns": turns, "parts": {MARKUP: 1}, "advantage": None})
    assert not page.tags & {"script", "img", "link"}
    assert page.blocks == [["prompt", MARKUP], ["reply", rf"{MARKUP}\u202e\ud800"]]


def test_a_run_without_episodes_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        page_of(tmp_path)
    assert "has logged no episode" in capsys.readouterr().err
