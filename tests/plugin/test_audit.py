"""Checking the loaders of a suite that was not written for the plugin."""

import pytest

SUITE = """
    import json
    from torch.utils.data import DataLoader

    def read(loader):
        seen = [batch.tolist() for batch in loader], torch.rand(1).item(), random.random()
        open(os.environ["SEEN"], "a").write(json.dumps(seen))

    @pytest.mark.parametrize("again", range(3))
    def test_shuffled(again):
        torch.manual_seed(again), random.seed(again)
        read(DataLoader(Numbers(), batch_size=2, shuffle=True))

    def test_faulty_with_workers():
        read(DataLoader(Stream(sharded=False), batch_size=4))

    def test_stateful():
        read(DataLoader(Noisy(), batch_size=8, worker_init_fn=reseed))
"""


@pytest.mark.parametrize("options", [[], pytest.param(["-n", "2"], marks=pytest.mark.slow)])
def test_an_audit_finds_the_one_faulty_loader(project, monkeypatch, options):
    lines = project.tests(SUITE).read_text().splitlines()
    monkeypatch.setenv("SEEN", "audited")
    result = project.pytest("--dl-audit", "--dl-start=main,fork", "--dl-html=r.html", *options)
    result.assert_outcomes(passed=5)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    place = f"test_it.py:{next(n for n, line in enumerate(lines, 1) if 'sharded=False' in line)}"
    result.stdout.fnmatch_lines(
        [f"The loader is built at {place}.", "audit: 1 of 3 loaders failed"]
    )
    assert [run["built_at"] for run in project.runs if run["findings"]] == [place]
    assert place in (project.path / "r.html").read_text()
    if not options:
        monkeypatch.setenv("SEEN", "plain")
        assert project.pytest().ret == 0
        assert (project.path / "audited").read_text() == (project.path / "plain").read_text()
