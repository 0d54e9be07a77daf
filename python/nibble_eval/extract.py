"""Finds the solution in a reply. Nothing here parses or runs it."""

import re
import textwrap

FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})([^`]*)")
STATEMENT = re.compile(r"^(?:def |class |import |from \S+ import |@\w)", re.MULTILINE)


def fenced_blocks(text: str) -> list[str]:
    """A fence that is never closed runs to the end."""
    blocks: list[list[str]] = []
    opening = None
    for line in re.split(r"\r\n?|\n", text):
        if opening is None:
            if fence := FENCE.fullmatch(line):
                opening = fence[1]
                blocks.append([])
        elif line.rstrip().endswith(opening) and opening not in (code := line.rstrip().rstrip(opening[0])):
            blocks[-1].append(code)
            opening = None
        else:
            blocks[-1].append(line)
    return ["\n".join(lines) for lines in blocks]


def extract_code(reply: str, prompt: str, entry_point: str) -> list[str]:
    """The blocks, if one defines the function; failing that, unfenced code; failing that, a body for the prompt."""
    answer = reply.rpartition("</think>")[2].partition("<think>")[0]
    blocks = [textwrap.dedent(block) for block in fenced_blocks(answer)]
    definition = re.compile(rf"^def {re.escape(entry_point)}\b", re.MULTILINE)
    if any(map(definition.search, blocks)):
        return blocks
    if definition.search(answer) and (start := STATEMENT.search(answer)):
        return [answer[start.start() :]]
    return [prompt + textwrap.indent(blocks[0] if blocks else textwrap.dedent(answer), "    ")]
