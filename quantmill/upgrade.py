"""Adapts the params.yaml and out/ of an earlier release, so that they give the same exports."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap, CommentedSeq

from quantmill import params_file, template
from quantmill.folders import FolderError
from quantmill.params_file import RECORD, UNSET, ParamsError, pipeline, shown

# Before OpenVINO had to be listed, these were the only entries, and no file had this parameter.
_OLD_ENTRIES = ("gguf", "gguf-codes", "compressed-tensors")
_NEW_PARAMETER = "gates.max_runaway"
_OLD_DEFAULTS = {
    "data.batch_size": 64,
    "teacher.batch_size": 8,
    "selection.batch_size": 32,
    "wwb.batch_size": 50,
    "rotate.microbatch_size": 4,
    "rotate.gradient_checkpointing": False,
    "finetune.microbatch_size": 4,
    "finetune.gradient_checkpointing": False,
    "finetune.skip_calibrated": True,  # `auto` differs from that only below 4 bits.
}
_OLD_PRESET_GATES: dict[str, dict[str, float | None]] = {
    "qat": {"max_kl": 0.16, "max_worst_kl": 0.5, "min_top1": 0.815, "min_similarity": 0.7},
    "benchmark": {"max_worst_kl": None, "min_similarity": None},
}
_OLD_FORMATS_COMMENT = re.compile(
    r"besides OpenVINO: gguf \(llama.cpp\), compressed-tensors "
    r"\((Transformers and vLLM|vLLM\), gguf-codes \(see the manual)\)"
)
_OLD_GGUF_COMMENTS = (
    "# written if export.formats has gguf",
    "# llama.cpp's names from Q2_K to Q8_0, F16, or sizes in MB; the gates cover the first",
)
_NOW_FOR_EACH_ENTRY = ("out/compressed", "out/tuned", "out/lm_eval")


def run(folder: Path) -> Iterator[str]:
    """Yields a line for each change. If the result would be refused, it changes nothing."""
    target = params_file.locate(folder)
    text = params_file.read(target)
    if params_file.is_for_embeddings(params_file.parse(text, target)):
        yield "The embedding pipeline's params.yaml and out/ need no upgrade."
        return
    upgraded, changes = _upgraded(text, target)
    try:
        if changes:
            params_file.write(target, upgraded)
        yield from changes or ["params.yaml is up to date."]
        yield from _move_artifacts(folder)
    except OSError as error:
        raise FolderError(
            f"cannot write {error.filename}: {error.strerror}. Mend that, and run this again."
        ) from error
    if (stages := folder / "dvc.yaml").is_file() and b"${export." not in stages.read_bytes():
        yield (
            "dvc.yaml and stages/ are still those of the earlier release, and cannot run these "
            f"parameters. Replace them as {template.source() / 'CHANGELOG.md'} shows."
        )


class _Editor:
    """The content of params.yaml, with a line for each change made to it."""

    def __init__(self, text: str, path: Path) -> None:
        self.params, self.path = params_file.parse(text, path), path
        self.changes: list[str] = []

    def get(self, key: str) -> Any:
        return params_file.flat(self.params).get(key, UNSET)

    def set(self, key: str, value: Any, reason: str = "") -> None:
        self.note(key, shown(self.get(key)), value, reason)
        name, _, last = key.partition(".")
        if self.params.get(name) is None:
            self.params[name] = CommentedMap()
        if not isinstance(section := self.params[name], CommentedMap):
            raise ParamsError(f"{name} in {self.path} must hold `key: value` lines.")
        if last in section:
            section[last] = value
        else:  # At the end, it would stand below the comments that introduce the next section.
            section.insert(0, last, value)

    def note(self, key: str, before: str, value: Any, reason: str = "") -> None:
        self.changes.append(f"{key}: {before} -> {shown(value)}" + f" ({reason})" * bool(reason))

    def validated(self, **sections: Any) -> Any:
        """Returns the parameters as a run would read them, with these sections replaced."""
        text = params_file.dump({**self.params, **sections})
        try:
            return pipeline("params").parse(text, str(self.path))
        except pipeline("errors").UserError as error:
            raise ParamsError(f"{error}\nThen run this again. Nothing was changed.") from error


def _upgraded(text: str, path: Path) -> tuple[str, list[str]]:
    """Returns the file's new text, and a line for each change."""
    original = _Editor(text, path)
    listed = _words(original.get("export.formats"))
    is_old = "gguf" in original.params or (
        original.get(_NEW_PARAMETER) == UNSET and all(name in _OLD_ENTRIES for name in listed)
    )
    record, comment = RECORD.search(text), "each is rounded, tuned, written and judged"
    text = RECORD.sub("", _without_gguf_section(text, original.params))
    editor = _Editor(_OLD_FORMATS_COMMENT.sub(comment, text), path)
    editor.params.pop("gguf", None)
    _list_formats(editor, _gguf_entries(original) if "gguf" in listed else [], is_old)
    if "gguf" in original.params:
        reason = "now in export.formats" if "gguf" in listed else "export.formats had no gguf"
        editor.note("gguf.types", shown(original.get("gguf.types")), UNSET, reason)
    header = record[0] if record else ""
    if is_old:
        header = _name_the_gates_preset(editor, record) or header
        shipped = params_file.shipped_values(embedding=False)
        for key, default in _OLD_DEFAULTS.items():
            if editor.get(key) == default != shipped[key]:
                editor.set(key, shipped[key])
        for key in ("gates.preset", _NEW_PARAMETER):
            if editor.get(key) == UNSET:
                editor.set(key, shipped[key])
        _mend_what_is_refused(editor)
    editor.validated()
    return header + params_file.dump(editor.params), editor.changes


