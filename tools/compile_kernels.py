"""Compile every kernel with NVRTC, as CuPy does at run time. Needs a CUDA extra, and no GPU."""

from triton_letterbox.cuda import load_cupy
from triton_letterbox.presets import DTYPES
from triton_letterbox.render.gpu import kernel_source

ARCHITECTURES = ("sm_75", "sm_90")


def main() -> None:
    nvrtc = load_cupy().cuda.nvrtc
    for name, dtype in DTYPES.items():
        for architecture in ARCHITECTURES:
            program = nvrtc.createProgram(kernel_source(dtype), "letterbox.cu", [], [])
            try:
                nvrtc.compileProgram(program, [f"-arch={architecture}"])
                print(f"letterbox.cu, {name}, {architecture}: {len(nvrtc.getCUBIN(program))} bytes")
            finally:
                print(nvrtc.getProgramLog(program), end="")
                nvrtc.destroyProgram(program)


if __name__ == "__main__":
    main()
