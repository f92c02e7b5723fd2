"""What eval.py does besides sampling. docs/evaluation.md is the manual."""
