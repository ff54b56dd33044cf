"""The names that protoc would generate, for the classes of our own schema."""

from typing import TYPE_CHECKING, Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from torchdag.formats import schema

_messages = schema.messages("caffe.proto")
for _message in _messages.values():
    _message.__module__ = __name__  # where pickle looks
globals().update(_messages)

DESCRIPTOR = _messages["NetParameter"].DESCRIPTOR.file
Phase = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name["Phase"])
TRAIN, TEST = Phase.Value("TRAIN"), Phase.Value("TEST")

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
