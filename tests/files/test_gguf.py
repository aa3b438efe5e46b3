import math
import os
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.files.samples import write_gguf
from tests.shared import shared_file
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import read_gguf, require_language_model


@pytest.fixture
def sample(tmp_path):
    return write_gguf(tmp_path / "model.gguf")


def assert_agrees_with_the_gguf_library(path):
    ours, theirs = read_gguf(path), gguf.GGUFReader(path)
    values = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in ours.metadata.items()}
    assert values == {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for expected in theirs.tensors:
        tensor = ours.tensors[expected.name]
        assert (tensor.shape, tensor.type) == (tuple(expected.shape[::-1]), expected.tensor_type)
        assert tensor.data.tobytes() == expected.data.tobytes()
    assert ours.size == path.stat().st_size


def patched(path, after, skip, replacement):
    """A copy with bytes overwritten, `skip` bytes past the end of the first occurrence of `after`."""
    content = bytearray(path.read_bytes())
    start = content.index(after) + len(after) + skip
    content[start : start + len(replacement)] = replacement
    copy = path.with_name("patched.gguf")
    copy.write_bytes(content)
    return copy


def u32(value):
    return struct.pack("<I", value)


def u64(value):
    return struct.pack("<Q", value)


@pytest.mark.parametrize("name", ["llama", "gemma4", "gpt-oss"])
def test_reads_what_llama_cpp_converted(name):
    assert_agrees_with_the_gguf_library(shared_file(f"architectures/{name}.gguf"))


@given(st.lists(st.binary(max_size=6) | st.text(max_size=300).map(str.encode), max_size=6))
@settings(deadline=None)
def test_each_string_of_a_list_decodes_on_its_own_whatever_its_bytes(tmp_path_factory, strings):
    strings_key = u64(1) + b"k" + u32(gguf.GGUFValueType.ARRAY) + u32(gguf.GGUFValueType.STRING) + u64(len(strings))
    path = tmp_path_factory.mktemp("strings") / "model.gguf"
    path.write_bytes(b"GGUF" + u32(3) + u64(0) + u64(1) + strings_key + b"".join(u64(len(s)) + s for s in strings))
    assert read_gguf(path).metadata.strings("k") == [string.decode(errors="replace") for string in strings]


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_reads_every_value_type_at_any_alignment_under_any_name(tmp_path, alignment):
    def customize(writer):
        writer.add_custom_alignment(alignment)
        for type in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
            value = "naïve" if type.name == "STRING" else -3 if type.name.startswith(("INT", "FLOAT")) else 1
            writer.add_key_value(type.name, value, type)
            writer.add_key_value(f"{type.name}s", [value, value], gguf.GGUFValueType.ARRAY, type)

    assert_agrees_with_the_gguf_library(write_gguf(tmp_path / "模型 [no extension]", customize))


def test_reads_version_2(sample):
    assert_agrees_with_the_gguf_library(patched(sample, b"GGUF", 0, u32(2)))


def test_tensors_are_read_only_views_that_outlive_a_load(sample):
    file = read_gguf(sample)
    data = file.tensors["norm"].data
    with file.reader() as read:
        read(copy := np.empty_like(data), data)
    del file
    assert not data.flags.writeable and not data.flags.owndata
    assert data.view(np.float32).tolist() == copy.view(np.float32).tolist() == [0, 1, 2, 3, 4]


def test_a_vocabulary_alone_reads_but_is_no_language_model():
    file = read_gguf(shared_file("tokenizers/ggml-vocab-gpt-2.gguf"))
    tokens = file.metadata.strings("tokenizer.ggml.tokens")
    assert (len(tokens), tokens[-1]) == (50257, "<|endoftext|>")
    with pytest.raises(VkinferError, match="only a vocabulary"):
        require_language_model(file)


def test_a_file_cut_at_any_byte_is_truncated(sample):
    content = sample.read_bytes()
    for size in range(len(content)):
        cut = sample.with_name(f"{size}.gguf")
        cut.write_bytes(content[:size])
        with pytest.raises(VkinferError, match=f"is truncated: it has {size:,} bytes") as caught:
            read_gguf(cut)
    assert f"needs {len(content):,}." in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html><html>", "web page.*download link"),
        (b"\xef\xbb\xbf<html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS pointer.*git lfs pull"),
        (b"tjgg" + u32(3), "GGJT format"),
        (b"lmgg" + u32(32000), "GGML format"),
        (b"GGUF" + u32(1) + bytes(8), "version 1"),
        (b"GGUF" + u32(4) + bytes(16), "version 4"),
        (u64(20) + b'{"a":{}}', "safetensors.*vkinfer convert"),
        (bytes(1000), "not a GGUF file"),
    ],
)
def test_other_kinds_of_file_are_named(tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(VkinferError, match=message):
        read_gguf(tmp_path / "model.gguf")


def test_big_endian_is_named(tmp_path):
    with pytest.raises(VkinferError, match="big-endian"):
        read_gguf(write_gguf(tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG))


@pytest.mark.parametrize(
    ("name", "message"),
    [(".", "is a folder"), ("absent.gguf", "no such file"), ("x" * 5000, "Cannot read|no such file")],
    ids=["folder", "absent", "long"],
)
def test_paths_that_are_not_files(tmp_path, name, message):
    with pytest.raises(VkinferError, match=message):
        read_gguf(tmp_path / name)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(VkinferError, match="not a regular file"):
        read_gguf(tmp_path / "pipe")


def test_an_unreadable_file(sample):
    sample.chmod(0)
    if os.access(sample, os.R_OK):
        pytest.skip("this user can read anything")
    with pytest.raises(VkinferError, match="Permission denied"):
        read_gguf(sample)


@pytest.mark.parametrize(
    ("after", "skip", "replacement", "message"),
    [
        (b"GGUF", 4, u64(2**40), "tensors, and the limit is"),
        (b"GGUF", 12, u64(2**64 - 1), "metadata keys, and the limit is"),
        (b"GGUF", 20, u64(2**62), "header would be longer"),
        (b"ggml.tokens", 8, u64(2**32), "elements in an array, and the limit is"),
        (b"ggml.tokens", 16, u64(2**64 - 1), "header would be longer"),
        (b"ggml.tokens", -6, b"scores", "appears twice"),
        (b"block_count", 0, u32(77), "unknown type 77"),
        (b"half", 0, u32(5), "5 dimensions"),
        (b"half", 4, u64(0), "cannot have the shape"),
        (b"half", 4, u64(2**63), "truncated"),
        (b"half", 28, u32(4), r"unknown type \(number 4\)"),
        (b"half", 32, u64(0), "overlaps"),
        (b"half", -4, b"norm", "repeats"),
        (b"quantized", 4, u64(48), "Q8_0 tensor 'quantized' cannot have the shape"),
    ],
)
def test_absurd_headers(sample, after, skip, replacement, message):
    with pytest.raises(VkinferError, match=message):
        read_gguf(patched(sample, after, skip, replacement))


def test_alignment_of_zero(tmp_path):
    with pytest.raises(VkinferError, match="alignment is 0"):
        read_gguf(write_gguf(tmp_path / "model.gguf", lambda writer: writer.add_uint32("general.alignment", 0)))


def test_any_mutation_of_a_header_loads_or_is_refused(tmp_path):
    original = write_gguf(tmp_path / "model.gguf", lambda writer: writer.add_custom_alignment(32))
    content, header_size = original.read_bytes(), gguf.GGUFReader(original).data_offset
    extremes = st.sampled_from([0, 1, 8, 9, 2**22, 2**27, 2**31, 2**32 - 1, 2**63, 2**64 - 1]).map(u64)
    edits = st.tuples(st.integers(0, header_size), st.binary(min_size=1, max_size=2) | extremes)
    paths = (tmp_path / f"{number}.gguf" for number in range(10**9))  # Windows cannot rewrite a mapped file

    @settings(max_examples=600, derandomize=True, deadline=None, database=None)
    @given(st.lists(edits, min_size=1, max_size=3))
    def check(edits):
        mutated, path = bytearray(content), next(paths)
        for start, replacement in edits:
            mutated[start : start + len(replacement)] = replacement
        path.write_bytes(mutated)
        tracemalloc.start()
        try:
            file = read_gguf(path)
            dict(file.metadata.items())
            require_language_model(file)
        except VkinferError:
            return
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 1 << 20
        for tensor in file.tensors.values():
            block_length, block_bytes = gguf.GGML_QUANT_SIZES[tensor.type]
            assert tensor.data.size * block_length == math.prod(tensor.shape) * block_bytes > 0

    check()


@pytest.fixture
def shards(tmp_path):
    write_gguf(tmp_path / "split.gguf", split_max_tensors=1)
    return sorted(tmp_path.glob("split-*"))


def test_any_shard_loads_the_whole_model(sample, shards):
    expected = {name: tensor.data.tobytes() for name, tensor in read_gguf(sample).tensors.items()}
    assert len(shards) == 3
    for shard in shards:
        file = read_gguf(shard)
        assert {name: tensor.data.tobytes() for name, tensor in file.tensors.items()} == expected
        assert (file.path, file.size) == (shards[0], sum(path.stat().st_size for path in shards))
        assert file.metadata.integer("llama.block_count") == 2


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(VkinferError, match=r"split-00002-of-00003\.gguf is missing"):
        read_gguf(shards[2])


def test_a_renamed_shard(shards):
    with pytest.raises(VkinferError, match="one of 3 shards"):
        read_gguf(shards[0].rename(shards[0].with_name("model.gguf")))


def test_shards_that_do_not_belong_together(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(VkinferError, match="don't belong together"):
        read_gguf(shards[0])


@pytest.mark.parametrize(
    ("architecture", "customize", "message"),
    [
        ("clip", lambda writer: None, "projector"),
        ("llama", lambda writer: writer.add_type("adapter"), "LoRA adapter"),
        ("nomic-bert", lambda writer: None, "embedding model"),
        ("qwen3", lambda writer: writer.add_pooling_type(gguf.PoolingType.LAST), "embedding model"),
        ("llama", lambda writer: writer.add_causal_attention(False), "embedding model"),
    ],
)
def test_files_that_cannot_generate_text_are_named(sample, architecture, customize, message):
    require_language_model(read_gguf(sample))
    with pytest.raises(VkinferError, match=message):
        require_language_model(read_gguf(write_gguf(sample.with_name("other.gguf"), customize, architecture)))


@pytest.mark.parametrize("shard", [0, 2])
@pytest.mark.parametrize("change", ["overwritten", "overwritten under its old date", "truncated"])
def test_a_load_ends_in_an_error_if_a_shard_changed_meanwhile(tmp_path, shard, change):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=1)
    path = sorted(tmp_path.iterdir())[shard]
    file, before = read_gguf(path), path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # a file system's clock moves in steps
        path.write_bytes(bytes(0 if change == "truncated" else before.st_size))
    if change == "overwritten under its old date":
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(VkinferError, match=f"{path.name} changed while it was loading"), file.reader():
        pass


def test_a_file_in_use_may_be_replaced_but_not_written_to(tmp_path):
    path = write_gguf(tmp_path / "model.gguf")
    replaced = read_gguf(path)
    replaced.expect_random_reads(replaced.tensors["half"].data)
    write_gguf(tmp_path / "new.gguf").replace(path)
    replaced.require_intact()

    written = read_gguf(path)
    with path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(VkinferError, match="changed while it was in use"):
        written.require_intact()
