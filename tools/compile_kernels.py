"""Compile every kernel with NVRTC, as CuPy does at run time. Needs a CUDA extra, and no GPU."""

from triton_letterbox.cuda import NVRTC_OPTIONS, load_cupy
from triton_letterbox.decoders.cuda_jpeg import kernels
from triton_letterbox.render import kernels as render
from triton_letterbox.settings import DTYPES, FILTERS

ARCHITECTURES = ("sm_75", "sm_90")


def main() -> None:
    nvrtc = load_cupy().cuda.nvrtc
    sources = {f"{f}, {dtype}": render.source(f, dtype) for f in FILTERS for dtype in DTYPES}
    for name, source in {**sources, "cuda_jpeg": kernels.source()}.items():
        for architecture in ARCHITECTURES:
            program = nvrtc.createProgram(source, "kernels.cu", [], [])
            try:
                nvrtc.compileProgram(program, [*NVRTC_OPTIONS, f"-arch={architecture}"])
                print(f"{name}, {architecture}: {len(nvrtc.getCUBIN(program))} bytes")
            finally:
                print(nvrtc.getProgramLog(program), end="")
                nvrtc.destroyProgram(program)


if __name__ == "__main__":
    main()
