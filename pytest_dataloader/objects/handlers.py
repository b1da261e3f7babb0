"""Reads a function's source for the `except` blocks that could hide a failed read.

Any process may call it. Healthy code catches errors too, as on a miss in a cache, and the source
alone cannot tell the two apart. So this only lists the blocks that are worth tracing, and what each
statement does with a value. `child/taps/hidden_errors.py` follows an error through those.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from torch.utils.data import Dataset

from pytest_dataloader.model import changes
from pytest_dataloader.model.origins import origin_of
from pytest_dataloader.objects.graph import attributes, functions_of, is_a, walk

#: The target of a statement that returns or yields.
RESULT = "return"
_READERS = ("__getitem__", "__getitems__", "__iter__")
_BROAD = {"Exception", "BaseException"}
#: Code asks forgiveness with these, and then takes a default.
_FORGIVEN = {"KeyError", "IndexError", "LookupError", "AttributeError", "TypeError", "ValueError"}
#: These make a blank whatever they are given.
_BLANKS = {"zeros", "zeros_like", "ones", "ones_like", "empty", "new", "new_zeros", "silent"}
#: A loop that calls one of these has another record in each turn.
_DRAWS = {"next", "readline", "pop", "popleft", "choice", "randint", "randrange", "integers"}
#: A count of attempts may be given to these.
_NO_READS = {"sleep", "print", "range", "str"}
_YIELDS = (ast.Yield, ast.YieldFrom)
_HANDS_OVER = (ast.Return, *_YIELDS)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
#: Every function that has an `except` or a `with` has this instruction.
_POP_EXCEPT = dis.opmap["POP_EXCEPT"]

_Loop = ast.For | ast.While


class Handler(NamedTuple):
    #: The line of the `except`, those of its block, and those of the `try` with its own block.
    line: int
    block: range
    tried: range
    #: For `with suppress(...)` instead: the names of the classes that it is given.
    suppressed: frozenset[str]
    #: It leaves the failed work undone, where another handler does that work in a second way.
    abandons: bool
    #: The variable that is given a blank just before the `try`.
    preset: str | None


class Step(NamedTuple):
    """A statement that assigns, returns or yields."""

    #: The variable that gets the first or only value, or `RESULT`.
    target: str
    #: The variable that this value is chiefly made from, as `image` in `resize(image), label`.
    source: str | None
    #: The value does not depend on the record.
    is_stand_in: bool
    #: The value is a constant, an attribute or a blank array.
    is_blank: bool
    #: It assigns a number, a text or an empty container, as code does for a label that is missing.
    is_default: bool
    #: The names of the functions that make that value, and of the others that are called.
    main_calls: set[str]
    side_calls: set[str]

    @property
    def makes_blank_array(self) -> bool:
        return self.is_blank and bool(self.main_calls & {*_BLANKS, "full"})

    def is_led_by(self, function: str) -> bool:
        """A variable may hold the function under another name, so a lone call counts too."""
        return function in self.main_calls or not self.side_calls


@functools.lru_cache(maxsize=1024)
def syntax_at(file: str, line: int) -> ast.FunctionDef | None:
    """The innermost function that the line is part of."""
    functions = _functions_in("".join(linecache.getlines(file)))
    around = [lines for lines in functions if line in lines]
    return functions[min(around, key=len)] if around else None


@functools.lru_cache(maxsize=64)
def _functions_in(source: str) -> dict[range, ast.FunctionDef]:
    try:
        # Python has given its warnings about this source already, when it imported it.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        # The file has changed since it was imported, or is nested too deeply.
        return {}
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return {lines_of([*node.decorator_list, node]): node for node in functions}


@functools.lru_cache(maxsize=1024)
def _function_at(file: str, line: int) -> Function | None:
    syntax = syntax_at(file, line)
    return Function(syntax) if syntax else None


def function_of(code: types.CodeType) -> Function | None:
    """None for a lambda, a comprehension and code with no source."""
    if code.co_name.startswith("<"):
        return None
    return _function_at(code.co_filename, code.co_firstlineno)


def handlers_in(code: types.CodeType) -> list[Handler]:
    if _POP_EXCEPT not in code.co_code[::2]:
        return []
    return handlers_at(code.co_filename, code.co_firstlineno)


def handlers_at(file: str, line: int) -> list[Handler]:
    if origin_of(file) not in ("user", "library"):
        return []
    function = _function_at(file, line)
    return function.handlers if function else []


def is_pipeline_stage(code: types.CodeType) -> bool:
    """WebDataset's stages are generators that give each error to a `handler` of the user's."""
    is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
    return is_generator and ("handler" in code.co_varnames or "handler" in code.co_names)


def may_hide_in(frame: types.FrameType) -> bool:
    """A library's handlers are its own business, but for those of its datasets and pipelines."""
    code = frame.f_code
    if origin_of(code.co_filename) == "library" and not is_pipeline_stage(code):
        is_method = code.co_varnames[:1] == ("self",)
        if not (is_method and is_a(frame.f_locals.get("self"), Dataset)):
            return False
    return bool(handlers_in(code))


