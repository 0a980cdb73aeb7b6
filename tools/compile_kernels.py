"""Compile every kernel with NVRTC, as CuPy does at run time. Needs a CUDA extra, and no GPU.

Arguments such as sm_90 name the architectures to compile for, in place of the default ones.
"""

import sys
from dataclasses import replace

from triton_letterbox.core.settings import DTYPES, FILTERS, Settings
from triton_letterbox.decode.cuda_jpeg import kernels
from triton_letterbox.decode.cuda_jpeg.progressive import kernels as progressive
from triton_letterbox.decode.cuda_png import kernels as png
from triton_letterbox.gpu.cuda import NVRTC_OPTIONS, load_cupy
from triton_letterbox.postprocess import kernels as postprocess
from triton_letterbox.render import kernels as render

# The oldest that is supported (T4), the one that is tested on (H100), and Blackwell's two families.
ARCHITECTURES = ("sm_75", "sm_90", "sm_100", "sm_120")


def main() -> None:
    nvrtc = load_cupy().cuda.nvrtc
    variants = {dtype: Settings(dtype=dtype) for dtype in DTYPES}
    variants["the other options"] = Settings(
        channel_order="bgr", stride=32, layout="nhwc", pass_order="by_size"
    )
    sources = {
        f"{filter}, {name}": render.source(replace(settings, filter=filter))
        for filter in FILTERS
        for name, settings in variants.items()
    }
    sources["placing floats"] = render.source(Settings(preset="rfdetr"), only_places=True)
    sources |= {f"warps, {name}": render.warp_source(each) for name, each in variants.items()}
    sources["holding pictures"] = render.unpack_source()
    sources["progressive JPEG"] = progressive.source()
    sources["cuda_png"] = png.source()
    sources["reading results"] = postprocess.source()
    sources["tracing masks"] = postprocess.trace_source()
    for name, source in {**sources, "cuda_jpeg": kernels.source()}.items():
        for architecture in sys.argv[1:] or ARCHITECTURES:
            program = nvrtc.createProgram(source, "kernels.cu", [], [])
            try:
                nvrtc.compileProgram(program, [*NVRTC_OPTIONS, f"-arch={architecture}"])
                print(f"{name}, {architecture}: {len(nvrtc.getCUBIN(program))} bytes")
            finally:
                print(nvrtc.getProgramLog(program), end="")
                nvrtc.destroyProgram(program)


if __name__ == "__main__":
    main()
