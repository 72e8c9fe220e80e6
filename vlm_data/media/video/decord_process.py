"""The program behind `decord_backend`: a line of JSON and maybe a file's bytes come in, and RGB frames go out."""

import faulthandler
import io
import json
import struct
import sys


def main() -> None:
    import decord

    job = json.loads(sys.stdin.buffer.readline())
    # This timer needs no interpreter, so it also ends a loop inside decord.
    faulthandler.dump_traceback_later(job["patience"] * (1 + job["count"] / 100_000), exit=True)
    reader = decord.VideoReader(job["path"] or io.BytesIO(sys.stdin.buffer.read()), num_threads=1)
    last = -1
    for number in job["frames"]:
        for _ in range(number - last):  # decord's seeks land on other frames in AVI files and open GOPs
            faulthandler.dump_traceback_later(job["patience"], exit=True)
            frame = reader.next()
        faulthandler.cancel_dump_traceback_later()
        pixels, last = frame.asnumpy(), number
        sys.stdout.buffer.writelines([struct.pack("=2I", *pixels.shape[:2]), pixels.data])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
