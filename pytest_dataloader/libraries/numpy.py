"""NumPy: a generator's state may hold arrays, which `torch.load` refuses from torch 2.6."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_dataloader import Finding, Trace

#: The words by which a fix asks for a generator's state to be saved.
_ASKS_FOR_STATE = "the generator's state"
_GENERATOR = "numpy.random._generator.Generator"
_RANDOM_STATE = "numpy.random.mtrand.RandomState"
#: torch.load takes these generators' states as they are.
_OTHERS = ("torch._C.Generator", "random.Random")
_AS_TEXT = """\
torch.load also refuses the arrays in a NumPy generator's state. If the order is drawn from \
{path}, save its state as text in state_dict():

    state["rng"] = json.dumps({get}, default=np.ndarray.tolist)

And in load_state_dict():

    {put}"""


def pytest_dataloader_advise(finding: Finding, trace: Trace) -> None:
    if finding.code == "resume-mismatch" and (addition := _as_text(trace.loader.classes)):
        finding.fixes = [
            f"{fix}\n\n{addition}" if _ASKS_FOR_STATE in fix else fix for fix in finding.fixes
        ]


def _as_text(classes: dict[str, str]) -> str | None:
    # A trainer imports this file too, and has no use for the checks.
    from pytest_dataloader.checks.advice import local_name

    loaded = 'json.loads(state["rng"])'
    if path := classes.get(_GENERATOR):
        state = f"{local_name(path)}.bit_generator.state"
        return _AS_TEXT.format(path=path, get=state, put=f"{state} = {loaded}")
    if path := classes.get(_RANDOM_STATE):
        name = local_name(path)
    elif classes.keys().isdisjoint(_OTHERS):
        path = name = "np.random"
    else:
        return None
    get, put = f"{name}.get_state(legacy=False)", f"{name}.set_state({loaded})"
    return _AS_TEXT.format(path=path, get=get, put=put)
