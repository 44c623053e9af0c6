"""Running a plan, and writing and checking the files that result."""
