"""The bare test finds each planted fault, and nothing in a pipeline that has none."""

from hypothesis import Phase, example, given, settings
from pipelines import CODES, Pipeline, pipelines


def stream(fault, **parts):
    plain = {"length": 144, "workers": 2, "shuffles": False, "noise": "own field", "copies": 1}
    parts = {**plain, "is_joined": True, **parts}
    return Pipeline(is_stream=True, has_ranks=False, fault=fault, **parts)


@example(stream("copied generator", noise="added", shuffles=True))
@example(stream("unsplit", copies=2, shuffles=True))
@example(stream("floor division", copies=2, length=145, is_joined=False))
@settings(max_examples=12, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(pipelines())
def test_the_verdict_is_the_planted_fault(pipeline):
    assert pipeline.verdict() == CODES[pipeline.fault]