@changes.tap(
    "The source of the dataset's code is searched for `except` blocks, so that only a loader that "
    "has one pays for a traced run.",
    test="test_the_cells_own_run_is_not_traced",
)
def may_hide_errors(roots: Mapping[str, Any]) -> bool:
    """Whether the code that these objects lead to has such a block."""
    codes, has_handler = _code_of(roots)
    return has_handler or any(map(handlers_in, codes))


def files_of(roots: Mapping[str, Any]) -> set[str]:
    """Those that hold the code which these objects lead to."""
    return {code.co_filename for code in _code_of(roots)[0]}


def _code_of(roots: Mapping[str, Any]) -> tuple[list[types.CodeType], bool]:
    """The user's own and each dataset's readers; and whether a pipeline is told to go on."""
    own: list[Any] = []
    readers: list[Any] = []
    has_handler = False
    for path, value in walk(roots, code=True):
        own += functions_of(value)
        if is_a(value, Dataset):
            readers += (vars(kind).get(name) for kind in type(value).__mro__ for name in _READERS)
        has_handler |= path.endswith((".handler", "['handler']")) and _may_return(value)
    functions = [*_with_callees(own), *filter(_is_function, readers)]
    return [code for each in functions for code in with_nested(each.__code__)], has_handler


def _is_function(value: Any) -> bool:
    return is_a(value, types.FunctionType)


def _may_return(handler: Any) -> bool:
    """The handler that a pipeline has by default only raises the error again."""
    if not _is_function(handler):
        return False
    syntax = syntax_at(handler.__code__.co_filename, handler.__code__.co_firstlineno)
    return not (syntax and isinstance(syntax.body[-1], ast.Raise))


def _with_callees(functions: list[Any]) -> Iterator[types.FunctionType]:
    """The user's own among them, and those that they name, also as `module.function`."""
    seen = set()
    while functions:
        function = functions.pop()
        if function in seen or origin_of(function.__code__.co_filename) != "user":
            continue
        seen.add(function)
        yield function
        names = {name for code in with_nested(function.__code__) for name in code.co_names}
        for value in map(function.__globals__.get, names):
            members = [value]
            if is_a(value, (types.ModuleType, type)):
                members = list(map(attributes(value).get, {*names, "__iter__", "__next__"}))
            functions += (each for member in members for each in functions_of(member))


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested(constant)


