"""Message classes from the compiled schema.

Generated `_pb2` modules refuse older protobuf runtimes and claim names in the default pool, where a user's own
Caffe may live. So each class comes from a descriptor set, in a pool of our own.
"""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# These classes are made at run time, and differ between protobuf's versions and backends.
Message: TypeAlias = Any
Field: TypeAlias = Any


def compiled(proto: str) -> descriptor_pb2.FileDescriptorProto:
    """A fresh description of one of this folder's .proto files, which the caller may extend."""
    data = resources.files("torchdag.formats").joinpath("schema.desc").read_bytes()
    return next(file for file in descriptor_pb2.FileDescriptorSet.FromString(data).file if file.name == proto)


def build(file: descriptor_pb2.FileDescriptorProto) -> dict[str, type[Message]]:
    """The class of each top-level message, by name."""
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    factory: Any = message_factory
    # GetMessageClass came in protobuf 4.22, and GetPrototype left in 6.
    make = getattr(factory, "GetMessageClass", None) or factory.MessageFactory(pool).GetPrototype
    return {kind.name: make(pool.FindMessageTypeByName(f"{file.package}.{kind.name}")) for kind in file.message_type}


@functools.cache
def messages(proto: str) -> dict[str, type[Message]]:
    return build(compiled(proto))


def binary_message(name: str) -> type[Message]:
    return messages("weights.proto")[name]


def is_repeated(field: Field) -> bool:
    # protobuf 7 has only `is_repeated`, and those before 6 have only `label`.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def is_required(field: Field) -> bool:
    return bool(field.is_required if hasattr(field, "is_required") else field.label == field.LABEL_REQUIRED)