def _words(value: Any) -> list[Any]:
    """The releases took a text for the list of its words, and nothing for an empty list."""
    words = pipeline("pipeline.sections").as_list(None if value == UNSET else value)
    return list(words) if isinstance(words, list | tuple) else [words]


def _without_gguf_section(text: str, params: Any) -> str:
    """Cuts it from the text, since ruamel would drop the comments in and below it."""
    if "gguf" not in params or params.fa.flow_style():
        return text
    lines, start = text.splitlines(keepends=True), params.lc.key("gguf")[0]
    starts = (params.lc.key(name)[0] for name in params)
    end = min((line for line in starts if line > start), default=len(lines))
    comments = re.findall(r"#.*\S", "".join(lines[start:end]))
    kept = [f"{comment}\n" for comment in comments if comment not in _OLD_GGUF_COMMENTS]
    return "".join(lines[:start] + kept + lines[end:])


def _gguf_entries(original: _Editor) -> list[str]:
    """A bare `gguf` stands for the default type, which alone `compress.size_mb` bounded."""
    gguf, labels = pipeline("formats.gguf"), []
    for kind in _words(original.get("gguf.types")):
        entry = gguf.parse(f"gguf-{kind}")
        if not entry or not entry.renamed:
            raise ParamsError(
                f"gguf.types has {kind}, which is neither a size in MB nor one of "
                f"{', '.join(gguf.TYPES)}. Mend that, and run this again."
            )
        labels.append(Path(entry.renamed[gguf.FILE]).stem)
    labels = list(dict.fromkeys(labels))
    return ["gguf"] if labels in ([], ["Q4_K_M"]) else [f"gguf-{label}" for label in labels]


def _list_formats(editor: _Editor, gguf_entries: list[str], is_old: bool) -> None:
    """Edits a list in place, so that each entry keeps its comment."""
    present = editor.get("export.formats")
    before, formats = shown(present), present
    if not isinstance(present, CommentedSeq):
        formats = CommentedSeq(_words(present))
        formats.fa.set_flow_style()
    for position in reversed(range(len(formats))):
        if is_old and formats[position] in list(formats)[:position]:
            del formats[position]
        elif formats[position] == "gguf":
            formats[position] = gguf_entries[-1]
            for name in reversed(gguf_entries[:-1]):
                formats.insert(position, name)
    reason = ""
    if not formats or (is_old and "openvino" not in formats):
        formats.insert(0, "openvino")
        reason = "OpenVINO is now written only if it is listed"
    if formats is not present:
        editor.set("export.formats", formats, reason)
    elif shown(formats) != before:
        editor.note("export.formats", before, formats, reason)


def _name_the_gates_preset(editor: _Editor, record: re.Match[str] | None) -> str | None:
    """Replaces the limits that a preset wrote by its name. Returns any new record of it."""
    for preset, limits in _OLD_PRESET_GATES.items():
        gates = {f"gates.{name}": limit for name, limit in limits.items()}
        unchanged = [key for key, limit in gates.items() if editor.get(key) == limit]
        recorded = record[2].split() if record and record[1] == preset else []
        # Without the record, only qat's numbers tell: anyone may have switched two gates off.
        is_whole = preset == "qat" and unchanged == list(gates)
        if written := [key for key in unchanged if is_whole or key in recorded]:
            for key in written:
                editor.set(key, "auto")
            editor.set("gates.preset", preset, "it stands for those limits")
            others = [key for key in recorded if key not in gates]
            return params_file.record(preset, [*others, "gates.preset"]) if recorded else None
    return None


def _mend_what_is_refused(editor: _Editor) -> None:
    """Gives the nearest working value to each parameter that a release took to no good effect."""
    has_teacher = editor.get("teacher.model") not in (UNSET, None, "")
    if has_teacher and editor.get("finetune.objective") == "sft":
        editor.set("teacher.model", None, "sft learns from no teacher")
    if editor.validated(gates={}, export={}).run.learns_through_quantizers:
        entries = editor.validated(gates={}, finetune={"epochs": 0}).export.entries()
        if not all(entry.follows_compress for entry in entries):
            reason = "of the GGUF entries, only gguf-codes can learn through the quantizers"
            editor.set("finetune.absorb", "reround", reason)
    editor.validated(gates={})
    limits = {gate: limit for gate, limit in editor.params["gates"].items() if limit != "auto"}
    for gate, limit in limits.items():
        try:
            editor.validated(gates={gate: limit})
        except ParamsError as error:
            if f"gates.{gate} is set, but" not in str(error):
                raise
            editor.set(f"gates.{gate}", "auto", "this run does not measure its score")


def _move_artifacts(folder: Path) -> Iterator[str]:
    """Makes what a release stored that of the entry `openvino`. It can go on after a crash."""
    manifest = pipeline("pipeline.artifacts").MANIFEST
    stored = [folder / name for name in _NOW_FOR_EACH_ENTRY if (folder / name / manifest).exists()]
    if taken := [parent for parent in stored if (parent / "openvino" / manifest).exists()]:
        yield f"{taken[0] / 'openvino'} is from a newer run, so the earlier files stay beside it."
        return
    for parent in stored:
        (target := parent / "openvino").mkdir(exist_ok=True)
        if parent.name == "tuned":
            for curve in pipeline("pipeline.artifacts").curves_in(folder / "metrics"):
                if curve.exists():
                    shutil.copyfile(curve, target / curve.name)
        files = filter(Path.is_file, parent.iterdir())
        for file in sorted(files, key=lambda file: file.name == manifest):  # It marks the end.
            file.rename(target / file.name)
        yield f"moved {parent} to {target}"
