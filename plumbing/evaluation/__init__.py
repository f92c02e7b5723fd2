"""What eval.py does to score a model or a run, besides sampling. docs/evaluation.md is the manual.

options -> subject (candidates) -> exams (columns, published) -> protocol -> results (scores)
-> summary
"""
