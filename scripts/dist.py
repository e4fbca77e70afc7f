"""Builds what a release ships into dist/: an sdist, a pure wheel, and a wheel with the kernels.

`make dist` runs it. Both wheels are built from the sdist, which shows that the sdist is complete.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
DIST = ROOT / "dist"
BUILD = [sys.executable, "-m", "build"]
GLIBC = "2.28"  # The oldest that torch's own wheels take.
TOOLCHAIN = ROOT / "build" / f"glibc-{GLIBC}"
TOOLCHAIN_PACKAGES = ["gxx_impl_linux-64=14", f"sysroot_linux-64={GLIBC}"]


def run(*command: object, **variables: str) -> None:
    # An environment that is not activated still has its own tools.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    env = {**os.environ, "PATH": path, **variables}
    subprocess.run(list(map(str, command)), env=env, check=True)


def old_glibc_toolchain() -> dict[str, str] | None:
    """Return the variables that build against GLIBC, or None if this machine has no way to."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return None
    compiler = TOOLCHAIN / "bin" / "x86_64-conda-linux-gnu-g++"
    if not compiler.exists():
        conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
        if conda is None:
            return None
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        run(conda, "create", *options, "--prefix", TOOLCHAIN, *TOOLCHAIN_PACKAGES)
    # This compiler's C++ library is newer than the one on such a system.
    return {"CXX": str(compiler), "CUDAHOSTCXX": str(compiler), "LDFLAGS": "-static-libstdc++"}


def remove_search_path(wheel: Path) -> None:
    """Stop the extension from looking for libraries in the folder of the compiler that built it."""
    with tempfile.TemporaryDirectory() as folder:
        run("wheel", "unpack", "--dest", folder, wheel)
        (contents,) = Path(folder).iterdir()
        run("patchelf", "--remove-rpath", *contents.glob("shapesafe/_C.*"))
        run("wheel", "pack", "--dest-dir", wheel.parent, contents)


def build_binary_wheel(sdist: Path, folder: Path) -> None:
    toolchain = old_glibc_toolchain()
    run(*BUILD, "--wheel", "--outdir", folder, sdist, **toolchain or {})
    (wheel,) = folder.glob("*.whl")
    if sys.platform != "linux":
        shutil.copy(wheel, DIST)
        return
    remove_search_path(wheel)
    policy = ["--only-plat", "--plat", f"manylinux_{GLIBC.replace('.', '_')}_x86_64"]
    run("auditwheel", "repair", "--strip", *(policy if toolchain else []), "-w", DIST, wheel)
    if toolchain is None:
        print(
            "The binary wheel was built with this machine's C library, and its name says which "
            f"glibc it needs. For glibc {GLIBC}, run this on x86-64 with micromamba or conda."
        )


def main() -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    run(*BUILD, "--outdir", DIST, ROOT, SHAPESAFE_NATIVE="0")
    (sdist,) = DIST.glob("*.tar.gz")
    with tempfile.TemporaryDirectory() as folder:
        build_binary_wheel(sdist, Path(folder))
    run("twine", "check", "--strict", *sorted(DIST.iterdir()))


if __name__ == "__main__":
    main()
