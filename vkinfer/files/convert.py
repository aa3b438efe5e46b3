"""Converts a safetensors checkpoint to GGUF, holding one tensor in memory at a time."""

import math
import os
import struct
import warnings
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType, quantize
from huggingface_hub import metadata_load

from vkinfer.atomic import atomic_write
from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.files.checkpoint.embedders import embedder_family
from vkinfer.files.checkpoint.families import FAMILIES, Family
from vkinfer.files.checkpoint.reader import Checkpoint, Weight
from vkinfer.files.checkpoint.vision import describe_tower, has_tower
from vkinfer.files.download import HubUnreachableError, adopt, fetch, latest_snapshot
from vkinfer.files.hub_cache import Snapshot, cached_checkpoint
from vkinfer.files.importance import column_importance
from vkinfer.files.k_quants import K_QUANTS, quantize_k
from vkinfer.files.mixes import MIXES, choose_types
from vkinfer.files.names import parse_hub_name
from vkinfer.files.projectors import projector_name
from vkinfer.progress import Progress, silent

COMMIT_KEY = "general.source.commit"  # tells `pull` whether a conversion is of the latest upload

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}

_Tensors = list[tuple[str, Weight, GGMLQuantizationType]]


def convert(source: str, output: Path, type: str, progress: Progress = silent, force: bool = False) -> None:
    """Converts a folder or a Hub repository to one of `MIXES`. Only `force` lets it replace a file."""
    try:
        _check_output(output, Path(source), force)
        write_conversion(_open(source, progress), output, type, progress, force)
    except OSError as error:
        raise VkinferError(
            f"Cannot convert {source} to {output}: {error.strerror or error}. "
            "Check the paths, their permissions and the free space."
        ) from error


def write_conversion(checkpoint: Checkpoint, output: Path, type: str, progress: Progress, force: bool) -> None:
    """Writes a checkpoint as a GGUF file, which appears whole or not at all. Raises OSError if it cannot be written."""
    with atomic_write(output) as partial:
        with closing(GGUFWriter(partial, _architecture(checkpoint))) as writer:
            _write_tensors(checkpoint.name, writer, _write_header(checkpoint, writer, type), progress)
        _check_output(output, checkpoint.folder, force)  # files may have come in the minutes that this can take
        if has_tower(checkpoint):
            _write_projector(checkpoint, projector_name(output), progress, force)


def write_header_alone(checkpoint: Checkpoint, output: Path, type: str) -> None:
    """Writes only the header that the checkpoint's GGUF file would have."""
    with closing(GGUFWriter(output, _architecture(checkpoint))) as writer:
        _write_header(checkpoint, writer, type)


def hub_checkpoint(snapshot: Snapshot, progress: Progress) -> Checkpoint:
    def download(file: str) -> Path:
        path = fetch(snapshot, file, progress)
        if snapshot.from_hub and file.endswith(".safetensors"):
            adopt(snapshot)
        return path

    files = [file for file in snapshot.files if "/" not in file]
    commit = snapshot.commit if snapshot.from_hub else ""  # the cache may lack a file, so `pull` should convert again
    return Checkpoint(snapshot.repository, snapshot.folder, files, download, commit)


def _open(source: str, progress: Progress) -> Checkpoint:
    folder = Path(source)
    if source and folder.is_dir():
        return Checkpoint(source, folder, [path.name for path in folder.iterdir()], folder.joinpath)
    name = None if os.path.lexists(source) else parse_hub_name(source)
    if name is None or name.quantization:
        raise VkinferError(f"{source}: no such folder. Give the folder that holds config.json, or a Hub repository.")
    try:
        return hub_checkpoint(latest_snapshot(name.repository), progress)
    except HubUnreachableError:
        if snapshot := cached_checkpoint(name.repository):
            return hub_checkpoint(snapshot, progress)
        raise


def _check_output(output: Path, checkpoint: Path, force: bool) -> None:
    """Files are compared by identity, which sees through links and through a file system that ignores case."""
    if not output.exists():
        return
    if not output.is_file():
        raise VkinferError(f"{output} is not a regular file. Give the name of the GGUF file to write.")
    inputs = (path for path in checkpoint.glob("*") if path.suffix.lower() != ".gguf" and path.exists())
    if any(map(output.samefile, inputs)):
        raise VkinferError(f"{output} is one of the checkpoint's own files. Give the name of a new GGUF file.")
    if not force:
        raise VkinferError(f"{output} exists. Choose another name, or add --force to replace it.")


def _write_projector(checkpoint: Checkpoint, output: Path, progress: Progress, force: bool) -> None:
    """The tower's matrices are f16 in any case. If it can't be converted, the model still serves for text."""
    try:
        _check_output(output, checkpoint.folder, force)
        with atomic_write(output) as partial, closing(GGUFWriter(partial, "clip")) as writer:
            writer.add_type("mmproj")
            tensors: _Tensors = []
            for name, weight in describe_tower(checkpoint, writer).items():
                exact = len(weight.shape) != 2 or "position_embd" in name
                tensors.append((name, weight, type := GGMLQuantizationType["F32" if exact else "F16"]))
                size = math.prod(weight.shape) * GGML_QUANT_SIZES[type][1]
                writer.add_tensor_info(name, weight.shape, np.dtype(np.float32), size, type)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            _write_tensors(f"the projector of {checkpoint.name}", writer, tensors, progress)
    except (VkinferError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error) as error:
        cause = error if isinstance(error, VkinferError) else f"A setting is missing or wrong ({error})."
        warnings.warn(f"The vision tower was not converted. {cause}", VkinferWarning, stacklevel=1)


