from pathlib import Path

import pytest

from llamamem import Config, ConfigError, create_engine
from llamamem.config import load_config

CONFIGS = Path(__file__).parent.parent / "configs"


@pytest.fixture
def refusal(tmp_path):
    def load(text):
        path = tmp_path / "app.yaml"
        path.write_text(text)
        with pytest.raises(ConfigError) as caught:
            load_config(path)
        assert "app.yaml" in str(caught.value)
        return str(caught.value)

    return load


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_example_makes_an_engine(path, tmp_path, monkeypatch, redis_url, postgres_url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REDIS_URL", redis_url)
    monkeypatch.setenv("POSTGRES_URL", postgres_url)
    monkeypatch.setenv("QDRANT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("QDRANT_API_KEY", "unused")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "http://127.0.0.1:9")
    for provider in ("ANTHROPIC", "AZURE_OPENAI", "GOOGLE", "OPENAI"):
        monkeypatch.setenv(f"{provider}_API_KEY", "unused")
    with create_engine(path) as engine:
        session = engine.session(path.stem)
        session.state["step"] = 1
        assert session.state == {"step": 1}


def test_the_default_example_holds_the_defaults():
    assert load_config(CONFIGS / "default.yaml").model_dump() == Config().model_dump()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("windw: {}", "unknown key windw; did you mean window?"),
        ("window: {token_limt: 5}", "window.token_limt; did you mean window.token_limit?"),
        ("max_facts: 3", "did you mean facts.max_facts?"),
        ("store: {type: reddis}", "store.type: should be"),
        ("store: {type: reddis}", "did you mean redis?"),
        ("store: {type: redis}", "needs `url`"),
        ("store: {url: 'redis://x'}", "needs `type: redis`"),
        ("store: {ttl: soon}", "store.ttl"),
        ("store: {ttl: 30 days}", "store.ttl: should be seconds, or a number with s, m, h or d"),
        ("store: {path: null}", "store.path: should be a path"),
        ("window: {state_keys: plan}", "window.state_keys: should be a list"),
        ("llm: {temperature: yes}", "llm.temperature: should be a number"),
        ("window: {token_limit: 0}", "window.token_limit: should be greater than 0"),
        ("window: {max_turns: on}", "window.max_turns: should be a number"),
        ("llm: gpt-4o", "llm: expected keys such as model"),
        ("llm: {base_url: ''}", "must start with http"),
        ("llm: {api_key: '${NOT_SET_HERE}'}", "llm.api_key: the variable NOT_SET_HERE is not set"),
        ("llm: {}\nllm: {}", "line 2: the key llm is given twice"),
        ("llm:\n\tmodel: x", "line 2"),
        ("store.type: simple", "nest the names"),
        ("system_prompt: 2024-13-45", "put quotes"),
        ("llm: {base_url: 'http://[bad'}", "llm: Invalid"),
        ("- a list", "expected keys and values"),
        ("llm: " + "[" * 5000, "nested"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(refusal, text, expected):
    assert expected in refusal(text)


def test_aliases_cannot_expand_without_bound(refusal):
    levels = [f"l{n}: &l{n} [{f'*l{n - 1}, ' * 9}]" for n in range(1, 12)]
    assert "values" in refusal("\n".join(["l0: &l0 x", *levels]))


@pytest.mark.parametrize(
    "value", [" [hunter2]", " hunter2: x", " !hunter2 ", " *hunter2", "hunter2"]
)
def test_errors_do_not_quote_secrets(refusal, value):
    assert "hunter2" not in refusal(f"llm: {{api_key:{value}}}")


def test_dumps_hold_no_secret():
    llm = {"api_key": "hunter2", "options": {"token": "hunter2"}}
    config = load_config({"llm": llm, "store": {"type": "redis", "url": "redis://:hunter2@host"}})
    assert "hunter2" not in f"{config!r} {config.model_dump_json()}"


def test_variables_fill_values_but_never_change_the_structure(monkeypatch):
    monkeypatch.setenv("LIMIT", "50")
    monkeypatch.setenv("NAME", "x\nllm: null")
    prompt = "${NAME} ${UNSET:-fallback} $${NAME} $5"
    config = load_config({"window": {"token_limit": "${LIMIT}"}, "system_prompt": prompt})
    assert config.window.token_limit == 50
    assert config.system_prompt == "x\nllm: null fallback ${NAME} $5"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "app.yaml"
    path.write_bytes("system_prompt: Grüße\r\nrecall:\r\nstore:\r\n  ttl: 2h\r\n".encode(encoding))
    config = load_config(path)
    assert (config.system_prompt, config.store.ttl, config.recall.enabled) == ("Grüße", 7200, True)


def test_a_missing_file_is_named():
    with pytest.raises(ConfigError, match=r"nowhere\.yaml: No such file"):
        create_engine("nowhere.yaml")
