"""Open the runs of earlier formats. Only storage/stored.py calls this.

    records.py   their config, logs and checkpoints, brought up to date in memory
    rebuild.py   format 1's problems, which it did not store, rebuilt once and added to the folder
    reader.py    the program that reads those problems, with dca1c2f's code

The releases 69026fc and dca1c2f wrote format 1. b0a833d wrote format 2, which differs from today's
only in that a checkpoint has a queue in place of a TrainState. Nothing that a release wrote is
changed, so it can still open the run until we resume it.
"""
