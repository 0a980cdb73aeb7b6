"""Writes RecordIO with MXNet, in a process of its own, since importing it takes over signals."""

import pickle
import sys

import numpy as np


def main():
    np.bool = bool  # MXNet is older than its removal
    from mxnet import recordio

    offsets = []
    for path, records in pickle.load(sys.stdin.buffer):
        writer = recordio.MXIndexedRecordIO(path.removesuffix(".rec") + ".idx", path, "w")
        offsets.append([])
        for key, label, image in records:
            offsets[-1].append(writer.tell())
            header = recordio.IRHeader(0, label, key, 0)
            writer.write_idx(key, image if label is None else recordio.pack(header, image))
        writer.close()
    pickle.dump(offsets, sys.stdout.buffer)


if __name__ == "__main__":
    main()
