"""What eval.py does besides sampling. docs/evaluation.md is the manual.

To score:    options -> subject (candidates) -> exams (columns, published) -> protocol
             -> results -> scores -> summary
To compare:  arms -> comparison
Both use intervals, tables and folder. episodes writes the page of a run's episodes.
"""
