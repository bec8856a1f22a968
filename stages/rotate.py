"""Records the rotation that precedes quantization. `none` is the only method, so it is a marker."""

from stages.core import artifacts, errors, params, paths


def main() -> None:
    p = params.load()
    artifacts.write_manifest(paths.ROTATION, method=p.rotate.method)


if __name__ == "__main__":
    errors.run(main)