class Function:
    def __init__(self, syntax: ast.FunctionDef) -> None:
        self._syntax = syntax
        self._parents = {child: node for node in _below(syntax) for child in _children(node)}
        self._nodes = list(self._parents)
        arguments = (each.arg for each in ast.walk(syntax.args) if isinstance(each, ast.arg))
        self._parameters = [name for name in arguments if name not in ("self", "cls")]
        self._variables = {*self._parameters, *_stored_in(syntax)}

    @functools.cached_property
    def handlers(self) -> list[Handler]:
        found = []
        for node in self._nodes:
            if isinstance(node, ast.Try):
                found += [self._handler(node, each) for each in node.handlers]
            elif isinstance(node, ast.With) and _suppressed_by(node):
                found.append(self._handler(node, None))
        return [each for each in found if each]

    def _handler(
        self, node: ast.Try | ast.With, clause: ast.ExceptHandler | None
    ) -> Handler | None:
        """None for a block that cannot hide a failed read."""
        block = clause.body if clause else []
        suppressed = _suppressed_by(node) if isinstance(node, ast.With) else set()
        if block and isinstance(block[-1], ast.Raise):
            return None
        kinds = (_names_in(clause.type) if clause.type else _BROAD) if clause else suppressed
        before, after = self._neighbours(node)
        own, tried = self._steps_in(block), self._steps_in(node.body)
        has_no_value = not {each.target for each in own} & {each.target for each in tried}
        abandons = _holds(block, ast.Continue) or (
            has_no_value and self._has_no_second_way(node, after)
        )
        presets = [each for each in self._steps_in(before[-1:]) if each.is_blank and has_no_value]
        presets = [each for each in presets if each.target in _stored_in(node)]
        # A broad handler that gets the value from another function is a fallback.
        is_open = kinds & _BROAD and (has_no_value or _calls_in(*block) & _calls_in(*node.body))
        if not (abandons or presets or is_open or self._replaces(node, block, kinds)):
            return None
        return Handler(
            (clause or node).lineno,
            lines_of(block or [node]),
            lines_of([node, node.body[-1]]),
            frozenset(suppressed),
            abandons,
            presets[0].target if presets else None,
        )

    def _neighbours(self, node: ast.stmt) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """The statements before it and after it in its block."""
        blocks = (value for _, value in ast.iter_fields(self._parents[node]))
        block = next(each for each in blocks if isinstance(each, list) and node in each)
        return block[: block.index(node)], block[block.index(node) + 1 :]

    def _has_no_second_way(self, node: ast.Try | ast.With, after: list[ast.stmt]) -> bool:
        """Whether the work is only tried again, or nothing follows that could do it instead."""
        parent = self._parents[node]
        if _is_retried(node, parent):
            return True
        hands_over = _holds([*node.body, *getattr(node, "orelse", ())], _HANDS_OVER)
        if not (hands_over and isinstance(parent, _Loop | ast.FunctionDef)):
            return False
        return all(step.is_blank for step in self._steps_in(after) if step.target == RESULT)

    def _replaces(self, node: ast.Try | ast.With, block: list[ast.stmt], kinds: set[str]) -> bool:
        """Whether the block may give None, a stand-in or another record."""
        for each in (inner for statement in block for inner in _below(statement)):
            match each:
                case ast.Return(value=None | ast.Constant(value=None)):
                    return True
                case ast.Subscript(value=ast.Name("self")) | ast.Attribute(attr="__getitem__"):
                    return True
                case ast.Name(name, ast.Store()) if name in self.keys:
                    return True
                case ast.Call() if _makes_blank(each):
                    return True
                case ast.Call(ast.Attribute(ast.Name("self"), name)):
                    if name in {self._syntax.name, *_calls_in(*node.body)}:
                        return True
        return not kinds <= _FORGIVEN and any(step.is_stand_in for step in self._steps_in(block))

    @functools.cached_property
    def keys(self) -> set[str]:
        """The variables that may hold the record's index: the first parameter, and sums with it."""
        keys = set(self._parameters[:1])
        for node in self._nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) if _terms_of(value) & keys:
                    keys.add(name)
                case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [start, _, *_])):
                    if _terms_of(start) & keys:
                        keys.add(name)
        return keys

    @functools.cached_property
    def guarded(self) -> set[str]:
        """The variables that decide whether a record is passed on."""
        tests = (node for node in self._nodes if isinstance(node, ast.If | ast.While))
        deciding = (node for node in tests if _holds([node], (ast.Continue, *_HANDS_OVER)))
        return {name for node in deciding for name in _names_in(node.test)}

    def skipping_lines(self, line: int) -> set[int]:
        """The lines at which a stream has left the record that it was reading at this line."""
        around = [node for node in self._nodes if isinstance(node, _Loop)]
        around = [loop for loop in around if line in lines_of(loop.body)]
        is_iterator = self._syntax.name == "__next__"
        for loop in reversed(around):
            if is_iterator and (_draws(loop) or _iterates_attribute(loop)):
                return _first_lines(loop)
            if _advances(loop):
                # What fails after the record has been yielded is an extra.
                before = [s for s in loop.body if isinstance(s, ast.Expr) and s.lineno < line]
                is_due = _holds(loop.body, _YIELDS) and not _holds(before, _YIELDS)
                return _first_lines(loop) if is_due else set()
        return set()

    @functools.cached_property
    def steps(self) -> dict[int, Step]:
        """By each of their lines."""
        steps: dict[int, Step] = {}
        for node in self._nodes:
            match node:
                case ast.Return(value) | ast.Expr(ast.Yield(value) | ast.YieldFrom(value)):
                    target = RESULT
                case ast.Assign([first, *_], value) | ast.AnnAssign(first, _, ast.expr() as value):
                    first = _first_of(first)
                    if not isinstance(first, ast.Name | ast.Subscript):
                        continue
                    target = ast.unparse(first)
                case _:
                    continue
            steps |= dict.fromkeys(lines_of([node]), self._step(target, value))
        return steps

    def _steps_in(self, block: list[ast.stmt]) -> list[Step]:
        lines = lines_of(block) if block else ()
        return [self.steps[line] for line in lines if line in self.steps]

    def _step(self, target: str, value: ast.expr | None) -> Step:
        value = value or ast.Constant(None)
        main_calls, head, is_blank = set(), _first_of(value, self._parameters[:1]), False
        is_stand_in = not (_depends_on(head) & self._of_the_record or self._is_lazy_attribute(head))
        while isinstance(head, ast.Call | ast.BinOp) and not is_blank:
            if isinstance(head, ast.Call):
                main_calls.add(_name_of(head))
                is_blank = _makes_blank(head)
            if (inner := self._made_from(head)) is None:
                break
            head = inner if is_blank else _first_of(inner)
        is_blank = is_blank or (is_stand_in and not _calls_in(value))
        # An array that is filled in, or is put in a cache, is no blank.
        is_real = target in self._worked_on
        return Step(
            target,
            head.id if isinstance(head, ast.Name) and not (is_blank or is_real) else None,
            (is_stand_in or is_blank) and not is_real,
            is_blank and not is_real,
            target != RESULT and _is_default(value),
            main_calls,
            _calls_in(value) - main_calls,
        )

    def _is_lazy_attribute(self, value: ast.expr) -> bool:
        """Whether it is set after a failed `try`, as a handle is on its first use."""
        tries = [lines_of(node.body) for node in self._nodes if isinstance(node, ast.Try)]
        stored = (
            node.attr
            for node in self._nodes
            if isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and not any(node.lineno in lines for lines in tries)
        )
        return isinstance(value, ast.Attribute) and value.attr in stored

    def _made_from(self, value: ast.Call | ast.BinOp) -> ast.expr | None:
        """None if it has no one chief part."""
        if isinstance(value, ast.BinOp):
            return None if _names_in(value.right) & self._of_the_record else value.left
        match value.func:
            case ast.Attribute(ast.Call() as owner):
                return owner
            case ast.Attribute(ast.Name(name) as owner) if name in self._variables:
                is_look_up = any(_names_in(each) & self.keys for each in value.args)
                return None if is_look_up else owner
        return next(iter([*value.args, *(each.value for each in value.keywords)]), None)

    @functools.cached_property
    def _of_the_record(self) -> set[str]:
        """All variables but those that are only ever computed from no other, as a random index."""
        plain = [node for node in self._nodes if isinstance(node, ast.Assign)]
        free = [node for node in plain if not _names_in(node.value) & self._variables]
        free = [node for node in free if isinstance(self._parents[node], ast.ExceptHandler)]
        targets = {target for node in free for target in node.targets}
        stores = (node for node in self._nodes if is_store(node) and node not in targets)
        return {
            *self._parameters,
            *(self._worked_on & self._variables),
            *(node.id for node in stores),
        }

    @functools.cached_property
    def _worked_on(self) -> set[str]:
        names: set[str] = set()
        for node in self._nodes:
            match node:
                case ast.Assign([ast.Subscript(owner)], value):
                    names |= {
                        ast.unparse(owner),
                        *([value.id] if isinstance(value, ast.Name) else []),
                    }
                case ast.AugAssign(target):
                    names |= _names_in(target)
                case ast.Expr(ast.Call(ast.Attribute(owner, method), arguments)):
                    changed = arguments if method in ("save", "dump") else [owner]
                    names |= {each.id for each in changed if isinstance(each, ast.Name)}
        return names


