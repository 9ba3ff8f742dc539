"""Makes tensor files, with their own libraries or field by field."""

import io
import json
import struct
import zipfile

import numpy as np

INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 99\n" % (b"0" * 64)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def noise(count):
    return np.random.default_rng(count).bytes(count)


def entry(begin, end, dtype="U8", shape=None):
    shape = [end - begin] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def safetensors_of(header, data=b""):
    if not isinstance(header, str | bytes):
        header = json.dumps(header)
    if isinstance(header, str):
        header = header.encode()
    return struct.pack("<Q", len(header)) + header + data


def sparse_safetensors(path, tensors, rows):
    """Writes a file of bfloat16 zeros, 8 KiB a row, that takes no room on disk."""
    size = rows * 8192
    header = {
        f"t{i}": entry(i * size, (i + 1) * size, "BF16", [rows, 4096]) for i in range(tensors)
    }
    with path.open("wb") as file:
        file.truncate(file.write(safetensors_of(header)) + tensors * size)


def npy_of(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def npy_with_header(header, data=b"", version=1):
    length = struct.pack("<H" if version == 1 else "<I", len(header))
    return b"\x93NUMPY" + bytes([version, 0]) + length + header.encode() + data


def npz_of(arrays, save=np.savez):
    stream = io.BytesIO()
    save(stream, **arrays)
    return stream.getvalue()


def zip_of(members, method=zipfile.ZIP_STORED, stream=None):
    stream = stream or io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return stream.getvalue()


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return [(m.filename, m.compress_type, archive.read(m)) for m in archive.infolist()]


def patched(data, at, replacement):
    return data[:at] + replacement + data[at + len(replacement) :]


def flipped(data, at):
    return patched(data, at, bytes([data[at] ^ 1]))
