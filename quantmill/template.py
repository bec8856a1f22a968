"""The repository's files that make up a pipeline folder. The wheel carries them as they are."""

from pathlib import Path

FOLDER = "pipeline"  # in the installed package
_SHARED = [
    ".gitignore",
    ".dvcignore",
    ".dvc/config",
    ".dvc/.gitignore",
    "requirements.txt",
    "CHANGELOG.md",
    "docs/*.*",
    "stages/__init__.py",
    "stages/core/**/*.py",
    "stages/core/templates/*.*",
    "stages/core/texts/*.*",
]
_OF_EACH = ["dvc.yaml", "params.yaml", "revisions.yaml", "presets/*.yaml"]
_OF_EACH += ["data/README.md", "data/.gitignore"]
# A recipe's folder in the repository, its data in that folder, and its own code.
RECIPES = {
    "llm": (
        ".",
        [
            "data/calls.jsonl",
            "data/tickets.csv",
            *(f"data/{use}_prompts.txt" for use in ("train", "selection", "eval")),
        ],
        ["stages"],
    ),
    "embed": (
        "embed",
        [
            "data/triplets.csv",
            "data/test_triplets.csv",
            "data/pairs.csv",
            "data/retrieval.jsonl",
            "data/images/*.png",
        ],
        ["stages/embed"],
    ),
}


def source() -> Path:
    """Returns the folder that holds the pipeline: inside the installed package, or a clone."""
    package = Path(__file__).resolve().parent
    return package / FOLDER if (package / FOLDER).is_dir() else package.parent


def files(recipe: str, root: Path | None = None) -> dict[Path, Path]:
    """Each file's place in a new folder, and where to copy it from."""
    root = root or source()
    home, data, stages = RECIPES[recipe]
    wanted = [
        (root, [*_SHARED, *(f"{folder}/*.py" for folder in stages)]),
        (root / home, _OF_EACH + data),
    ]
    return {
        file.relative_to(base): file
        for base, patterns in wanted
        for pattern in patterns
        for file in sorted(base.glob(pattern))
    }