def lines_of(nodes: list[Any]) -> range:
    return range(nodes[0].lineno, nodes[-1].end_lineno + 1)


def _children(node: ast.AST) -> Iterator[ast.AST]:
    return (child for child in ast.iter_child_nodes(node) if not isinstance(child, _SCOPES))


def _below(top: ast.AST) -> Iterator[ast.AST]:
    """The node and all that it holds, in the order of the source, without nested functions."""
    stack = [top]
    while stack:
        yield (node := stack.pop())
        stack += reversed(list(_children(node)))


def _holds(statements: Iterable[ast.stmt], kinds: type | tuple[type, ...]) -> bool:
    return any(isinstance(node, kinds) for each in statements for node in _below(each))


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def is_store(node: ast.AST) -> TypeGuard[ast.Name]:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def _stored_in(tree: ast.AST) -> set[str]:
    return {node.id for node in _below(tree) if is_store(node)}


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _calls_in(*trees: ast.AST) -> set[str]:
    return {_name_of(node) for tree in trees for node in _below(tree) if isinstance(node, ast.Call)}


def _first_of(value: ast.expr, indices: Sequence[str] = ()) -> ast.expr:
    """A sample's first field, after its index, is its data. The others are labels and extras."""
    match value:
        case ast.Tuple(fields) | ast.List(fields) | ast.Dict(values=fields):
            data = (each for each in fields if getattr(each, "id", None) not in indices)
            return next((_first_of(each, indices) for each in data), value)
    return value


