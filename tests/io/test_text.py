import pytest

from chain.errors import FormatError
from chain.io.text import SymbolTable, read_keyed, read_lines


@pytest.fixture
def file(tmp_path):
    def write(data):
        (tmp_path / "text").write_bytes(data)
        return tmp_path / "text"

    return write


def test_how_a_file_was_typed_changes_nothing(file):
    path = file("\ufeffa\tone  two \r\n \r\n b\r\nc 字\u3000x\u2028y".encode())
    assert list(read_lines(path)) == [(1, ["a", "one", "two"]), (3, ["b"]), (4, ["c", "字\u3000x\u2028y"])]
    assert read_keyed(path) == {"a": "one  two", "b": "", "c": "字\u3000x\u2028y"}


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"a 1\nb 2\na 3\n", "text:3: the key a occurs twice"),
        (b"a 1\nb caf\xe9\n", "text:2: is not UTF-8"),
        ("a 1".encode("utf-16-le"), "text:1: is not UTF-8"),
    ],
)
def test_a_bad_line_is_named(file, data, cause):
    with pytest.raises(FormatError, match=cause):
        read_keyed(file(data))


def test_a_symbol_table_keeps_its_numbers(file):
    table = SymbolTable.read(path := file(b"b 7\n<eps> 0\n"))
    assert (table["b"], table.symbol(0), table.add("c"), table.add("b")) == (7, "<eps>", 8, 7)
    table.write(path)
    assert path.read_text() == "<eps> 0\nb 7\nc 8\n"


@pytest.mark.parametrize("line", [b"a 1", b"b 0", b"b", b"b -1", b"b 1 2", b"b 9999999999"])
def test_a_bad_symbol_line_is_named(file, line):
    with pytest.raises(FormatError, match="text:2"):
        SymbolTable.read(file(b"a 0\n" + line))
