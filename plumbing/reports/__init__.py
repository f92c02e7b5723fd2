"""What is made from a run's folder. Nothing here can cost a run a finished step."""