def _write_header(checkpoint: Checkpoint, writer: GGUFWriter, mix: str) -> _Tensors:
    """Returns the tensors that must follow it."""
    if mix.lower() not in MIXES:
        raise VkinferError(f"Cannot convert to {mix!r}. The types are {', '.join(MIXES)}.")
    writer.add_name(Path(checkpoint.name).absolute().name)
    writer.add_string(COMMIT_KEY, checkpoint.commit)
    writer.add_file_type(LlamaFileType[f"MOSTLY_{mix.upper()}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    _describe_licence(checkpoint, writer)
    # A checkpoint's JSON has no schema. Whatever in it is absent or of the wrong kind fails in this block.
    try:
        _family(checkpoint).vocabulary(checkpoint, writer)
        _describe_sampling(checkpoint, writer)
        weights = _family(checkpoint).describe(checkpoint, writer)
        checkpoint.refuse_unused_weights()
        types = choose_types({name: weight.shape for name, weight in weights.items()}, mix.lower())
        for name, weight in weights.items():
            block_length, block_bytes = GGML_QUANT_SIZES[types[name]]
            size = math.prod(weight.shape) // block_length * block_bytes
            writer.add_tensor_info(name, weight.shape, np.dtype(np.float32), size, types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error) as error:
        raise VkinferError(
            f"A setting in the JSON files of {checkpoint.name} is missing or wrong ({error}). "
            "Check that transformers loads the checkpoint."
        ) from error
    return [(name, weight, types[name]) for name, weight in weights.items()]


def _write_tensors(model: str, writer: GGUFWriter, tensors: _Tensors, progress: Progress) -> None:
    task, done, total = f"Converting {model}", 0, sum(math.prod(weight.shape) for _, weight, _ in tensors)
    (file,) = writer.fout or []  # the writer itself takes only whole tensors
    writer.write_padding(file, file.tell())
    weights = {name: weight for name, weight, _ in tensors}
    for name, weight, type in tensors:
        for piece in weight.pieces or [weight]:
            progress(task, done, total)
            try:
                with np.errstate(over="raise"):
                    if type in K_QUANTS:
                        quantize_k(piece.read(), type, column_importance(name, weights)).tofile(file)
                    else:
                        quantize(piece.read(), type).tofile(file)
            except FloatingPointError:
                raise VkinferError(f"{name} has values too large for {type.name}. Convert to bf16.") from None
            done += math.prod(piece.shape)
        writer.write_padding(file, file.tell())
    progress(task, total, total)


def _describe_licence(checkpoint: Checkpoint, writer: GGUFWriter) -> None:
    """From the YAML at the top of the model's card."""
    with suppress(Exception):  # a card may be absent, out of reach or malformed, and the model is as good without it
        card = metadata_load(checkpoint.require("README.md")) or {}
        for name in ("license", "license_name", "license_link"):
            if value := card.get(name):
                text = ", ".join(value) if isinstance(value, list) else str(value)
                writer.add_string(f"general.{name.replace('_', '.')}", text.encode(errors="replace").decode())


def _describe_sampling(checkpoint: Checkpoint, writer: GGUFWriter) -> None:
    recommended = checkpoint.json("generation_config.json")
    if recommended.get("top_k") is not None:
        writer.add_int32("general.sampling.top_k", recommended["top_k"])
    for name, key in _SAMPLING.items():
        if recommended.get(name) is not None:
            writer.add_float32(f"general.sampling.{key}", recommended[name])


def _architecture(checkpoint: Checkpoint) -> str:
    name = _family(checkpoint).architecture
    return name if isinstance(name, str) else name(checkpoint.config)


def _family(checkpoint: Checkpoint) -> Family:
    """The model's family, unless something makes it compute differently from the others of that family."""
    if adapter := next((file for file in _ADAPTER_FILES if file in checkpoint.files), None):
        raise VkinferError(
            f"{checkpoint.name} has an adapter ({adapter}), which would be left out. "
            "Merge it into the model, as PEFT's merge_and_unload does, and convert the result."
        )
    model_type = str(checkpoint.config.get("model_type"))
    if not (family := embedder_family(checkpoint) or FAMILIES.get(model_type.removesuffix("_text"))):
        raise VkinferError(
            f"{checkpoint.name} is a {model_type!r} model, and only these can be converted: {', '.join(FAMILIES)}, "
            "and the embedders bert, roberta, xlm-roberta, nomic_bert and EmbeddingGemma. "
            "Use a GGUF of it."
        )
    if checkpoint.config.get("quantization_config"):
        raise VkinferError(f"{checkpoint.name} is already quantized. Convert the model's f32, f16 or bf16 checkpoint.")
    if "hadamard_packing.json" in checkpoint.files:
        raise VkinferError(f"{checkpoint.name} has rotated weights (hadamard_packing.json). Use a GGUF of it.")
    if checkpoint.config.get("is_causal") is False:
        raise VkinferError(f"{checkpoint.name} is an embedding model (is_causal is false), which cannot generate text.")
    classes = checkpoint.config.get("auto_map")
    if isinstance(classes, dict) and classes.get("AutoModelForCausalLM", family.makers_code) != family.makers_code:
        raise VkinferError(
            f"{checkpoint.name} brings its own model code, which may compute something else than {model_type} does. "
            "If you know that it doesn't, remove auto_map from config.json."
        )
    return family
