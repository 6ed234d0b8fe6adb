"""PTX text to statements. Names stay text here; the decoder looks them up in each statement's scope."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ..errors import SimulationError


@dataclass(frozen=True, slots=True)
class Address:
    """`[base + offset]`, or `[base, {coordinates}]`."""

    base: str
    offset: int = 0
    coordinates: tuple[str, ...] = ()


#: A name or a literal, a `{ }` or `( )` list of them, or an address.
Operand = str | tuple[str, ...] | Address


@dataclass(slots=True)
class Variable:
    name: str
    space: str
    type: str
    count: int  # elements; 0 for `[]` with no initialiser
    alignment: int | None
    initial: list[str]
    line: int


@dataclass(eq=False, slots=True)
class Scope:
    parent: Scope | None
    registers: dict[str, str] = field(default_factory=dict)  # name -> type
    families: dict[str, tuple[str, int]] = field(default_factory=dict)  # `%r<9>`: prefix -> type, count
    variables: dict[str, Variable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)  # name -> index of a statement
    branch_tables: dict[str, list[str]] = field(default_factory=dict)


@dataclass(slots=True)
class Statement:
    text: str
    line: int
    guard: str | None
    opcode: str
    operands: list[Operand]
    scope: Scope
    source: tuple[int, int] | None  # file number, line


@dataclass
class Function:
    name: str
    is_entry: bool
    parameters: list[Variable]
    results: list[Variable]
    directives: dict[str, list[int]]  # `.maxntid 128, 1, 1` and the like
    scope: Scope
    statements: list[Statement] = field(default_factory=list)


@dataclass
class Module:
    target: str = ""
    scope: Scope = field(default_factory=lambda: Scope(None))
    functions: dict[str, Function] = field(default_factory=dict)
    files: dict[int, str] = field(default_factory=dict)

    @property
    def architecture(self) -> int:
        """90 for sm_90a."""
        match = re.search(r"sm_(\d+)", self.target)
        return int(match[1]) if match else 0


_STRING = r'"(?:[^"\\\n]|\\.)*"'
_NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_ITEM = re.compile(
    rf"""\s*(?:
      (?P<label>{_NAME})\s*:(?!:)
    | (?P<instruction>(?:@(?P<guard>!?{_NAME})\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*));
    | \.loc\s+(?P<loc>\d+\s+\d+)[^\n]*
    | (?P<open>\{{) | (?P<close>\}})
    | \.file\s+(?P<file>\d+(?:\s*{_STRING})+)[^\n]*
    | \.target\s+(?P<target>[^\n]*)
    | (?P<ignored>\.(?:version|address_size)[^\n]*|\.section\s+\S+\s*\{{[^}}]*\}}|\.pragma[^;]*;|;)
    | (?:\.(?:visible|weak|extern)\s+)*(?P<function>\.(?:entry|func)\b[^{{;]*[{{;])
    | (?P<declaration>\.[^;]*);
    | (?P<end>\Z))""",
    re.VERBOSE,
)
_HEADER = re.compile(rf"\.(entry|func)\s*(?:\(([^)]*)\))?\s*({_NAME})\s*(?:\(([^)]*)\))?([^{{;]*)([{{;])")
_DECLARATION = re.compile(r"((?:\s*\.[\w:]+(?:\s+\d+)?)+)\s*([^=]*)(?:=(.*))?", re.DOTALL)
_DECLARED_NAME = re.compile(rf"({_NAME})\s*(?:<(\d+)>|((?:\[\d*\])*))")
_OPERAND = re.compile(r"\s*(\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,]+)\s*,?")
_ADDRESS = re.compile(r"\s*([^\s+,-]+)\s*(?:(?:\+|(?=-))\s*(-?\s*\w+))?\s*(?:,\s*\{(.*)\})?\s*", re.DOTALL)
_SPACES = {"reg", "param", "global", "const", "shared", "local"}
_TYPE = re.compile(r"pred|b?f16(x2)?|[bsuf]\d+")


def parse_integer(text: str) -> int:
    digits = text.rstrip("U").replace(" ", "")
    return int(digits, 8) if re.fullmatch(r"-?0\d+", digits) else int(digits, 0)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name for part in text.split(",") if (name := part.strip()))


def _operand(text: str) -> Operand:
    if text[0] in "{(":
        return _names(text[1:-1])
    if text[0] != "[":
        return text.strip()
    match = _ADDRESS.fullmatch(text[1:-1])
    if not match:
        raise ValueError(f"cannot read the address {text}")
    return Address(match[1], parse_integer(match[2]) if match[2] else 0, _names(match[3] or ""))


def _unquote(text: str) -> str:
    """Undoes C escapes, in which bytes outside ASCII are octal."""
    return text[1:-1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _declare(text: str, scope: Scope, line: int) -> list[Variable]:
    match = _DECLARATION.fullmatch(text)
    words = match[1].replace(".", " ").split() if match else []
    space = next((word for word in words if word in _SPACES), None)
    kind = next((word for word in words if _TYPE.fullmatch(word)), None)
    if not match or not space or not kind:
        raise ValueError(f"cannot read the declaration '{' '.join(text.split())}'")
    # On a pointer parameter, `.align` describes what it points to.
    alignment = int(words[words.index("align") + 1]) if "align" in words and "ptr" not in words else None
    initial = list(_names(re.sub(r"[{}]", "", match[3] or "")))
    variables = []
    for name, family, extents in _DECLARED_NAME.findall(match[2]):
        if space == "reg" and family:
            scope.families[name] = kind, int(family)
        elif space == "reg":
            scope.registers[name] = kind
        else:
            count = 4 if "v4" in words else 2 if "v2" in words else 1
            for extent in re.findall(r"\[(\d*)\]", extents):
                count *= int(extent) if extent else len(initial)
            variables.append(Variable(name, space, kind, count, alignment, initial, line))
    scope.variables.update((variable.name, variable) for variable in variables)
    return variables


class _Parser:
    def __init__(self) -> None:
        self.module = Module()
        self.scope = self.module.scope
        self.function: Function | None = None
        self.source: tuple[int, int] | None = None
        self.line = 1
        self.last_label = ""

    def read(self, kind: str, item: re.Match[str]) -> None:
        text = item[kind]
        match kind:
            case "instruction":
                operands = [_operand(operand) for operand in _OPERAND.findall(item["operands"].rstrip())]
                statement = Statement(text, self.line, item["guard"], item["opcode"], operands, self.scope, self.source)
                self._body().append(statement)
            case "loc":
                file, line = map(int, text.split())
                self.source = (file, line) if line else self.source
            case "label":
                self.scope.labels[text] = len(self._body())
                self.last_label = text
            case "open":
                self._body()
                self.scope = Scope(self.scope)
            case "close":
                self._body()
                self.scope = self.scope.parent or self.module.scope
                if self.scope is self.module.scope:
                    self.function = None
            case "declaration" if text.startswith(".branchtargets"):
                self.scope.branch_tables[self.last_label] = list(_names(text.removeprefix(".branchtargets")))
            case "declaration":
                _declare(text, self.scope, self.line)
            case "function":
                self._begin_function(text)
            case "file":
                parts = [_unquote(part) for part in re.findall(_STRING, text)]
                self.module.files[int(text.split()[0])] = parts[-1] if parts[-1][:1] == "/" else "/".join(parts)
            case "target":
                self.module.target = text.strip()

    def _body(self) -> list[Statement]:
        if self.function is None:
            raise ValueError("code outside any function")
        return self.function.statements

    def _begin_function(self, text: str) -> None:
        match = _HEADER.fullmatch(text)
        if not match:
            raise ValueError("cannot read this function's header")
        kind, results, name, parameters, tail, end = match.groups("")
        if end == ";":
            return
        self.scope, self.source = Scope(self.module.scope), None
        inputs, outputs = (
            [variable for part in _names(group) for variable in _declare(part, self.scope, self.line)]
            for group in (parameters, results)
        )
        directives = {key: list(map(int, _names(numbers))) for key, numbers in re.findall(r"\.(\w+)([\d\s,]*)", tail)}
        self.function = Function(name, kind == "entry", inputs, outputs, directives, self.scope)
        self.module.functions[name] = self.function


def parse(text: str) -> Module:
    text = _COMMENT.sub(lambda match: match[0] if match[0][0] == '"' else "\n" * match[0].count("\n"), text)
    parser, position, counted = _Parser(), 0, 0
    while True:
        item = _ITEM.match(text, position)
        kind = item.lastgroup if item else None
        start = item.start(kind) if item and kind else len(text) - len(text[position:].lstrip())
        parser.line += text.count("\n", counted, start)
        counted = start
        try:
            if not item or not kind:
                raise ValueError(f"cannot read '{text[start : start + 60].splitlines()[0]}'")
            if kind == "end" and parser.function:
                raise ValueError(f"the text ends inside {parser.function.name}")
            if kind == "end":
                return parser.module
            parser.read(kind, item)
        except ValueError as error:
            raise SimulationError("syntax", f"{error}\n  at PTX line {parser.line}") from None
        position = item.end()
