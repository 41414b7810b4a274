# A GitHub Actions workflow. Only the second job needs a GPU.
on: pull_request
jobs:
  warm:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install './vendor/kcache[cuda12]' -r requirements.txt
      - run: kcache warm app.kcache.jsonl --arch sm_90 --strict --cache-dir kernels
      - uses: actions/upload-artifact@v4
        with: {name: kernels, path: kernels}
  audit:
    needs: warm
    runs-on: self-hosted  # with a GPU
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install './vendor/kcache[cuda12]' -r requirements.txt
      - uses: actions/download-artifact@v4
        with: {name: kernels, path: kernels}
      - run: KCACHE_LAYERS=kernels kcache run --audit --cache-dir scratch -- python app.py
      - uses: actions/upload-artifact@v4
        if: failure()
        with: {name: misses, path: scratch/v1/misses.jsonl}
