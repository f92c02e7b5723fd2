"""All that a step needs besides nano_grpo.py. It imports nothing else of ours but `messages`."""
