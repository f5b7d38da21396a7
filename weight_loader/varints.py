"""The numbers of protobuf and LevelDB: seven bits a byte, the lowest first."""


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """A number, and where it ends. Raises IndexError if the data ends first."""
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("a number is too long")


def as_varints(*numbers: int) -> bytes:
    data = bytearray()
    for number in numbers:
        while number > 0x7F:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)
