"""Finds the external data files of an ONNX model by scanning its protobuf encoding.

The planner needs them for every checkpoint on every run. The onnx package would read all the
weights, and may not be installed in the planner's environment, so this module skips them instead.
"""

import mmap
import re
from collections.abc import Iterator
from pathlib import Path

# Field numbers in onnx.proto.
_GRAPH_FIELD = 7
_INITIALIZER_FIELD = 5
# Protobuf wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_MAX_VARINT_SIZE_BYTES = 10
_MAX_SCANNED_TENSOR_SIZE_BYTES = 2**14  # a larger tensor stores its data inline
# An entry of TensorProto.external_data with the key "location", up to the length of its value.
_LOCATION_PATTERN = re.compile(rb"\x6a[\x80-\xff]?[\x00-\x7f]\x0a\x08location\x12")


def iter_external_data_locations(path: Path) -> Iterator[str]:
    """Yield the path of the data file of each tensor that the ONNX file `path` stores externally.

    Each result is relative to the directory of `path`. A data file that holds several tensors is
    yielded once for each tensor.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        for start, end in _list_scanned_ranges(data):
            match_ends = [match.end() for match in _LOCATION_PATTERN.finditer(data, start, end)]
            for match_end in match_ends:
                length, offset = _read_varint(data, match_end)
                yield data[offset : offset + length].decode()


def _list_scanned_ranges(data: mmap.mmap) -> list[tuple[int, int]]:
    """Return the byte ranges of the ONNX file `data` to search for references to external files.

    Each range is (start, end), with `end` exclusive. The ranges cover the whole file except the
    weight tensors that are larger than `_MAX_SCANNED_TENSOR_SIZE_BYTES`. Such a tensor contains its
    data, so it has no external file.
    """
    ranges = []
    range_start = 0
    for graph_start, graph_end in _iter_field_ranges(data, 0, len(data), _GRAPH_FIELD):
        for start, end in _iter_field_ranges(data, graph_start, graph_end, _INITIALIZER_FIELD):
            if end - start > _MAX_SCANNED_TENSOR_SIZE_BYTES:
                ranges.append((range_start, start))
                range_start = end
    ranges.append((range_start, len(data)))
    return ranges


def _iter_field_ranges(
    data: mmap.mmap, start: int, end: int, field_number: int
) -> Iterator[tuple[int, int]]:
    """Yield the byte range of each value of one field in the protobuf message `data[start:end]`.

    `field_number` identifies the field. Each range is a (start, end) pair of offsets into `data`,
    and excludes the tag and the length prefix. Varint fields are skipped. Raises ValueError if a
    field extends past `end`, or is neither a varint nor length-delimited.
    """
    offset = start
    while offset < end:
        tag, offset = _read_varint(data, offset)
        length, offset = _read_varint(data, offset)  # for a varint field, this is its value
        wire_type = tag & 0b111
        if wire_type == _VARINT:
            continue
        if wire_type != _LENGTH_DELIMITED or offset + length > end:
            raise ValueError(f"the protobuf field at byte {offset} is truncated or malformed")
        if tag >> 3 == field_number:
            yield offset, offset + length
        offset += length


def _read_varint(data: mmap.mmap, offset: int) -> tuple[int, int]:
    """Decode the protobuf variable-length integer that starts at the byte `offset` of `data`.

    Returns the integer's value, and the offset of the first byte after the integer.
    """
    value = 0
    for index in range(_MAX_VARINT_SIZE_BYTES):
        byte = data[offset + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            break
    return value, offset + index + 1
