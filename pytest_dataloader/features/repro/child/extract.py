"""Drafts the part of a script that builds the user's loader.

The `Extract` program calls it, in a trainer that does nothing else. That trainer's objects are its
own copies, so they may be taken apart. Only text goes back to the controller.
"""

from __future__ import annotations

import ast
import functools
import types
from dataclasses import dataclass, replace
from typing import Any

from pytest_dataloader.child.trainer.loop import ProgramRunner, Stages
from pytest_dataloader.features.repro.child import reduction, write_data, write_objects
from pytest_dataloader.features.repro.child.definitions import Definitions
from pytest_dataloader.features.repro.child.syntax import Unwritable
from pytest_dataloader.features.repro.child.write_objects import arguments_of
from pytest_dataloader.features.repro.child.writer import ValueWriter
from pytest_dataloader.features.repro.messages import Case, Draft, Extract, Style
from pytest_dataloader.objects.loaders import samplers, sources
from pytest_dataloader.protocol.job import CALLBACKS, Job
from pytest_dataloader.protocol.progress import Answer

#: Options of these types are written out. Others are read from the loader that the call built.
_LITERAL = (bool, int, list, type(None))
#: Deeper state would be unreadable. This also stops at a container that holds itself.
_DEEPEST = 12


@dataclass(frozen=True)
class Extractor:
    job: Job
    case: Case
    styles: tuple[Style, ...]
    #: What leads to the loader from the source's value, where that holds several.
    steps: str = ""

    def __call__(self, loader: sources.Loader | None) -> list[Draft | str]:
        """For each style, a draft or why there is none."""
        if loader is None:
            return self._drafts(None, None)
        return replace(self, steps=loader.steps)._drafts(loader.outer, loader.inner)

    def _drafts(self, outer: Any, inner: Any) -> list[Draft | str]:
        # A call builds the whole loader, so it is read before the case changes it.
        drafts = {style: self._try(style, outer, inner) for style in self.styles if style.calls}
        if outer is not None:
            reduction.apply(self.case, outer, inner)
        return [drafts.get(style) or self._try(style, outer, inner) for style in self.styles]

    def _try(self, style: Style, outer: Any, inner: Any) -> Draft | str:
        try:
            return self._draft(style, outer, inner)
        except Unwritable as what:
            return f"{what} cannot be written as source"
        except Exception as error:
            return f"reading the objects raised {type(error).__name__}: {error}"

    def _draft(self, style: Style, outer: Any, inner: Any) -> Draft:
        definitions = Definitions(style.copy)
        literals = Literals(definitions, style)
        inner_path = next(iter(sources.inner_loaders(outer)), "loader")
        maker = "DataLoader"
        if style.calls:
            options = self._by_call(literals, inner, inner_path)
        else:
            if "class" not in self.case.without:
                if outer is not inner:
                    raise Unwritable("the wrapper around the loader")
                maker = literals.write(type(inner))
            literals.assign("dataset", inner.dataset)
            options = self._options(literals, inner)
        callbacks = self._callbacks(literals, outer)
        return Draft(
            style=style,
            imports=frozenset(definitions.imports),
            definitions=definitions.text(),
            names=frozenset(definitions.names),
            statements=tuple(literals.statements),
            maker=maker,
            options=options,
            inner=inner_path,
            callbacks=callbacks,
            copied=definitions.copied,
            paths=tuple(literals.paths),
            folders=tuple(sorted(definitions.folders)),
            records=tuple(literals.records),
            has_new_folder=literals.has_new_folder,
        )

    def _callbacks(self, literals: Literals, outer: Any) -> dict[str, str]:
        written = {}
        for name in CALLBACKS:
            callback = getattr(self.job, name)
            if not callback or name in self.case.without:
                continue
            if callback is not samplers.set_every_epoch:
                written[name] = literals.write(callback)
            elif calls := [f"{path}.set_epoch(epoch)" for path in samplers.epoch_takers(outer)]:
                written[name] = f"lambda loader, epoch: [{', '.join(calls)}]"
        return written

    def _by_call(self, literals: Literals, inner: Any, inner_path: str) -> dict[str, str] | None:
        """Writes a call of the source. Returns None if the script uses the call's own loader."""
        made = self._call(literals) + self.steps
        lines = literals.statements
        if inner is not None and not sources.built_loader(inner):
            lines.append(f"dataset = {made}")
            return self._options(literals, inner)
        if "class" not in self.case.without:
            lines.append(f"loader = {made}")
            return None
        options = {
            name: repr(value) if type(value) in _LITERAL else f"full.{name}"
            for name, value in reduction.options_of(self.case, inner).items()
        }
        full = made + inner_path.removeprefix("loader")
        if any(value.startswith("full.") for value in options.values()):
            lines += [f"full = {full}", "dataset = full.dataset"]
        else:
            lines.append(f"dataset = {full}.dataset")
        return options

    def _options(self, literals: Literals, inner: Any) -> dict[str, str]:
        written = {}
        for name, value in reduction.options_of(self.case, inner).items():
            if name.endswith("sampler") and type(value) is list:
                # The indices are what shows the fault, so no limit on length applies.
                written[name] = repr(value)
            else:
                written[name] = literals.write(value, name)
        return written

    def _call(self, literals: Literals) -> str:
        source = self.job.source
        if not sources.is_function(source):
            raise Unwritable("a call of a target that is no function")
        if isinstance(source, functools.partial):
            call = f"({literals.write(source.func)})({', '.join(arguments_of(literals, source))})"
            # Only a lambda keeps its brackets.
            return ast.unparse(ast.parse(call))
        written = literals.write(source)
        if isinstance(source, types.FunctionType) and source.__name__ == "<lambda>":
            node = ast.parse(written, mode="eval").body
            assert isinstance(node, ast.Lambda)
            if node.args.args:
                return f"({written})()"
            return ast.unparse(node.body)
        return f"{written}()"


# Writes objects as the Python that makes them.
#
# The result is for a person to read, so nothing is pickled into it. A value with no short form as
# source raises `Unwritable`, and the controller then tries a draft in another style.


class Literals(ValueWriter):
    def __init__(self, definitions: Definitions, style: Style) -> None:
        super().__init__(definitions, style)
        self._depth = 0

    def write(self, value: Any, hint: str = "value") -> str:
        if atom := write_data.write_atom(self, value, hint):
            return atom
        if id(value) in self.variables:
            return self.variables[id(value)]
        if self._depth > _DEEPEST:
            raise Unwritable("state that is nested too deeply")
        self._depth += 1
        try:
            return (
                write_data.write_container(self, value, hint)
                or write_data.write_numeric(self, value, hint)
                or write_objects.write_callable(self, value)
                or write_objects.write_resource(self, value)
                or write_objects.write_instance(self, value, hint)
            )
        finally:
            self._depth -= 1


class Extracting(ProgramRunner):
    def run(self, stages: Stages) -> None:
        program = self._reporter.plan.program
        assert isinstance(program, Extract)
        extractor = Extractor(self._job, program.case, program.styles)
        loader = next(stages)[0] if program.builds else None
        self._reporter.emit(Answer(extractor(loader)))
