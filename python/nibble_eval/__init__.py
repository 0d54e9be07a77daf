"""HumanEval+ for `nibble eval humaneval`, `grade` and `compare`. It needs only the standard library and bubblewrap."""


class Refusal(Exception):
    """A failure that the user should see as one line, which names the cause."""
