"""A complete GPU decoder in a few lines, which the rest of the project knows nothing about."""

from triton_letterbox.decode.images import Declined
from triton_letterbox.decode.interface import Decoder
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.gpu.pictures import packed_picture

ENTRY = ("tests.decode.toy:PpmDecoder",)  # its line in the list of decoders


class PpmDecoder(Decoder):
    """A binary PPM file ends in its RGB bytes, so decoding one is a copy to the GPU."""

    name = "toy"

    def supports(self, image):
        return image.data[:2] == b"P6" and image.header.bits == 8

    def gpu_bytes(self, image):
        return 3 * image.header.width * image.header.height

    def decode(self, sub_batch, workspace):
        sizes = [self.gpu_bytes(image) for image in sub_batch.images]
        addresses = workspace.allocate(sizes)
        pictures, statuses = {}, []
        for image, size, address in zip(sub_batch.images, sizes, addresses, strict=True):
            workspace.stream.copy(address, bytes(image.data[-size:]), size)
            pictures[image.index] = packed_picture(address, image.header.width, image.header.height)
            has_comment = b"#" in bytes(image.data[:-size])
            statuses.append(Declined("unsupported", "it has a comment") if has_comment else None)
        return DecodedBatch(sub_batch.images, pictures, workspace, statuses)
