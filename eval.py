"""Is a run better than its start, does it match the published result, and did a change matter?

    python eval.py --task math --model MODEL --data math500 gsm8k --samples 4 --temperature 0.6
    python eval.py --table math --model MODEL     # a published table, beside its authors' figures
    python eval.py --run runs/countdown           # the start model and every checkpoint
    python eval.py --compare runs/*               # an ablation's figure, and tables with intervals
    python eval.py --episodes runs/countdown      # a page of what the model wrote as it trained

Episodes are played by the trainer's own sampler and graded by the task's own reward, so a score
here means what it means in training. A *candidate* is a model to score, and an *exam* is a set of
problems with a way to sample them. Each problem's result is a *row*. Rows are made and saved in
*rounds*, so that a stopped command can continue.

docs/evaluation.md is the manual, and plumbing/evaluation/options.py has the flags.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import tyro
from tqdm import tqdm

from plumbing.evaluation.options import Options, check
from plumbing.messages import say
from plumbing.training import exits

if TYPE_CHECKING:  # whatever loads torch is imported where it is used, so that --help is quick
    from plumbing.evaluation.candidates import Candidate
    from plumbing.evaluation.exams import Exam
    from plumbing.evaluation.subject import Subject
    from plumbing.training.protocols import Groups

EPISODES_AT_ONCE = 256  # what vLLM's batch and cache are sized for


class Examiner:
    """One vLLM engine for all the candidates. It takes each one's weights as it takes a step's."""

    def __init__(self, what: Subject, waiting: Sequence[Candidate]) -> None:
        from plumbing.evaluation.candidates import with_room_to_swap
        from plumbing.preflight import memory, settings
        from plumbing.training import engine, process

        self.trainer, self.cfg = what.trainer, what.cfg
        self.held = self.cfg.model  # the weights that vLLM has
        will_swap = any(candidate.weights != self.held for candidate in waiting)
        sized = replace(
            self.cfg, prompts_per_step=EPISODES_AT_ONCE, group_size=1, steps_per_sample=1
        )
        if will_swap:
            sized = with_room_to_swap(sized)

        settings.check_installation()
        self.device = process.start()
        engine_settings = self.trainer.vllm_settings(sized, self.device)
        engine_settings |= memory.vllm_limits(sized, self.device, training=False)
        self.sampler = self.trainer.Sampler(what.task, what.chat, engine_settings)
        if will_swap:
            with engine.guard(self.sampler.engine):  # a swap for the same weights changes nothing
                self.swap(self.held)

    def swap(self, weights: str) -> None:
        self.sampler.engine.sleep()
        model = self.trainer.load_model(replace(self.cfg, model=weights), self.device)
        self.trainer.sync(model, self.sampler)
        self.held = weights

    def play(self, candidate: Candidate, exam: Exam, positions: range) -> Groups:
        """A graded group for each of these problems, or an empty one if its prompt is too long."""
        if candidate.weights != self.held:
            self.swap(candidate.weights)
        cfg = replace(
            self.cfg,
            group_size=exam.samples,
            temperature=exam.temperature,
            max_tokens=exam.max_tokens,
        )
        # The label decides the seeds. Every candidate gets the same ones, and the first round
        # gets those of the trainer's own evaluation.
        label = f"{exam.name} {positions.start}" if positions.start else exam.name
        fitting = [position for position in positions if position not in exam.too_long]
        problems = [exam.problems[position] for position in fitting]
        played = self.sampler.sample(problems, cfg, label, exam.top_p, evaluating=True)
        groups = dict(zip(fitting, played))
        return [groups.get(position, []) for position in positions]


def sample_missing_rows(what: Subject, exams: Sequence[Exam], folder: Path) -> None:
    from plumbing.evaluation import results

    rounds = []
    for candidate, exam in product(what.candidates, exams):
        left = results.rounds_left(folder / results.file_name(candidate, exam), exam)
        rounds += [(candidate, exam, positions) for positions in left]
    total = len(what.candidates) * sum(len(exam.problems) for exam in exams)
    done = total - sum(len(positions) for _, _, positions in rounds)
    say(f"Writing to {folder}: {done:,} of {total:,} rows are in.")
    if not rounds:
        return

    examiner = Examiner(what, waiting=[candidate for candidate, _, _ in rounds])
    with tqdm(total=total, initial=done, unit="problem", leave=False, disable=None) as bar:
        for candidate, exam, positions in rounds:
            groups = zip(positions, examiner.play(candidate, exam, positions))
            rows = [results.row(exam.problems[p], group, what.task.layout) for p, group in groups]
            results.append(folder / results.file_name(candidate, exam), rows)
            bar.update(len(positions))
            if bar.disable:  # a log file gets a line a round
                say(f"{candidate.name}, {exam.name}: {positions.stop} of {len(exam.problems)}")


def score(options: Options, argv: Sequence[str]) -> None:
    import nano_grpo
    from plumbing.evaluation import protocol, results, subject, summary
    from plumbing.evaluation.exams import choose
    from plumbing.preflight import settings
    from plumbing.reports.folder import claim
    from plumbing.storage import source
    from plumbing.training import models, process

    # Whatever can be refused is refused before any weights load.
    settings.check_ranges(options)
    if options.run:
        what = subject.of_run(options, nano_grpo, argv)
    else:
        what = subject.of_model(options, nano_grpo)
    cfg, task, candidates = what.cfg, what.task, what.candidates
    exams = choose(options, what)
    task.rehearse(exams[0].problems[0], "I do not know.")
    for note in what.notes:
        say(note)
    models.model_folder(cfg.model, process.dtype_name(cfg.dtype, process.has_gpu()))  # may download

    trainer = Path(inspect.getfile(what.trainer)).resolve()
    code = source.of_training(trainer, task.path, Path(options.run))
    code = source.add(code, [Path(__file__)])
    inputs = protocol.describe(what, code, exams)
    default = results.default_folder(options, task.path, cfg.model)
    names = [results.file_name(*pair) for pair in product(candidates, exams)]
    with claim(options.out, default, inputs, [*results.REPORTS, *names]) as folder:
        sample_missing_rows(what, exams, folder)
        scored = results.judge(folder, candidates, exams)
        summary.report(options, exams, scored, inputs, what.notes, folder)


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    options = tyro.cli(Options, args=argv, prog="eval.py")
    with exits.clean_exit():
        check(options)
        if options.episodes:
            from plumbing.reports.episodes import write_page

            write_page(Path(options.episodes))
        elif options.compare:
            from plumbing.reports.comparison import compare

            compare(options.compare, options.out, options.metrics, options.labels)
        else:
            score(options, argv)


if __name__ == "__main__":
    main()
