"""Runs language models whose weights take 2 to 4.5 bits.

>>> session = nibble.Session("model.gguf")
>>> for text in session.chat("Why is the sky blue?"):
...     print(text, end="", flush=True)
"""

from nibble._native import Answer, Model, Session, Stream, __version__, quantize

__all__ = [
    "Answer",
    "DeviceError",
    "Error",
    "InvalidInput",
    "Model",
    "OutOfMemory",
    "Session",
    "Stream",
    "__version__",
    "quantize",
]


class Error(RuntimeError):
    """Any failure of nibble's. The message names the cause."""


class InvalidInput(Error, ValueError):
    """A file, an option or a prompt is wrong, or asks for what nibble does not support."""


class OutOfMemory(Error, MemoryError):
    """A configuration does not fit its device."""


class DeviceError(Error):
    """The device failed, and nothing more can run on the session."""
