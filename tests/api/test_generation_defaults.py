"""A model's own sampling settings serve wherever the user gives none."""

import json
import shutil

import pytest
from click.testing import CliRunner
from transformers import GenerationConfig

import vkq
from serving import serving
from tiny_models import write_llama
from vkq.checkpoints.safetensors.tokenizer_files import tokenizer_files
from vkq.cli import main
from vkq.models import open_checkpoint

OWN = {"temperature": 3.0, "top_k": 7, "top_p": 0.9, "min_p": 0.0}
STORED = OWN | {"repetition_penalty": 1.5, "do_sample": True}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("plain"))


@pytest.fixture
def with_settings(plain, tmp_path):
    def write(**settings):
        shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return tmp_path

    return write


def text_of(folder, **settings):
    with vkq.load(folder, backend="numpy") as model:
        return "".join(model.generate("the", max_tokens=24, seed=1, **settings))


def test_python_the_command_and_the_server_take_them(plain, with_settings):
    folder, expected = with_settings(**STORED), text_of(plain, **OWN, repeat_penalty=1.5)
    assert text_of(folder) == expected != text_of(plain)
    usual = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1}
    assert text_of(folder, **usual) == text_of(plain)

    words = ["run", str(folder), "the", "--raw", "-n", "24", "--seed", "1", "--backend", "numpy"]
    printed = CliRunner().invoke(main, [*words, "--json"]).stdout
    assert json.JSONDecoder().raw_decode(printed, printed.index("{"))[0]["text"] == expected

    with (
        vkq.load(folder, backend="numpy") as model,
        serving(model._engine, model._loader.tokenizer) as served,
    ):
        answer = served.client.completions.create(model="any", prompt="the", max_tokens=24, seed=1)
    assert answer.choices[0].text == expected


def test_a_model_may_be_greedy_and_have_stop_strings(plain, with_settings):
    greedy = text_of(plain, temperature=0)
    assert text_of(with_settings(do_sample=False, temperature=3.0)) == greedy
    folder = with_settings(do_sample=False, stop_strings=greedy[-2:])
    assert text_of(folder) == greedy.partition(greedy[-2:])[0]


@pytest.mark.parametrize("settings", [STORED, {"do_sample": False, "stop_strings": ["a"]}])
def test_saving_keeps_them(with_settings, settings):
    folder = with_settings(**settings)
    written = tokenizer_files(open_checkpoint(folder).tokenizer)["generation_config.json"]
    (folder / "generation_config.json").write_text(written)
    kept = GenerationConfig.from_pretrained(folder)
    assert {key: getattr(kept, key) for key in settings} == settings


def test_those_that_cannot_be_applied_are_named(plain, with_settings, caplog):
    folder = with_settings(temperature="hot", typical_p=0.5, num_beams=1, suppress_tokens=[3])
    assert text_of(folder) == text_of(plain)
    assert "temperature = 'hot'" in caplog.text
    assert "sets suppress_tokens, typical_p, which" in caplog.text
