import hashlib
import os
import signal

import gguf
import numpy as np
import pytest

from tests.support import tiny_model
from tests.support.server import MockServer
from tests.support.transports import KEY, output_of, start_script
from trimtab import ConfigurationError, UnknownModelError
from trimtab.local.models import choose, gguf_models, locate

FILES = [
    *(f"m-{tag}.gguf" for tag in ("BF16", "F16", "Q2_K", "Q4_K_M", "Q6_K", "Q6_K_L")),
    "mmproj-m-F16.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "README.md",
]
LOCATE = """
    from tests.support.transports import everything_in
    from trimtab.core.errors import TrimtabError
    from trimtab.local.models import locate
    for name in sys.argv[-1].split():
        try:
            print(locate(name, None).read_bytes()[:8])
        except TrimtabError as error:
            assert os.environ["HF_TOKEN"] not in everything_in(error) and not error.__context__
            print(type(error).__name__, error)
"""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    repositories = {
        "acme/granite": tiny_model.files(),
        "acme/llama": tiny_model.files(model_type="llama"),
        "acme/hybrid": tiny_model.files(layer_types=["mamba"]),
        "acme/m-GGUF": {name: b"GGUF" + name[2:].encode() for name in FILES},
    }
    with MockServer(tiny_model.hub(repositories)) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_TOKEN", KEY)
        monkeypatch.setenv("HF_HUB_VERBOSITY", "error")
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
        monkeypatch.delenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")
        yield server


def located(names):
    with start_script(LOCATE, names) as process:
        out, errors = process.communicate()
    assert process.returncode == 0, errors
    return out.splitlines()


def downloads(hub):
    return [
        seen.path.rpartition("/")[2]
        for seen in hub.requests
        if seen.method == "GET" and "/resolve/" in seen.path
    ]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("f16", ["m-F16.gguf"]),
        ("Q6_K", ["m-Q6_K.gguf"]),
        ("m-Q2_K.gguf", ["m-Q2_K.gguf"]),
        ("Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_quantisation_is_picked_or_named(wanted, expected):
    assert choose("acme/m", gguf_models(FILES), wanted) == expected


def test_an_absent_or_ambiguous_quantisation_lists_the_choices():
    with pytest.raises(ConfigurationError, match="no 'Q3' model.*m-Q2_K.gguf"):
        choose("acme/m", gguf_models(FILES), "Q3")
    with pytest.raises(ConfigurationError, match="several Q4_K_M.*7b"):
        choose("acme/m", gguf_models(["1b.Q4_K_M.gguf", "7b.Q4_K_M.gguf"]), None)


def test_only_the_chosen_file_is_downloaded_and_a_warm_start_asks_nothing(hub, home):
    names = "acme/m-GGUF acme/m-GGUF:q2_k acme/granite"
    expected = [repr(b"GGUFQ4_K"), repr(b"GGUFQ2_K"), repr(b"GGUF\3\0\0\0")]
    assert located(names) == expected
    assert [name for name in downloads(hub) if name.endswith(".gguf")] == ["m-Q4_K_M.gguf", "m-Q2_K.gguf"]
    assert len([path for path in home.rglob("*.gguf") if "trimtab" in path.parts]) == 1
    hub.requests.clear()
    assert located(names) == expected
    assert hub.requests == []


def test_other_safetensors_are_refused_before_their_weights_are_fetched(hub):
    llama, hybrid, missing = located("acme/llama acme/hybrid acme/typo")
    assert all(line.startswith("ConfigurationError") and "-GGUF" in line for line in (llama, hybrid))
    assert set(downloads(hub)) == {"config.json"}
    assert missing.startswith("UnknownModelError") and "acme/typo" in missing


def test_a_hub_that_is_down_is_said_to_be(hub):
    hub.handler = lambda request: (503, {}, b"")
    [line] = located("acme/granite")
    assert line.startswith("ModelError Could not download acme/granite")


@pytest.mark.parametrize("name", ["", "granite", "models/absent.gguf", "./a/b", "a/b/c"])
def test_a_name_that_is_neither_file_nor_repository_is_refused(name, tmp_path):
    with pytest.raises(UnknownModelError, match="local:owner/repository"):
        locate(name, tmp_path)


@pytest.mark.parametrize(
    ("content", "said"),
    [(b"", "not a GGUF"), (b"<html>", "not a GGUF"), (b"version https://git-lfs", "git lfs")],
)
def test_a_file_that_is_not_a_model_is_named(content, said, home):
    (home / "my model.gguf").write_bytes(content)
    with pytest.raises(ConfigurationError, match=f"my model.gguf.*{said}"):
        locate("~/my model.gguf", home)


def test_an_unwritable_cache_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigurationError, match="cache_dir="):
        locate(str(tiny_model.save(tmp_path / "model")), tmp_path / "file")


@pytest.mark.parametrize("keep", [0, 100, 50_000])
def test_cut_weights_leave_nothing_in_the_cache(keep, tmp_path):
    os.truncate(tiny_model.save(tmp_path / "model") / "model.safetensors", keep)
    with pytest.raises(ConfigurationError, match="damaged"):
        locate(str(tmp_path / "model"), tmp_path / "cache")
    assert {path.suffix for path in (tmp_path / "cache/models").iterdir()} <= {".lock"}


def test_conversion_keeps_the_weights_in_llama_cpps_layout(tmp_path):
    reader = gguf.GGUFReader(locate(str(tiny_model.save(tmp_path / "model")), tmp_path))
    stored = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    given = tiny_model.weights()
    query = given["model.layers.0.self_attn.q_proj.weight"]
    for ours, theirs in [
        (stored["token_embd.weight"], given["model.embed_tokens.weight"]),
        (stored["blk.0.ffn_up.weight"], given["model.layers.0.shared_mlp.input_linear.weight"][64:]),
        (stored["blk.0.attn_q.weight"][[0, 1, 2, 3, 32, 33]], query[[0, 16, 1, 17, 32, 48]]),
    ]:
        np.testing.assert_allclose(ours, theirs, atol=0.05)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_after_a_killed_conversion_two_processes_convert_once(tmp_path):
    model = str(tiny_model.save(tmp_path / "model"))
    killed = """
        import gguf, signal
        from trimtab.local.models import locate
        gguf.GGUFWriter.write_tensors_to_file = lambda self: os.kill(os.getpid(), signal.SIGKILL)
        locate(sys.argv[-1], None)
    """
    with start_script(killed, model) as process:
        assert process.wait() == -signal.SIGKILL
    slowly = """
        import hashlib, time
        from trimtab.local import granite, models
        sys.stderr, convert = sys.stdout, granite.convert
        granite.convert = lambda *arguments: (time.sleep(0.5), convert(*arguments))
        print(hashlib.sha256(models.locate(sys.argv[-1], None).read_bytes()).hexdigest())
    """
    outputs = [output_of(process) for process in [start_script(slowly, model) for _ in range(2)]]
    assert "".join(outputs).count("Converting") == 1
    sound = hashlib.sha256(locate(model, tmp_path / "other").read_bytes()).hexdigest()
    assert [output.split()[-1] for output in outputs] == [sound, sound]
