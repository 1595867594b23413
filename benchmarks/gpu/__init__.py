"""The tests and benchmarks that require a GPU: `python -m benchmarks.gpu OUTPUT_DIRECTORY`."""