def _depends_on(value: ast.AST) -> set[str]:
    """Its variables, but for those that only lead to a neighbour, as in `(i + 1) % len(self)`."""
    match value:
        case ast.Name(name):
            return {name}
        case ast.BinOp(ast.BinOp(op=ast.Add()), ast.Mod(), ast.Call(ast.Name("len"))):
            return set()
    return {name for child in ast.iter_child_nodes(value) for name in _depends_on(child)}


def _makes_blank(call: ast.Call) -> bool:
    is_constant = len(call.args) > 1 and isinstance(call.args[1], ast.Constant)
    return _name_of(call) in _BLANKS or (_name_of(call) == "full" and is_constant)


def _is_default(value: ast.expr) -> bool:
    match value:
        case ast.Constant(constant) | ast.UnaryOp(operand=ast.Constant(constant)):
            return constant is not None
        case ast.List([]) | ast.Tuple([]) | ast.Dict([]):
            return True
    return False


def _terms_of(value: ast.expr) -> set[str]:
    """The variables that are added up in it, as in `(index + step) % length`."""
    match value:
        case ast.Name(name):
            return {name}
        case ast.BinOp(left, ast.Mod()) | ast.Call(ast.Name("int" | "min"), [left, *_]):
            return _terms_of(left)
        case ast.BinOp(left, ast.Add() | ast.Sub(), right) | ast.IfExp(_, left, right):
            return _terms_of(left) | _terms_of(right)
    return set()


def _suppressed_by(node: ast.With) -> set[str]:
    match node.items[0].context_expr:
        case ast.Call(func=ast.Name("suppress") | ast.Attribute(attr="suppress"), args=kinds):
            return {ast.unparse(kind).rpartition(".")[2] for kind in kinds}
    return set()


def _is_retried(node: ast.Try | ast.With, parent: ast.AST) -> bool:
    """Whether it is in a loop, which it leaves as soon as it succeeds."""
    last = (getattr(node, "orelse", None) or node.body)[-1]
    if isinstance(parent, ast.While) and isinstance(last, ast.Assign):
        # As in `while not done:` or `while sample is None:`.
        return any(_names_in(target) & _names_in(parent.test) for target in last.targets)
    return isinstance(parent, _Loop) and isinstance(last, ast.Return | ast.Break)


def _advances(loop: _Loop) -> bool:
    """Whether each turn of the loop is for another record, and is no second try."""
    tries = (node for node in loop.body if isinstance(node, ast.Try | ast.With))
    if isinstance(loop.body[-1], ast.Break) or any(_is_retried(node, loop) for node in tries):
        return False
    if _draws(loop):
        return True
    used = {name for statement in loop.body for name in _names_in(statement)}
    return isinstance(loop, ast.For) and bool(_names_in(loop.target) & used)


def _draws(loop: _Loop) -> bool:
    """Whether it draws its records, or counts them off as in `while position < length`."""
    if _DRAWS & _calls_in(loop):
        return True
    if isinstance(loop, ast.For):
        return False
    statements: list[ast.stmt] = []
    for node in loop.body:
        statements.append(node)
        if isinstance(node, ast.Try):
            statements += [*node.finalbody, *(s for each in node.handlers for s in each.body)]
            if _holds([node], ast.Continue):
                break
    counters = {ast.unparse(each.target) for each in statements if isinstance(each, ast.AugAssign)}
    for part in _below(loop):
        match part:
            case ast.Subscript(slice=index) | ast.Call(args=[index]):
                if ast.unparse(index) in counters:
                    return not isinstance(part, ast.Call) or _name_of(part) not in _NO_READS
    return False


def _iterates_attribute(loop: _Loop) -> bool:
    return isinstance(loop, ast.For) and isinstance(loop.iter, ast.Attribute)


def _first_lines(loop: _Loop) -> set[int]:
    """Python may begin another turn of a `while` loop with no event for its first line."""
    first = loop.body[0]
    has_no_event = isinstance(loop, ast.While) and not isinstance(first, _Loop)
    return {loop.lineno, first.lineno} if has_no_event else {loop.lineno}
