"""Looks at what was written, with none of our code."""

import hashlib
import json

from safetensors.torch import load_file

from weight_loader.cli import main


def header_and_data(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def metadata_of(path):
    return header_and_data(path)[0]["__metadata__"]


def read_folder(folder):
    """Every tensor of a folder, whose shards must each state their true hash."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        header, data = header_and_data(path)
        stated = header["__metadata__"]["modelspec.hash_sha256"]
        assert stated == "0x" + hashlib.sha256(data).hexdigest()
        tensors |= load_file(path)
    return tensors


def snapshot(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def command(capsys, *arguments):
    """The exit status, stdout and stderr."""
    status = 0
    try:
        main(list(map(str, arguments)))
    except SystemExit as ending:
        status = ending.code
    return status, *capsys.readouterr()
