"""What `launch` asks of the launcher. integration-tests/test_batch.py starts a real one."""

import pytest

import lorax
from lorax import errors


def test_arguments_become_flags_and_a_failed_start_shows_the_log(tmp_path, monkeypatch):
    launcher = tmp_path / "launcher"
    launcher.write_text('#!/bin/sh\necho "$@ $ADMIN_KEY."\n')
    launcher.chmod(0o755)
    monkeypatch.setenv("LORAX_LAUNCHER", str(launcher))
    monkeypatch.setenv("ADMIN_KEY", "of-another-server")
    flags = {
        "eager": True,
        "json_output": False,
        "enable_prefix_caching": False,
        "lora_modules": {"a": "/a", "b": "/b"},
    }
    with (
        pytest.raises(errors.LaunchError) as caught,
        lorax.launch("a/b", **flags, default_chat_template_kwargs={"x": 1}),
    ):
        pass
    expected = "--eager --prefix-caching=False --lora-modules=a=/a --lora-modules=b=/b --default-chat-template-kwargs="
    assert str(caught.value).endswith(expected + '{"x": 1} .\n')

    launcher.unlink()
    with pytest.raises(errors.LaunchError, match="install lorax-server"), lorax.launch("a/b"):
        pass
    with pytest.raises(errors.ValidationError, match="private"), lorax.launch("a/b", host="0.0.0.0"):
        pass
