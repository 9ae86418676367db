"""The names that people paste, and the choice of one GGUF among several."""

import pytest

from vkq.checkpoints.gguf_choice import choose_gguf
from vkq.checkpoints.hub_names import HubName, parse_name
from vkq.errors import ModelError

SITE = "https://huggingface.co/o/r"
FILES = [
    "README.md",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.q2_k.gguf",
    "m-Q2_K_L.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "mmproj-F16.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "big/m.gguf",
]


@pytest.mark.parametrize(
    ("text", "revision", "choice"),
    [
        ("o/r", None, ""),
        ("o/r:Q4_K_M", None, "Q4_K_M"),
        ("o/r@v1.0", "v1.0", ""),
        ("o/r@refs/pr/3:a/m.gguf", "refs/pr/3", "a/m.gguf"),
        ("o/r:Q4_K_M@dev", "dev", "Q4_K_M"),
        ("hf.co/o/r:latest", None, ""),
        ("hf.co/o/r:Q8_0", None, "Q8_0"),
        ("hf.co/o/r/m.gguf", None, "m.gguf"),
        ("hf://o/r", None, ""),
        ("hf://o/r:Q8_0", None, "Q8_0"),
        ("hf://models/o/r@dev/a/m.gguf", "dev", "a/m.gguf"),
        (f"{SITE}/?library=gguf#use", None, ""),
        (f"{SITE}/tree/main", None, ""),
        (f"{SITE}/tree/dev/Q8_0", "dev", "Q8_0"),
        (f"{SITE}/blob/main/model.safetensors", None, ""),
        (f"{SITE}/blob/refs%2Fpr%2F3/a%20b.gguf", "refs/pr/3", "a b.gguf"),
        (f"{SITE}/resolve/main/a/m.gguf?download=true", None, "a/m.gguf"),
        (f"{SITE}?show_file_info=m.gguf", None, "m.gguf"),
    ],
)
def test_a_pasted_name(text, revision, choice):
    assert parse_name(text) == HubName("o/r", revision, choice)


def test_a_path_is_not_a_name_though_a_repository_may_end_like_a_file():
    for path in "./o/r", "/o/r", "a/b/c", "models/m.gguf", "C:\\models\\m", "~/m":
        assert parse_name(path) is None
    assert parse_name("o/r.gguf:Q8_0") == HubName("o/r.gguf", None, "Q8_0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("https://example.org/m.gguf", "not on Hugging Face"),
        ("https://huggingface.co/datasets/o/r", "not the address of a model"),
        (f"{SITE}/discussions/3", "not the address of a model"),
        (f"{SITE}/blob/main/%2E%2E/m.gguf", "not the name of a GGUF file"),
        ("o/r@../x", "not a revision"),
        ("llama3:8b", "has no owner"),
    ],
)
def test_what_names_no_model_is_refused(text, message):
    with pytest.raises(ModelError, match=message):
        parse_name(text)


@pytest.mark.parametrize(
    ("choice", "file"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q2_K", "m.q2_k.gguf"),
        ("F16", "m-F16.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("big", "big/m.gguf"),
    ],
)
def test_a_type_chooses_its_file(choice, file):
    assert choose_gguf(FILES, choice, "o/r", "o/r:") == file


@pytest.mark.parametrize(
    ("choice", "message"), [("", "has 9 GGUF models"), ("Q4_K", "no GGUF model that matches Q4_K")]
)
def test_without_one_match_the_error_lists_the_models(choice, message):
    with pytest.raises(ModelError, match=message) as caught:
        choose_gguf(FILES, choice, "o/r", "o/r:")
    assert str(caught.value).count("\n  o/r:") == 9
