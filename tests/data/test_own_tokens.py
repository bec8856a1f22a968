"""The tokens are those of the checkpoint's own tokenizer.json, also in the export."""

import json

import pytest
import tiny
import tokenizers
import transformers

from stages.core.data import tokenization, tokenizer_files
from stages.core.errors import UserError
from stages.core.formats.openvino import exporter, token_check

TEXTS = ["Why is it so?", "What is the thing", "How do I", "Explain the"]


@pytest.fixture
def renamed(tmp_path):
    """A file with rules of its own, under the name of a class that builds others."""
    own = tiny.tokenizer()
    parts = tokenizers.pre_tokenizers
    own.backend_tokenizer.pre_tokenizer = parts.Sequence(
        [
            parts.Split(tokenizers.Regex(r"\w{1,2}"), "isolated"),
            parts.ByteLevel(False, use_regex=False),
        ]
    )
    own.save_pretrained(tmp_path)
    tiny.model("gpt2").config.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps(config | {"tokenizer_class": "GPT2Tokenizer"})
    )
    return tmp_path


def test_the_file_wins_over_the_class_here_and_in_the_export(renamed, tmp_path):
    own = tokenizers.Tokenizer.from_file(str(renamed / "tokenizer.json"))
    ours, theirs = (
        tokenization.load_tokenizer(renamed),
        transformers.GPT2Tokenizer.from_pretrained(renamed),
    )
    assert [ours.encode(one) for one in TEXTS] == [own.encode(one).ids for one in TEXTS]
    assert (ours.eos_token, ours.chat_template) == ("</s>", tiny.TEMPLATE)
    with pytest.raises(UserError, match=r"GPT2Tokenizer splits 'Why is it so\?' otherwise"):
        tokenizer_files.require_as_its_json(renamed, theirs, TEXTS)

    exporter.write_tokenizer(tmp_path / "export", ours)
    token_check.require_same(tmp_path / "export", ours, TEXTS, 0)
    with pytest.raises(UserError, match="exported tokenizer splits 4 of 4 texts otherwise"):
        token_check.require_same(tmp_path / "export", theirs, TEXTS, 0.05)
    token_check.require_same(tmp_path / "export", theirs, TEXTS, 1)


def with_single_digits():
    """Like SmolLM2's, it differs from GPT-2's only where white space precedes a digit."""
    parts, own = tokenizers.pre_tokenizers, tiny.tokenizer().backend_tokenizer
    described = json.loads(own.to_str())
    described["model"]["vocab"]["ĊĊ"] = own.get_vocab_size()
    described["model"]["merges"].append(["Ċ", "Ċ"])
    own = tokenizers.Tokenizer.from_str(json.dumps(described))
    own.pre_tokenizer = parts.Sequence([parts.Digits(True), parts.ByteLevel(False)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own)


def test_a_class_that_drops_the_rule_for_digits_is_passed_over(tmp_path, monkeypatch):
    with_single_digits().save_pretrained(tmp_path)
    dropping = transformers.GPT2Tokenizer.from_pretrained(tmp_path)
    dropping.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: dropping)
    assert "ĊĊ" not in dropping.tokenize("So:\n\n1.")
    assert "ĊĊ" in tokenizer_files.load(tmp_path).tokenize("So:\n\n1.")


def test_white_space_before_a_digit_is_split_as_the_file_does(tmp_path, capsys):
    tokenizer = with_single_digits()
    assert "ĊĊ" in tokenizer.tokenize("So:\n\n12.")
    exporter.write_tokenizer(tmp_path, tokenizer)
    token_check.require_same(tmp_path, tokenizer, ["So:\n\n12.", "a\n\nb 3\n\n"], 0)
    assert "warning" not in capsys.readouterr().out


def test_a_processors_template_that_takes_only_parts_gets_the_prompt(tmp_path):
    tiny.tokenizer(None).save_pretrained(tmp_path)
    template = (
        "{% for p in messages[0].content %}"
        "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}:"
    )
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = tokenization.load_tokenizer(tmp_path)
    assert tokenizer.decode(tokenization.encode_prompt(tokenizer, "Why?")) == "Why?:"
