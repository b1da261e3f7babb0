name: matrix
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
env:
  # Set this repository variable to a CPU wheel index, to spare the CUDA builds.
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
jobs:
  tox:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.10", env: py310-torch21}
          - {python: "3.11", env: py311-torch25}
          - {python: "3.12", env: py312-torch29}
          - {python: "3.11", env: py311-torch213}
          - {python: "3.12", env: py312-torch214}
          - {python: "3.13", env: py313-torch215}
          - {python: "3.14", env: py314-torch216}
          - {python: "3.15", env: py315-newest}
          - {python: "3.11", env: "lint,types,docs,ecosystem"}
          - {python: "3.11", env: libraries}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Allow a real tmpfs
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: pip install tox
      - run: tox -e ${{ matrix.env }}
      - uses: actions/upload-artifact@v7
        if: always() && startsWith(matrix.env, 'py')
        with:
          name: ${{ matrix.env }}
          path: .tox/${{ matrix.env }}.json
          include-hidden-files: true
  platforms:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2022, macos-15]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install . hypothesis numpy
      - run: >
          pytest -n 2 --dl-shm=256M
          tests/platforms/test_windows.py tests/system/test_shared_files.py examples
  compare:
    needs: tox
    if: always()
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - run: pip install --no-deps .
      - run: >
          pytest-dataloader compare --markdown
          py310-torch21.json py311-torch25.json py312-torch29.json py311-torch213.json
          py312-torch214.json py313-torch215.json py314-torch216.json py315-newest.json
          >> "$GITHUB_STEP_SUMMARY"
