"""Where the fields of a file in protobuf's text format lie, and editing them in place.

protobuf's own parser drops whatever its schema lacks, be it a newer field or a misspelt one. So a
file that it reads and writes again can mean something else. Here every other byte stays as it is.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_TOKEN = re.compile(
    rb"""\s+ | \#[^\n]*
    | (?P<string> "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' )
    | (?P<name> [A-Za-z_]\w* )
    | (?P<number> -?\.?\d(?:[eE][+-]|[\w.])* | -[A-Za-z]+ )
    | (?P<mark> . | \Z )""",
    re.VERBOSE,
)
_CLOSERS = {b"{": b"}", b"<": b">"}
_MOST_DEPTH = 100  # as in protobuf


@dataclass(eq=False)
class Message:
    """The fields between two braces, or of the whole file. The offsets exclude the braces."""

    start: int
    end: int = 0
    fields: list["Field"] = field(default_factory=list)

    def messages(self, name: str) -> list["Message"]:
        """Return the messages that are the values of the field `name`, in order."""
        return [value for each in self.fields if each.name == name for value in each.messages]


@dataclass(eq=False)
class Field:
    """One name with its value or list of values. `messages` is empty if those are scalars."""

    name: str
    start: int
    end: int = 0
    messages: list[Message] = field(default_factory=list)


def position(data: bytes, offset: int) -> str:
    """Return an offset as `line:column`, the way protobuf's errors give it."""
    lines = data[:offset].split(b"\n")
    return f"{len(lines)}:{len(lines[-1]) + 1}"


class _Parser:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._tokens: Iterator[re.Match[bytes]] = (m for m in _TOKEN.finditer(data) if m.lastgroup)
        self._token, self._end = next(self._tokens), 0

    def _advance(self) -> bytes:
        taken, self._end = self._token[0], self._token.end()
        self._token = next(self._tokens, self._token)
        return taken

    def _skip(self, *marks: bytes) -> bool:
        return self._token[0] in marks and bool(self._advance())

    def _error(self, expected: str) -> ValueError:
        found = repr(self._token[0]).removeprefix("b") if self._token[0] else "the end of the file"
        where = position(self._data, self._token.start())
        return ValueError(f"{where} : expected {expected}, and found {found}")

    def message(self, closer: bytes = b"", depth: int = 0) -> Message:
        if depth > _MOST_DEPTH:
            raise self._error("less nesting")
        message = Message(self._end)
        while self._token[0] != closer:
            if self._token.lastgroup != "name":
                raise self._error("a field's name" + f" or {closer.decode()!r}" * bool(closer))
            message.fields.append(self._field(depth))
        message.end = self._token.start()
        self._advance()
        return message

    def _field(self, depth: int) -> Field:
        found = Field(self._token[0].decode(), self._token.start())
        self._advance()
        self._skip(b":")
        if not self._skip(b"["):
            self._value(found, depth)
        elif not self._skip(b"]"):
            self._value(found, depth)
            while not self._skip(b"]"):
                if not self._skip(b","):
                    raise self._error("',' or ']'")
                self._value(found, depth)
        self._skip(b",", b";")
        found.end = self._end
        return found

    def _value(self, owner: Field, depth: int) -> None:
        if self._token[0] in _CLOSERS:
            owner.messages.append(self.message(_CLOSERS[self._advance()], depth + 1))
        elif self._token.lastgroup == "string":
            while self._token.lastgroup == "string":  # neighbouring strings are one value
                self._advance()
        elif self._token.lastgroup in ("name", "number"):
            self._advance()
        else:
            raise self._error(f"a value for {owner.name!r}")


def parse(data: bytes) -> Message:
    """Return the layout of a file. Raises ValueError, with the position, if its syntax is wrong."""
    return _Parser(data).message()


class Editor:
    """Collects changes to a file. Every line keeps its number, for the sake of error messages."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._changes: list[tuple[int, int, bytes]] = []

    def remove(self, start: int, end: int) -> None:
        """Put spaces in place of the bytes from `start` to `end`."""
        self._changes.append((start, end, re.sub(rb"[^\n]", b" ", self._data[start:end])))

    def add(self, message: Message, text: str) -> None:
        """Add fields, given as one line of text, at the end of `message`."""
        is_the_file = message.end == len(self._data)  # whose last line may be a comment
        line = f"\n{text}\n" if is_the_file else f" {text} "
        self._changes.append((message.end, message.end, line.encode()))

    def replace(self, message: Message, text: str, *names: str) -> None:
        """Replace those fields of `message` that have these names by the fields in `text`."""
        for each in message.fields:
            if each.name in names:
                self.remove(each.start, each.end)
        self.add(message, text)

    def keep_only(self, message: Message, name: str, kept: Message) -> None:
        """Remove every value of the repeated field `name` but `kept`."""
        for each in message.fields:
            if kept in each.messages:
                self.remove(each.messages[0].start - 1, kept.start - 1)
                self.remove(kept.end + 1, each.messages[-1].end + 1)
            elif each.name == name:
                self.remove(each.start, each.end)

    def result(self) -> bytes:
        """Return the file with all the changes."""
        parts, done = [], 0
        for start, end, text in sorted(self._changes, key=lambda change: change[:2]):
            parts += [self._data[done:start], text]
            done = end
        return b"".join([*parts, self._data[done:]])
