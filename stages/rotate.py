"""Records the rotation that precedes quantization. `none` is the only method, so it is a marker."""

from stages.core import artifacts, params, paths, running


def main() -> None:
    p = params.load()
    artifacts.write_manifest(paths.ROTATION, method=p.rotate.method)


if __name__ == "__main__":
    running.run(main)
