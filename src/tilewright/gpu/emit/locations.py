"""Line information, so that profilers, sanitizers and the simulator can name the user's source."""

from __future__ import annotations

from tilewright.errors import Span
from tilewright.llvm.emitter import quoted

NO_UNROLLING = "!0"


class Locations:
    """Collects a module's metadata. With `enabled` false there is only the loop hint."""

    def __init__(self, name: str, span: Span | None, enabled: bool = True) -> None:
        self.enabled = enabled and span is not None
        self._nodes = ['distinct !{!0, !{!"llvm.loop.unroll.disable"}}']
        self._known: dict[object, str] = {}
        self.function = ""  # goes after the function's attributes
        if span is not None and self.enabled:
            file = self._file(span.file)
            self._unit = self._add(
                f"distinct !DICompileUnit(language: DW_LANG_C, file: {file}, emissionKind: DebugDirectivesOnly)"
            )
            self._scope = self._add(
                f"distinct !DISubprogram(name: {quoted(name)}, scope: {file}, file: {file}, line: {span.line}, "
                f"type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition, unit: {self._unit})"
            )
            self.function = f" !dbg {self._scope}"

    def _add(self, node: str) -> str:
        self._nodes.append(node)
        return f"!{len(self._nodes) - 1}"

    def _file(self, path: str) -> str:
        return self._add(f'!DIFile(filename: {quoted(path)}, directory: "")')

    def of(self, span: Span | None) -> str:
        if span is None or not self.enabled:
            return ""
        key = span.file, span.line
        if key not in self._known:
            if span.file not in self._known:
                block = f"!DILexicalBlockFile(scope: {self._scope}, file: {self._file(span.file)}, discriminator: 0)"
                self._known[span.file] = self._add(block)
            self._known[key] = ", !dbg " + self._add(f"!DILocation(line: {span.line}, scope: {self._known[span.file]})")
        return self._known[key]

    def text(self) -> str:
        lines = [f"!{at} = {node}" for at, node in enumerate(self._nodes)]
        if self.enabled:
            lines += [f"!llvm.dbg.cu = !{{{self._unit}}}", f"!llvm.module.flags = !{{!{len(lines)}}}"]
            lines.append(f'!{len(self._nodes)} = !{{i32 2, !"Debug Info Version", i32 3}}')
        return "\n".join(lines)
