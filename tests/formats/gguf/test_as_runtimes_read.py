"""Each runtime gets the template that was tuned on, and writes tokens back as the same text."""

import json
from pathlib import Path

import gguf
import openvino_genai
import pytest
import tiny
import tokenizers
import transformers
from test_files import needs_llama_cpp, of_sentencepiece, written
from test_served import ASKED, SKIPS_SYSTEM, TOOL_USE, TOOLS, exported, llama_server, with_bos

from benchmarks import llama_cpp
from stages.core import paths
from stages.core.data import chat_template, rendering, served, tokenization, tokenizer_files
from stages.core.errors import UserError
from stages.core.formats.gguf import token_list
from stages.core.formats.openvino import exporter, token_check
from stages.core.quant.artifact import QuantizedModel

CODE = "if a:\n    if b:\n        c  = 1\n"
BRIEF = [{"role": "system", "content": "Be brief."}, *ASKED]


def like_gemma(merged=True, normalized=False):
    """Its runs of spaces are added tokens, spelled with SentencePiece's sign."""
    runs = ["▁▁", "▁▁▁▁"]
    pieces = ["<bos>", "<eos>", "<pad>", "<unk>", "<mask>", "▁", "\n", *runs]
    pieces += [*map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "▁"), ("▁▁", "▁▁")] if merged else []
    tokenizer = transformers.GemmaTokenizer({t: n for n, t in enumerate(pieces)}, merges)
    tokenizer.add_tokens([tokenizers.AddedToken(run, normalized=normalized) for run in runs])
    tokenizer.add_tokens(["<a▁name>"])
    return tokenizer


def in_genai(folder, tokenizer):
    exporter.write_tokenizer(folder, tokenizer)
    return openvino_genai.Tokenizer(folder)


def preflight(project, tokenizer, rows=None):
    """Runs it on a model with that tokenizer, and on the `rows`, if there are any."""
    exported(Path("m"), tokenizer)
    project.set({"model": "m"})
    if rows:
        tiny.write_jsonl("d.jsonl", rows)
        project.set({"data.source": "d.jsonl", "finetune.objective": "sft"})
    project.run("resolve", "preflight")


def settled():
    return served.read(paths.PREFLIGHT, paths.MODEL_PIN)


def prompts_in_every_engine(chat, tools=None):
    """Returns the tokens that the run's exported template gives in each."""
    tokenizer, folder = settled().exported_tokenizer(), Path("m").resolve()
    texts = [
        tokenizer.apply_chat_template(chat, tools, add_generation_prompt=True, tokenize=False),
        in_genai(folder, tokenizer).apply_chat_template(chat, True, tools=tools),
    ]
    prompts = [tokenization.encode_text(tokenizer, text) for text in texts]
    if llama_cpp.is_installed():
        with llama_server(folder) as post:
            text = post("/apply-template", messages=chat, tools=tools or [])["prompt"]
            prompts.append(post("/tokenize", content=text, add_special=True)["tokens"])
    return {tuple(prompt) for prompt in prompts}


def answered(chat, **more):
    return {"messages": [*chat, {"role": "assistant", "content": "Air."}]} | more


@needs_llama_cpp
@pytest.mark.parametrize(("merged", "normalized"), [(True, False), (False, False), (False, True)])
def test_gemmas_runs_of_spaces_go_both_ways_in_llama_cpp(tmp_path, merged, normalized):
    tokenizer = exported(tmp_path, like_gemma(merged, normalized))
    token_list.require_same_text(tokenizer, "llama")
    tokens, run = tokenization.encode_text(tokenizer, CODE), tokenizer.get_vocab()["▁▁▁▁"]
    assert (run in tokens) == (merged or normalized)
    with llama_server(tmp_path) as post:
        assert post("/tokenize", content=CODE)["tokens"] == tokens
        assert post("/tokenize", content="<a▁name>")["tokens"] == [len(tokenizer) - 1]
        assert post("/detokenize", tokens=[*tokens, run])["content"] == CODE + "    "


def test_a_token_that_llama_cpp_would_write_otherwise_is_refused():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("  ", "ĠĠ")
    tokenizer.add_tokens(["ĠĠ"])
    token_list.require_same_text(tiny.tokenizer(), "gpt2")
    with pytest.raises(UserError, match=r"llama.cpp would write .*Ġ.* for .*export\.formats"):
        token_list.require_same_text(tokenizer, "gpt2")


@pytest.mark.parametrize("decoder", ["gemma", "llama", "metaspace"])
def test_genai_writes_indented_code(tmp_path, decoder):
    tokenizer = of_sentencepiece(tmp_path / "pieces") if decoder == "llama" else like_gemma()
    if decoder == "metaspace":
        backend = tokenizer.backend_tokenizer
        backend.decoder = tokenizers.decoders.Metaspace()
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<eos>"
        )
    converted = in_genai(tmp_path, tokenizer)
    assert converted.decode(tokenization.encode_text(tokenizer, CODE)) == CODE
    token_check.require_same_text(converted, tokenizer)


