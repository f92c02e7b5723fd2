"""What a reader of nano_grpo.py may skip: files, checks, reports and graders. No tensor maths."""
