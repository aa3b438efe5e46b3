#!/usr/bin/env python3
"""Check that no kernel spills registers on GPUs that this machine doesn't have. It needs Debian on x86-64, and `cc`.

Mesa's real drivers and compilers run on stand-ins for the kernel's drivers, so nothing is computed or timed. The first
call unpacks Debian's newest Mesa, with all that it depends on, into a folder of its own.

    spills.py a770 rdna3 --model llama3-8b:q4_k_m --model qwen3-30b-a3b:q8_0
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import synth
from platformdirs import user_cache_path
from shapes import SHAPES

SUITE = "trixie"
LIBRARIES = "usr/lib/x86_64-linux-gnu"
LAYERS = 6  # enough for every kind of layer that a shape has


@dataclass(frozen=True)
class Gpu:
    driver: str
    shim: str = ""
    """The name of Mesa's stand-in. Without one, `settings` are the macros of `absent_intel.c`."""
    settings: dict[str, str] = field(default_factory=dict)
    attention_spills: int = 0
    """Those of llama.cpp's attention over a prompt with the same compiler, which ours may match."""


def radeon(chip: str) -> Gpu:
    return Gpu("radeon", "amdgpu", {"AMDGPU_GPU_ID": chip})


GPUS = {
    "a770": Gpu("intel", settings={"PCI_ID": "0x56a0", "UNITS": "16"}, attention_spills=16),
    "b580": Gpu("intel", settings={"PCI_ID": "0xe20b", "UNITS": "8"}, attention_spills=33),
    "iris-xe": Gpu("intel", settings={"PCI_ID": "0x9a49", "UNITS": "16"}, attention_spills=16),
    "vega": radeon("vega10"),
    "rdna2": radeon("navi21"),
    "rdna3": radeon("navi31"),
    "rdna4": radeon("gfx1201"),
    "m1": Gpu("asahi", "asahi"),
}


def unpack_mesa(root: Path) -> None:
    """With a state of its own, apt takes nothing to be installed, and leaves the system alone."""
    targets = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = subprocess.check_output(targets, text=True).split()
    mirror = next(uri for uri in mirrors if uri.rstrip("/").endswith("/debian"))
    with tempfile.TemporaryDirectory() as name:
        state, key = Path(name), "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
        for folder in ("lists/partial", "archives/partial"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        (state / "sources").write_text("".join(f"deb {key} {mirror} {SUITE}{end} main\n" for end in ("", "-backports")))
        options = {
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "Dir::Etc::SourceList": state / "sources",
            "Dir::Etc::SourceParts": os.devnull,
            "Debug::NoLocking": 1,
            "APT::Sandbox::User": "root",
        }
        apt = ["apt-get", "-qq", *(f"--option={option}={value}" for option, value in options.items())]
        wanted = ["mesa-vulkan-drivers", "mesa-drm-shim", "libdrm-dev", "-t", f"{SUITE}-backports"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *wanted], check=True)
        root.mkdir(parents=True, exist_ok=True)
        for package in state.glob("archives/*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)


def stand_in(gpu: Gpu, root: Path, scratch: Path) -> Path:
    if gpu.shim:
        return root / LIBRARIES / f"lib{gpu.shim}_noop_drm_shim.so"
    library, source = scratch / "intel.so", Path(__file__).with_name("absent_intel.c")
    headers = ["-I", f"{root}/usr/include/libdrm", "-idirafter", f"{root}/usr/include"]
    macros = [f"-D{name}={value}" for name, value in gpu.settings.items()]
    subprocess.run(["cc", "-shared", "-fPIC", *headers, *macros, source, "-o", library], check=True)
    return library


def is_prompt_attention(kernel: dict[str, str]) -> bool:
    return kernel["stage"] == "attention" and kernel["step"].startswith("prompt")


def spilling(gpu: Gpu, model: Path, root: Path, scratch: Path) -> tuple[int, list[str]]:
    """How many kernels there are, and a line for each that spills. This Mesa needs its own C library to run Python."""
    libraries, manifest = root / LIBRARIES, root / f"usr/share/vulkan/icd.d/{gpu.driver}_icd.json"
    python = [f"{libraries}/ld-linux-x86-64.so.2", "--library-path", str(libraries)]
    python += ["--preload", str(stand_in(gpu, root, scratch)), sys.executable]
    environment = os.environ | gpu.settings | {"VK_DRIVER_FILES": str(manifest), "VKINFER_CACHE": str(root / "cache")}
    output = subprocess.check_output([*python, "-m", "vkinfer", "kernels", model, "-o", "json"], env=environment)
    kernels = json.loads(output)
    return len(kernels), [
        f"  {kernel['step']}, {kernel['stage']}: {kernel['kernel']} spills {kernel['spills']}"
        for kernel in kernels
        if kernel["spills"] is None or kernel["spills"] > gpu.attention_spills * is_prompt_attention(kernel)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gpus", nargs="+", choices=GPUS)
    parser.add_argument("--model", action="append", metavar="SHAPE:RECIPE", help="as synth.py names them")
    parser.add_argument("--mesa", type=Path, default=user_cache_path("vkinfer-ci") / "absent-gpus")
    args = parser.parse_args()
    if not (unpacked := args.mesa / "unpacked").exists():
        unpack_mesa(args.mesa)
        unpacked.touch()

    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.model or ["llama3-8b:q4_k_m"]:
            (shape, recipe), model = name.split(":"), Path(scratch, "model.gguf")
            synth.write(model, replace(SHAPES[shape], layers=LAYERS), recipe, hollow=True)
            for gpu in args.gpus:
                count, lines = spilling(GPUS[gpu], model, args.mesa, Path(scratch))
                print(f"{gpu}, {name}: {len(lines)} of {count} kernels spill", *lines, sep="\n", flush=True)
                failed |= bool(lines)
    sys.exit(failed)


if __name__ == "__main__":
    main()
