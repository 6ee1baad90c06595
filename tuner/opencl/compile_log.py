"""Finds a compiler's first error, and the user's line that it points to."""

import re

from tuner.space.source import locate

# Compilers name the source `<kernel>`, `input.cl`, `1` or by a temporary file's path, which may
# hold spaces. Inside a macro, PoCL adds where that was defined.
_POSITION = re.compile(
    r"(?P<label>(?:fatal )?error: )?.*?:(?P<line>\d+):\d+(?: <Spelling=.*?:\d+:\d+>)?: *"
    r'|"[^"]*", line (?P<edg_line>\d+): *'
)
_WRAPPING = re.compile(r"clBuildProgram failed|Build on <|Device .* failed to build|\(options:")
_DEFINE = re.compile(r"#define (\w+) ")
_MOST_CHARACTERS = 1000


def first_message(log: str, source: str) -> str:
    lines = [line.strip() for line in log.splitlines()]
    errors = (line for line in lines if re.search(r"\berror\b", line, re.I))
    first = next(errors, "")
    position = _POSITION.match(first)
    found = position and locate(source, _use(source, int(position["line"] or position["edg_line"])))
    if position and found:
        message = (position["label"] or "") + first[position.end() :]
        return f"{found[0]}: {message}\n    {found[1].strip()}"
    # A linker's error takes several lines.
    own = [line for line in lines if line and not _WRAPPING.match(line)]
    return " ".join(own or filter(None, lines))[:_MOST_CHARACTERS]


def _use(source: str, line: int) -> int:
    """For a parameter's own `#define`, which no user wrote, the first line that names it."""
    lines = source.split("\n")
    header = next((number for number, text in enumerate(lines) if not _DEFINE.match(text)), 0)
    if line > header or not (macro := _DEFINE.match(lines[line - 1])):
        return line
    uses = (
        n for n, text in enumerate(lines, 1) if n > header and re.search(rf"\b{macro[1]}\b", text)
    )
    return next(uses, line)
