"""The services under nano_grpo.py and eval.py. The README has a map."""
