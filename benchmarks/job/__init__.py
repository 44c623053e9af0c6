"""The whole job, from a new process to a picture: `python -m benchmarks.job`."""
