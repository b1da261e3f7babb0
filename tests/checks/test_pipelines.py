"""The bare test finds each planted fault, and nothing in a pipeline that has none."""

from hypothesis import Phase, given, settings
from pipelines import CODES, pipelines


@settings(max_examples=12, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(pipelines())
def test_the_verdict_is_the_planted_fault(pipeline):
    assert pipeline.verdict() == CODES[pipeline.fault]
