import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from torchdag.formats import extensions, schema
from torchdag.layers.registry import layer_types


def test_the_compiled_schema_matches_its_sources(tmp_path):
    pytest.importorskip("grpc_tools")
    folder, fresh = Path(schema.__file__).parent, tmp_path / "schema.desc"
    protos = sorted(path.name for path in folder.glob("*.proto"))
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}", f"-o{fresh}", *protos], check=True)
    for file in descriptor_pb2.FileDescriptorSet.FromString(fresh.read_bytes()).file:
        assert schema.compiled(file.name) == file, "Compile schema.desc again; docs/files.md has the command."


def test_the_default_pool_is_left_alone():
    extensions.messages()
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("torchdag.NetParameter")


def test_caffes_layers_have_only_options_that_caffe_knows():
    beyond_caffe = {"Add", "InitialState", "LayerNorm", "MatMul", "Multiply", "Unroll"}
    beyond_caffe.add("Parameter")  # its filler
    blocks = schema.messages("caffe.proto")["LayerParameter"].DESCRIPTOR.fields_by_name
    for cls in layer_types().values():
        if cls.__module__.startswith("torchdag.") and cls.type not in beyond_caffe:
            own = [blocks[name].message_type for name in cls.option_blocks if name in blocks]
            known = {field.name for block in own for field in block.fields}
            assert {field.name for field in dataclasses.fields(cls) if field.init} <= known, cls
