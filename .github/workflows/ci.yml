name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Host tests skip on a runner with no ComfyUI. On one that has it, set the variable COMFYUI_DIR.
      - run: bash .ci/run
        env:
          COMFYUI_DIR: ${{ vars.COMFYUI_DIR }}