def test_a_decoder_that_genai_does_not_follow_is_refused_at_the_start(project):
    backend = like_gemma().backend_tokenizer
    steps = [tokenizers.decoders.Metaspace(), tokenizers.decoders.Fuse()]
    backend.decoder = tokenizers.decoders.Sequence(steps)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    with pytest.raises(SystemExit, match=r"GenAI would write 'Why▁is.* for 'Why is"):
        preflight(project, tokenizer)


def test_a_folder_from_which_transformers_writes_other_text_is_refused(tmp_path):
    (tokenizer := tiny.tokenizer()).save_pretrained(tmp_path)
    tokenizer_files.require_same_text(tmp_path, tokenizer)
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"decoder": {"type": "Fuse"}}))
    with pytest.raises(UserError, match="would write 'WhyĠis"):
        tokenizer_files.require_same_text(tmp_path, tokenizer)


@pytest.mark.parametrize(
    ("rope", "longest", "context"),
    [
        ({"factor": 4.0, "original_max_position_embeddings": 256}, 256, 1024),
        ({"factor": 4.0, "original_max_position_embeddings": 256}, 320, 1024),
        ({"factor": 4.0, "original_max_position_embeddings": 64}, 256, 256),
        ({"factor": 4.0}, 256, 1024),
        ({"factor": 8.0, "rope_type": "linear"}, 256, 256),
    ],
)
def test_a_gguf_declares_the_stretched_context(tmp_path, rope, longest, context):
    rope = {"rope_type": "yarn", "rope_theta": 1e3} | rope
    tiny.save(tmp_path, "qwen2", rope_parameters=rope, max_position_embeddings=longest)
    fields = gguf.GGUFReader(written(tmp_path, tmp_path, QuantizedModel())).fields
    assert fields["qwen2.context_length"].contents() == context


def test_the_template_named_tool_use_is_served_as_it_is_tuned_on(project):
    tokenizer = tiny.tokenizer({"default": tiny.TEMPLATE, "tool_use": TOOL_USE})
    preflight(project, tokenizer, [answered(ASKED, tools=TOOLS)])
    for tools in (TOOLS, None):
        text = rendering.render(settled().tokenizer(), ASKED, tools or (), to_answer=True)
        assert text.startswith("Tools: ") == bool(tools)
        assert prompts_in_every_engine(ASKED, tools) == {tuple(tokenizer.encode(text))}


def test_one_that_genai_cannot_run_is_refused_only_if_it_is_tuned_on(project):
    tokenizer = tiny.tokenizer({"default": tiny.TEMPLATE, "tool_use": "{{ '%s' % 1 }}" + TOOL_USE})
    preflight(project, tokenizer, [answered(ASKED)])
    with pytest.raises(SystemExit, match="GenAI cannot run the model's chat template"):
        preflight(project, tokenizer, [answered(ASKED), answered(BRIEF, tools=TOOLS)])


def test_a_base_model_that_is_tuned_on_chats_is_exported_with_their_form(project):
    preflight(project, with_bos(None))
    assert settled().exported_tokenizer().chat_template is None
    preflight(project, with_bos(None), [answered(ASKED)])
    later = [*answered(BRIEF)["messages"], *ASKED, {"role": "assistant", "content": "\nA"}, *ASKED]
    for chat, tools in [(later, None), (ASKED, TOOLS)]:
        whole = answered(chat)["messages"]
        tuned = chat_template.encode(
            tokenizer := settled().tokenizer(), whole, 512, [0], tools or ()
        )
        prompt = tuned.tokens.tolist()[: -len(tokenization.encode_text(tokenizer, "\nAir.</s>"))]
        assert prompts_in_every_engine(chat, tools) == {tuple(prompt)}


def test_where_a_template_skips_system_turns_they_open_the_users(project):
    project.set({"data.source": "self"})
    preflight(project, tokenizer := tiny.tokenizer(SKIPS_SYSTEM))
    text = "<s>user\nBe brief.\n\nWhy is the sky blue?</s>\n<s>assistant\n"
    assert rendering.render(settled().tokenizer(), BRIEF, to_answer=True) == text
    assert prompts_in_every_engine(BRIEF) == {tuple(tokenizer.encode(text))}


@pytest.mark.parametrize("place", ["template", "eos", "data", "nowhere"])
def test_a_token_with_no_row_is_refused_if_the_run_needs_it(project, place):
    tokenizer = tiny.tokenizer(
        tiny.TEMPLATE.replace("</s>", "<end>" if place == "template" else "")
    )
    tokenizer.add_tokens([f"<spare{n}>" for n in range(8)] + ["<end>"], special_tokens=True)
    tokenizer.eos_token = "<end>" if place == "eos" else "</s>"
    rows = [
        answered(ASKED),
        answered([{"role": "user", "content": "a" + "<end>" * (place == "data")}]),
    ]
    if place == "nowhere":
        preflight(project, tokenizer, rows)
        assert len(settled().tokenizer()) > tiny.VOCABULARY
        return
    with pytest.raises(SystemExit, match=r"'<end>' has the number 384.*resize_token_embeddings"):
        preflight(project, tokenizer, rows)
