"""protobuf's wire format by hand, so that a test's files do not depend on the schema under test."""


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def shape(*dims):
    return field(7, field(1, b"".join(map(varint, dims))))


def layer(*blobs, name=b"fc", extra=b""):
    return field(100, field(1, name) + extra + b"".join(field(7, blob) for blob in blobs))
